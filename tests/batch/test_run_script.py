"""Task scripts. What a call means is held to bash itself, with `( "$@" )` for run_task."""

import re
import shlex
import signal
import subprocess
from itertools import accumulate
from pathlib import Path

import pytest
from harness import WAIT_LIMIT, kill, until

import ptaskd

LINE = re.compile(r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\] (START|END  ) (.*)\n")
PLAIN = 'run_task() { shift; ( "$@" ); }; source ./tasks.sh; register_tasks'

SAMPLES = {
    "functions and variables": """
        hidden=unexported; export shown=exported
        show() { echo "$1 $hidden $shown $inner $(printenv hidden shown)" > "$1"; hidden=changed; }
        register_tasks() {
            local inner
            for inner in 1 2 3; do run_task "n$inner" show "out$inner"; hidden=$hidden+; done
            show() { echo redefined > "$1"; }
            run_task last show out4
            echo "$hidden" > parent
        }""",
    "arrays": """
        declare -A table=([a]=1 ['b c']=$'two\\nlines'); list=(x '' 'y z'); sparse[7]=s; declare -i n=5; declare -r r=1
        dump() { local -n ref=list; n+=1; declare -p table list sparse n r mine ref > "$1"; }
        register_tasks() {
            local -a mine=(1); run_task a dump a
            mine+=(2); table[new]=3; unset 'list[0]'; run_task b dump b
        }""",
    "directory and umask": """
        register_tasks() {
            mkdir -p one two; cd one; umask 027; run_task a touch here
            cd ../two; run_task b eval 'cd ..; basename "$OLDPWD" > old; umask > mask'; run_task c touch there
        }""",
    "strict mode": """
        set -euo pipefail
        stops() { touch "$1.began"; false; touch "$1.went-on"; }
        unbound() { touch unbound.began; echo "$missing"; touch unbound.went-on; }
        piped() { false | true; touch piped.went-on; }
        register_tasks() { run_task a stops a & run_task b unbound & run_task c piped & run_task d stops d || :; wait; }
        """,
    "options": """
        shopt -s nullglob extglob; set -f -C; IFS=:
        report() { { echo "${-//[!aefuvxmCET]}"; shopt nullglob extglob; echo "$*"; set -o; } > "$1"; }
        register_tasks() { run_task a report a b c; set +f -a -E -T; run_task b report b; }""",
    "no variable of ours is exported": """
        set -a
        register_tasks() { run_task a eval 'env | grep -c -i "^__ptaskd" > count || :'; }""",
    "source": """
        echo 'greet() { echo "hello $1 from ${BASH_SOURCE[0]}" > greeting; }' > lib.sh
        source ./lib.sh
        [[ ${BASH_SOURCE[0]} == "$0" ]] && echo executed > how
        register_tasks() { run_task a greet you; echo "$# $(cd "$(dirname "$BASH_SOURCE")"; echo *.sh)" > args; }""",
    "here-documents": """
        write() { cat > "$1" <<END\nin a function: $1\nEND\n}
        register_tasks() {
            run_task a write a
            run_task b dd of=b status=none <<END\non the call\nEND
            run_task c dd of=c status=none <<< 'a string'
            echo piped | run_task d dd of=d status=none
        }""",
    "a while read loop": """
        register_tasks() {
            printf '%s\\n' a 'b c' d > list
            while IFS= read -r each; do run_task "$each" touch "file $each"; done < list
            while read -r first rest; do run_task x touch "$first-$rest"; done < <(cat list)
            read -r each < list; run_task again dd of=copy status=none < list
            echo piped | run_task later dd of=later status=none
        }""",
    "pipelines and subshells": """
        register_tasks() {
            seq 5 | while read -r n; do run_task "p$n" touch "p$n"; done
            ( cd /; run_task s touch "$OLDPWD/sub" )
            run_task up echo hello | tr a-z A-Z > up
            echo "got $(run_task captured echo it)" > captured
        }""",
    "odd arguments": """
        args() { printf '<%s>' "$@" > "args$#"; }
        register_tasks() {
            run_task same args; run_task same args ''; run_task $'two\\nlines' args $'a\\nb' ''
            run_task '' args '*' '$HOME' $'\\351\\t\\\\'; run_task big args 1 2 3 "$(seq 30000)"
        }""",
    "redirections": """
        both() { echo out; echo err >&2; }
        register_tasks() {
            run_task a both > a.out 2> a.err; run_task b both &> b.all; run_task c eval 'echo x >&3' 3> c
            { run_task d echo grouped; } > d
        }""",
    "traps": """
        trap 'echo "$? $(cat made)" >> trapped' EXIT
        own() { trap 'echo own > own' EXIT; sleep 0.1; echo made > made; }
        register_tasks() { run_task a own; }""",
    "the script's own background": """
        register_tasks() {
            ( exit 7 ) & pid=$!
            run_task a touch a
            wait "$!"; echo "$? $(( $! == pid )) $(jobs -p | wc -l)" > waited
        }""",
    "read-only variables and POSIX mode": """
        readonly IFS=, TMOUT=600; set -o posix +h
        register_tasks() { echo x | run_task a dd of=a status=none; wait; ls a > b; }""",
    "functions named like builtins": """
        exec() { echo "would run $*" >> log; }; wait() { echo own wait >> log; }; local() { :; }; printf() { :; }
        both() { exec it; wait; }
        register_tasks() { run_task a both; run_task b touch b; }""",
    "an ERR trap": """
        set -E; trap 'echo "$?" >> failures' ERR
        register_tasks() { read -r _ < /dev/null; run_task a true; wait; }""",
    "a last line that fails": """
        register_tasks() { run_task a touch a; }
        grep -qs x missing && echo found""",
    "a call that is larger than a line may be": """
        size() { echo "${#1}" > size; }
        register_tasks() { run_task a size "$(printf %2000000s)"; }""",
    "a call inside a task": """
        outer() { run_task inner touch inner; wait; ls inner > outer; }
        register_tasks() { run_task a outer; }""",
}


def effects(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): (path.stat().st_mode, path.read_bytes()) for path in files}


def run(batch, script, *flags, code=0, **options):
    (batch / "tasks.sh").write_text(script)
    return batch.run("run", "tasks.sh", *flags, code=code, **options)


def said(stdout):
    """The lines of stdout, without their times."""
    return LINE.sub(r"\1 \2\n", stdout).splitlines()


@pytest.mark.parametrize("name", SAMPLES)
def test_a_script_has_the_effects_that_it_has_under_bash(batch, tmp_path, name):
    (plain := tmp_path / "plain").mkdir()
    (plain / "tasks.sh").write_text(SAMPLES[name])
    theirs = subprocess.run(["bash", "-c", PLAIN], cwd=plain, stdin=subprocess.DEVNULL, capture_output=True)
    ours = run(batch, SAMPLES[name], "-n", 3, code=int(name == "strict mode"))
    assert len(effects(plain)) > 1
    assert effects(batch.directory) == effects(plain)
    assert bool(ours.stderr) == bool(theirs.stderr), ours.stderr


def test_at_most_n_tasks_run_at_once(batch):
    script = """meet() { touch "met$PTASKD_TASK_ID"; until [ -e met4 ]; do sleep 0.01; done; }
        work() { echo 1 >> events; ((PTASKD_TASK_ID > 4)) || meet; sleep 0.0$((RANDOM % 3)); echo -1 >> events; }
        register_tasks() { for n in {1..200}; do run_task "task $n" work; done; }"""
    lines = said(run(batch, script, "-n", 4).stdout)
    assert sorted(lines) == sorted(f"{word} task {n}" for word in ("START", "END  ") for n in range(1, 201))
    assert max(accumulate(1 if line.startswith("START") else -1 for line in lines)) == 4
    assert max(accumulate(map(int, (batch / "events").read_text().split()))) <= 4


def test_each_end_line_says_what_happened(batch):
    script = """strict() { set -e; false; echo unreachable; }
        register_tasks() {
            run_task exits exit 3; run_task execs exec false; run_task strict strict
            run_task killed eval 'kill -9 $BASHPID'; run_task group kill 0
            run_task missing no-such-program; run_task empty; run_task fine printf 'no newline'
        }"""
    done = run(batch, script, "-n", 1, code=1)
    assert [line for line in said(done.stdout) if not line.startswith("START")] == [
        "END   exits failed: it exited with code 3",
        "END   execs failed: it exited with code 1",
        "END   strict failed: it exited with code 1",
        "END   killed failed: it was killed by SIGKILL (status 137)",
        "END   group failed: it was killed by SIGTERM (status 143)",
        "END   missing failed: it exited with code 127",
        "no newline",
        "END   fine",
    ]
    assert "(empty) failed: the call has no command" in done.stderr
    done = run(batch, "register_tasks() { run_task slow sleep 600; }", "--timeout", 0.1, code=1)
    assert said(done.stdout) == ["START slow", "END   slow failed: it ran past its timeout of 100ms"]


def test_call_gets_the_standard_task_environment(batch):
    script = """look() { cat; echo "$PTASKD_TASK_ID $PTASKD_ATTEMPT $PTASKD_WORKER"; ls /proc/self/fd | xargs; }
        register_tasks() { run_task a look; run_task b grep -E 'Sig(Ign|Blk)' /proc/self/status; }"""
    lines = said(run(batch, script, "-n", 1, input="the script's own stdin").stdout)
    assert lines[:4] == ["START a", "1 1 1", "0 1 2 3", "END   a"]
    assert [int(line.split()[1], 16) & 0x7FFFFFFF for line in lines[5:7]] == [0, 0]


@pytest.mark.parametrize("loop", ["{} < list", "cat list | {}", '{} <<< "$(cat list)"'])
@pytest.mark.parametrize("inside", [":", "read -r _ <<< x"])
def test_tasks_do_not_consume_loop_input(batch, loop, inside):
    (batch / "list").write_text("a\nb\nc\n")
    body = f'while read -r each; do {inside}; run_task "$each" cat; wait; done'
    done = run(batch, f"register_tasks() {{ {loop.format(body)}; }}")
    assert said(done.stdout) == [f"{word} {name}" for name in "abc" for word in ("START", "END  ")]


def test_a_redirection_between_the_two_streams_is_honoured(batch):
    done = run(batch, "register_tasks() { run_task a echo to-err >&2; run_task b ls missing 2>&1 || :; }", code=1)
    assert done.stderr.startswith("to-err\n")
    assert "missing" in done.stdout


def test_tasks_start_while_the_script_registers_and_wait_waits_for_them(batch):
    script = """slow() { sleep 0.2; touch "$1"; }
        register_tasks() {
            run_task a touch a; until [ -e a ]; do sleep 0.01; done
            run_task b slow b; run_task c slow c & wait; ls b c
            run_task d slow d &
        }"""
    lines = said(run(batch, script, "-n", 2).stdout)
    assert lines[-4:] == ["b", "c", "START d", "END   d"]


@pytest.mark.parametrize(("ending", "status"), [("exit 5", 5), ("return 4", 4), ("set -e; false", 1), (":", 0)])
def test_registered_tasks_finish_and_the_exit_trap_comes_last(batch, ending, status):
    script = f"""register_tasks() {{ trap 'echo "trap $?"' EXIT; run_task a sleep 0.2; {ending}; }}"""
    done = run(batch, script, code=int(bool(status)))
    assert said(done.stdout) == ["START a", "END   a", f"trap {status}"]
    assert (f"the task script failed: it exited with code {status}" in done.stderr) == bool(status)


def test_each_attempt_starts_from_the_call(batch, gate):
    """Only the first attempt has a timeout, and only once it has changed the variable."""
    (batch / "tasks.sh").write_text(f"""n=0; flaky() {{ n=$((n + 1)); echo "n=$n"; {gate.command}; }}
        register_tasks() {{ run_task a flaky; n=7; }}""")
    with batch.spawn("run", "tasks.sh", "--retries", 1, "--retry-delay", "1h", "--record", "record") as process:
        try:
            gate.wait_until_reached()
            client = ptaskd.Client(batch / "record")
            client.edit(1, timeout=0.001)
            until(lambda: client.show(1).state == "queued")
            gate.open()
            client.edit(1, timeout=0, delay=0)
            out, _ = process.communicate(timeout=WAIT_LIMIT)
        finally:
            process.kill()
    assert process.returncode == 0
    assert said(out.decode()) == [
        "START a",
        "END   a failed: it ran past its timeout of 1ms; it will be retried",
        "START a (attempt 2)",
        "n=1",
        "END   a",
    ]


def test_call_runs_again_after_its_worker_dies(batch, gate):
    (batch / "tasks.sh").write_text(f"hold() {gate.command}\nregister_tasks() {{ run_task a hold; }}")
    with batch.spawn("run", "tasks.sh", "-n", 1, "--record", "record") as process:
        gate.wait_until_reached()
        kill(int((batch / "record/.ptaskd/pids/worker-1.pid").read_text()))
        gate.wait_until_reached(2)
        gate.open()
        out, _ = process.communicate(timeout=WAIT_LIMIT)
    assert said(out.decode()) == ["START a", "END   a interrupted: its worker died", "START a (attempt 2)", "END   a"]
    assert process.returncode == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_script_leaves_nothing_and_resumes(batch, gate, number):
    (batch / "tasks.sh").write_text(f"""trap 'touch trapped' EXIT
        hold() {{ echo so far; {gate.command}; }}
        register_tasks() {{ run_task a true; run_task b hold; run_task c true; [ -e trapped ] || sleep 600; }}""")
    with batch.spawn("run", "tasks.sh", "-n", 1, "--record", "record") as process:
        gate.wait_until_reached()
        process.send_signal(number)
        out, _ = process.communicate(timeout=WAIT_LIMIT)
    if number == signal.SIGINT:
        assert (process.returncode, batch.processes()) == (130, [])
        assert said(out.decode())[-2:] == ["so far", "END   b interrupted: the pool was stopped"]
    until(lambda: not batch.processes())
    assert (batch / "trapped").exists()
    gate.open()
    done = batch.run("run", "tasks.sh", "-n", 1, "--record", "record", "--resume")
    assert said(done.stdout) == ["START b", "so far", "END   b", "START c", "END   c"]


@pytest.mark.parametrize(("condition", "ending"), [("EXIT", ":"), ("EXIT", "exit 3"), ("TERM", ":")])
def test_traps_run_when_interrupted_after_registration(batch, gate, condition, ending):
    (batch / "tasks.sh").write_text(f"""trap 'env echo cleaned >&2' {condition}; hold() {gate.command}
        register_tasks() {{ run_task a hold; {ending}; }}""")
    with batch.spawn("run", "tasks.sh") as process:
        gate.wait_until_reached()
        process.terminate()
        assert process.communicate(timeout=WAIT_LIMIT)[1].startswith(b"cleaned\n")


def test_a_wait_holds_up_no_other_caller(batch):
    script = """first() { touch began; until [ -e b ]; do sleep 0.01; done; }
        register_tasks() { run_task a first; { until [ -e began ]; do sleep 0.01; done; run_task b touch b; } & }"""
    run(batch, script, "-n", 2)


def test_background_process_outlives_batch(batch, gate):
    script = f"""bash -c {shlex.quote(f"{gate.command}; echo late && touch lived")} &
        register_tasks() {{ run_task a true; }}"""
    run(batch, script)
    gate.open()
    until((batch / "lived").exists)


def test_output_filter_is_flushed(batch):
    script = "exec > >(exec tac)\nregister_tasks() { echo 1; run_task a echo 2; }"
    assert said(run(batch, script).stdout)[-2:] == ["2", "1"]


def test_a_task_that_is_stopped_and_continued_succeeds(batch):
    script = """nap() { me=$BASHPID; { until grep -q stopped /proc/$me/status; do :; done; kill -CONT $me; } &
            kill -STOP $me; }
        register_tasks() { run_task a nap; }"""
    run(batch, script)


def test_fail_fast_ends_a_script_that_would_register_for_ever(batch):
    script = "trap 'echo trap' EXIT\nregister_tasks() { run_task bad false; while :; do run_task more true; done; }"
    done = run(batch, script, "-n", 1, "--fail-fast", code=1)
    assert said(done.stdout) == ["START bad", "END   bad failed: it exited with code 1", "trap"]


def test_dry_run_lists_the_calls(batch):
    done = run(batch, "function register_tasks { run_task 'a b' touch 'x y'; wait; run_task c :; }", "--dry-run")
    assert done.stdout == "a b: touch 'x y'\nc: :\n"
    assert not (batch / "x y").exists()


@pytest.mark.parametrize(
    "script",
    [
        "register_tasks() { run_task a true; }\nregister_tasks\nwait",
        "run_task() { echo own; }\nregister_tasks() { run_task a true; }",
        "register_tasks ()\n{\n run_task a true\n}\n[ -e nothing ] && echo never",
    ],
)
def test_a_call_runs_once_and_through_ptaskd(batch, script):
    assert said(run(batch, script).stdout) == ["START a", "END   a"]


def test_early_exit_gets_a_note(batch):
    assert "before register_tasks was called" in run(batch, "register_tasks() { run_task a :; }\nexit 0").stderr


def test_tracing_hides_the_prelude(batch):
    done = run(batch, "register_tasks() { set -x; run_task a echo traced; wait; }")
    assert "+ echo traced" in done.stderr
    assert "ptaskd" not in done.stderr


def test_the_kind_of_file_is_decided_without_running_it(batch):
    assert run(batch, "echo register_tasks\n# register_tasks() {").stdout == "register_tasks\n"
    assert run(batch, "register_tasks() { :; }; echo a line", "--lines").stdout == "a line\n"
    assert "START a" in run(batch, "eval 'register_tasks() { run_task a :; }'", "--script").stdout
    assert "START b" in batch.shell("ptaskd run <(echo 'register_tasks() { run_task b :; }')")
    assert "START c" in batch.run("run", "-", "--script", input="register_tasks() { run_task c :; }").stdout


@pytest.mark.parametrize(
    ("script", "code", "words"),
    [
        ("register_tasks() {\r\n run_task a true\r\n}\r\n", 2, "CRLF"),
        ("\ufeffregister_tasks() { run_task a true; }\n", 2, "BOM"),
        ("register_tasks() { run_task a true; }\nif then\n", 1, "syntax error"),
    ],
)
def test_a_script_that_bash_cannot_read_runs_nothing(batch, script, code, words):
    done = run(batch, script, code=code)
    assert (done.stdout, words in done.stderr) == ("", True)
