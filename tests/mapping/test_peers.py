"""Everyday uses of GNU parallel and xargs give the same output and the same files with `ptaskd map`."""

import os
import shutil
import subprocess

import pytest
from harness import WAIT_LIMIT, require

pytestmark = pytest.mark.long

FILES = {
    "logs/a.log": "ok\nERROR one\n",
    "logs/b c.log": "ERROR two\nERROR three\n",
    "logs/it's $HOME.log": "ok\n",
    "src/lib/x.tar.gz": "x",
    "odd/line\nbreak": "1",
    "odd/-n *": "22",
    "names": "ann\nbob lee\nzoë\n",
    "numbers": "1\n2\n3\n",
    "moves.tsv": "logs/a.log\tfirst.log\nlogs/b c.log\tsecond one.log\n",
    "people.csv": "name,age\nann,007\nbob lee,41\n",
}

# In these, MAP stands for `parallel` and for `ptaskd map` in turn.
SAME_LINE = {
    "items": "MAP -k echo ::: a 'b  c' d",
    "stdin": "cat names | MAP -k echo hello",
    "redirected stdin": "MAP -k echo {} and {} < names",
    "no last newline": "printf 'a\\nb' | MAP -k echo",
    "no input": "true | MAP echo never",
    "an empty item": "MAP -k echo [{}] ::: a '' b",
    "characters of the shell": "MAP -k echo ::: '$HOME' '*' '`id`' 'a;b' \"it's\" '\"' '\\'",
    "bytes that are not text": "printf 'caf\\351\\n' | MAP echo",
    "compress files": "MAP gzip -n ::: logs/*.log",
    "names from find": "find odd -type f -print0 | sort -z | MAP -0 -k wc -c",
    "parts of a path": "MAP -k echo {} {.} {/} {//} {/.} ::: src/lib/x.tar.gz /etc/hosts plain a.b/c",
    "copy with a new ending": "MAP cp {} {.}.bak ::: logs/*",
    "a pipe and a redirection": "mkdir out; MAP 'tr a-z A-Z < {} | sort > out/{/.}.txt' ::: logs/*",
    "a command list": "MAP -k 'test -e {} && echo {} exists || echo {} is missing' ::: names nothing",
    "a command substitution": "MAP -k 'echo $(wc -l < {}) {/}' ::: logs/*",
    "awk's braces": "MAP -k \"awk '{print \\$1}' {}\" ::: names numbers",
    "items are commands": "MAP -k ::: 'echo a | tr a b' 'echo $((6 * 7))'",
    "a file of commands": "printf '%s\\n' 'echo one' 'touch made' | MAP -k",
    "a function": 'greet() { echo "hi, $1"; }; export -f greet; MAP -k greet :::: names',
    "an exported variable": "export WHO=you; MAP -k 'echo $WHO {}' ::: a b",
    "combinations": "MAP -k echo ::: a b ::: 1 2 3 ::: x",
    "numbered sources": "MAP -k echo {2}-{1/.} ::: logs/* ::: small large",
    "a tree of directories": "MAP mkdir -p out/{1}/{2} ::: 2026 2027 ::: 01 02",
    "pairs": "MAP -k echo ::: a b c :::+ 1 2 3 ::: x y",
    "two files": "MAP -k echo :::: names numbers",
    "paired files": "MAP -k echo {2}: {1} :::: names ::::+ numbers",
    "stdin among sources": "seq 2 | MAP -k echo ::: a b :::: -",
    "process substitutions": "MAP -k echo :::: <(seq 2) <(seq 3 4)",
    "the input's number": "MAP -k echo {#} {} :::: names",
    "the worker's number": "MAP -j 1 echo {%} {} ::: a b",
    "rename by a table": "MAP --colsep '\\t' mv {1} {2} :::: moves.tsv",
    "an empty column": "printf 'a,,c\\n' | MAP --colsep , echo [{3}] [{2}] [{1}]",
    "columns between spaces": "printf 'a   b\\nc d\\n' | MAP -k --colsep ' +' echo {2} {1}",
    "two items a command": "seq 5 | MAP -k --max-args 2 echo",
    "all items in one command": "MAP -j 1 -X echo pre-{}-post ::: a b c",
    "items shared among workers": "seq 8 | MAP -k -j 4 -X echo",
    "move many files": "mkdir out; MAP -X mv {} out ::: logs/*",
    "tags": "MAP -k --tag cat ::: logs/*",
    "tags of two sources": "MAP -k --tag echo ::: a b ::: 1 2",
    "output stays in order": "MAP -k -j 3 'sleep 0.{}; echo {}' ::: 2 1 0",
    "a failure does not stop the others": "MAP -k grep ERROR ::: logs/*",
    "a dry run": "MAP -k --dry-run gzip -9 {} ::: a.log b.log",
    "filter blocks": "seq 30000 | MAP -k --pipe --block 20k grep 0",
    "count in blocks": "seq 30000 > big; MAP --pipe --block 20k wc -l < big | awk '{n += $1} END {print n}'",
}

OTHER_LINE = {
    "a grid": (
        "parallel -k --header : echo {lr} {seed} ::: lr 0.1 0.01 ::: seed {08..10}",
        "ptaskd map -k --grid lr=0.1,0.01 --grid seed=08..10 echo {lr} {seed}",
    ),
    "a sheet": (
        "parallel -k --header : --colsep , echo {age} {name} :::: people.csv",
        "ptaskd map -k --csv people.csv echo {age} {name}",
    ),
    "stop after a failure": (
        "parallel -j 1 --halt soon,fail=1 'echo {}; test {} != 2' ::: 1 2 3",
        "ptaskd map -j 1 --fail-fast 'echo {}; test {} != 2' ::: 1 2 3",
    ),
    "retries": (
        "parallel --retries 3 'echo try >> {}; false' ::: tries",
        "ptaskd map --retries 2 --retry-delay 0 'echo try >> {}; false' ::: tries",
    ),
    "resume": (
        "for n in 2 4; do seq $n | parallel -k --joblog log --resume echo; done; rm log",
        "for n in 2 4; do seq $n | ptaskd map -k --record log --resume echo; done; rm -r log",
    ),
    "one line a command": ("xargs -d '\\n' -n 1 echo hello < names", "ptaskd map -k echo hello < names"),
    "three items a command": ("seq 10 | xargs -n 3 echo", "seq 10 | ptaskd map -k --max-args 3 echo"),
    "a placeholder": ("xargs -I {} cp numbers 'for {}' < names", "ptaskd map cp numbers 'for {}' < names"),
    "blank lines": ("printf 'a\\n\\nb\\n' | xargs -n 1 echo", "printf 'a\\n\\nb\\n' | ptaskd map -k echo"),
    "remove files": ("find odd -type f -print0 | xargs -0 rm --", "find odd -type f -print0 | ptaskd map -0 -X rm --"),
    "hash files": (
        "find . -type f -print0 | xargs -0 -P 2 -n 3 sha256sum -- | sort",
        "find . -type f -print0 | ptaskd map -0 -P 2 -X sha256sum -- | sort",
    ),
    "more than fits in a command": (
        "seq -f %0100.0f 30000 | xargs printf '%s\\n' | cksum",
        "seq -f %0100.0f 30000 | ptaskd map -k -X printf '%s\\n' | cksum",
    ),
    "an item for a script": (
        "xargs -a names -d '\\n' -n 1 sh -c 'echo \"<$1>\"' _",
        "ptaskd map -k sh -c 'echo \"<$1>\"' _ :::: names",
    ),
    "nothing to do": ("true | xargs -r echo never", "true | ptaskd map -X echo never"),
}

USES = {
    name: (line.replace("MAP", "parallel"), line.replace("MAP", "ptaskd map")) for name, line in SAME_LINE.items()
} | OTHER_LINE
FAILING_USES = {"a failure does not stop the others", "stop after a failure", "retries"}

# Differences that the manual lists: a line, what GNU parallel prints for it, and what ptaskd prints.
DIFFERENCES = {
    "blank lines": ("printf 'a\\n\\n' | parallel -k echo [{}]", "[a]\n[]\n", "[a]\n"),
    "crlf": ("printf 'a\\r\\n' | parallel echo [{}]", "[a\r]\n", "[a]\n"),
    "unequal pairs": ("parallel echo ::: a b :::+ 1; echo $?", "a 1\n0\n", "2\n"),
    "an empty source": ("parallel echo ::: a :::", "a \n", ""),
    "spaces around columns": ("echo 'a, b' | parallel --colsep , echo [{2}]", "[b]\n", "[ b]\n"),
    "a placeholder in quotes": ("parallel 'echo \"{}\"' ::: 'a b'", "'a b'\n", "a b\n"),
    "several words": ("parallel echo '$((1 + 1))' ::: a", "2 a\n", "$((1 + 1)) a\n"),
    "a leading dot": ("parallel echo [{.}] ::: .bashrc", "[]\n", "[.bashrc]\n"),
    "a trailing slash": ("parallel echo [{/}] ::: dir/", "[]\n", "[dir]\n"),
    "a dot as separator": ("echo a.b | parallel --colsep . echo [{1}]", "[]\n", "[a]\n"),
    "a pipeline without a placeholder": ("parallel 'true | echo' ::: a; echo $?", "a\n0\n", "2\n"),
    "the exit code": ("parallel false ::: a b c; echo $?", "3\n", "1\n"),
    "uneven shares": ("seq 5 | parallel -k -j 4 -X echo", "1 2\n3 4\n5\n", "1 2\n3\n4\n5\n"),
}


@pytest.fixture
def run_both(batch, tmp_path):
    """Runs two lines, each among its own copy of FILES. Returns the exit code, the stdout and the files of each."""
    (scratch := tmp_path / "peers").mkdir()
    for_peers = {"PARALLEL_HOME": str(scratch), "PARALLEL_SHELL": "bash", "PARALLEL": "", "TMPDIR": str(scratch)}

    def run(line, side, environment):
        directory = batch / side
        for name, content in FILES.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(content)
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", line],
            cwd=directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            timeout=WAIT_LIMIT,
        )
        files = {path.relative_to(directory): path.is_dir() or path.read_bytes() for path in directory.rglob("*")}
        return done.returncode, os.fsdecode(done.stdout), files

    def run_lines(theirs, ours):
        program = "xargs" if "xargs" in theirs else "parallel"
        require(shutil.which(program), program)
        return run(theirs, "theirs", batch.env | for_peers), run(ours, "ours", batch.env)

    return run_lines


@pytest.mark.parametrize("use", USES)
def test_an_everyday_use_gives_the_same_result(run_both, use):
    theirs, ours = run_both(*USES[use])
    assert ours == theirs
    assert ours[0] == (1 if use in FAILING_USES else 0)


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_deliberate_difference(run_both, difference):
    line, *expected = DIFFERENCES[difference]
    assert [stdout for _, stdout, _ in run_both(line, line.replace("parallel", "ptaskd map"))] == expected
