"""Lines as data, for a handler or a Python function."""

import os
import subprocess
import textwrap
from collections import Counter

import pytest
from harness import is_alive, until

import ptaskd
from ptaskd.model import handler

HOSTILE = ['$(touch x); "y', "`touch x`", "# no comment", '{"command": "touch x"}', " a\tb ", "{} {.}", "\\1", "\udce9"]


def test_three_workers_share_nine_words(pool):
    (pool / "handle").write_text(
        textwrap.dedent("""\
            #!/bin/sh
            echo >> arrived
            until [ "$(wc -l < arrived)" -ge $(( (${1#tarea} + 2) / 3 * 3 )) ]; do sleep 0.02; done
            echo "$1 $PTASKD_WORKER"
        """)
    )
    (pool / "handle").chmod(0o755)
    pool.start("--handler", "./handle", workers=3)
    pool.shell("for n in {1..9}; do echo tarea$n >> queue.fifo; done")
    tasks = pool.finish()
    assert [pool.stdout(task) for task in tasks] == [f"tarea{task.id} {task.worker}\n" for task in tasks]
    assert Counter(task.worker for task in tasks) == {1: 3, 2: 3, 3: 3}


def test_a_line_is_one_argument_as_written(pool):
    pool.start("--handler", "printf '<%s>'")
    pool.write(*HOSTILE)
    pool.reach(len(HOSTILE), "succeeded")
    pool.run("submit", "-0", "--file", "-", input="two\nlines\r\0")
    pool.submit("--", "-n")
    assert [pool.stdout(task) for task in pool.finish()] == [f"<{item}>" for item in [*HOSTILE, "two\nlines\r", "-n"]]
    assert not (pool / "x").exists()
    with pytest.raises(ptaskd.UsageError, match="one item a task"):
        pool.client.submit(["touch", "x"])
    *_, huge = pool.finish("x" * 200_000)
    assert (huge.reason, huge.exit_code) == ("spawn", 126)
    assert "128 KiB" in huge.error


def test_real_files_give_what_the_handler_gives_for_the_same_list(pool):
    (pool / "files").mkdir()
    for number, name in enumerate(["a b", "-n", "'", "*", "é", "\udce9", "back\\slash", "#", '{"']):
        (pool / "files" / name).write_text(str(number))
    pool.start("--handler", "sha256sum --")
    pool.shell("find files -type f | tee list >> queue.fifo")
    assert len(pool.finish()) == 9
    expected = subprocess.check_output(["xargs", "-a", "list", "-d", "\n", "sha256sum", "--"])
    assert pool.client.logs(all=True).stdout == expected


@pytest.mark.parametrize(
    ("item", "parts"),
    [
        ("a/b.c/d.tar.gz", ["a/b.c/d.tar", "d.tar.gz", "a/b.c", "d.tar"]),
        ("a.b/c", ["a.b/c", "c", "a.b", "c"]),
        ("file.txt", ["file", "file.txt", ".", "file"]),
        ("/top.x", ["/top", "top.x", "/", "top"]),
        ("dir/.hidden", ["dir/.hidden", ".hidden", "dir", ".hidden"]),
        ("a/b/", ["a/b/", "b", "a", "b"]),
        ("{/}.x", ["{/}", "}.x", "{", "}"]),
    ],
)
def test_placeholders(item, parts):
    words = handler.fill("cmd {.} {/} {//} {/.} 'in={} {}' {x}", item.encode())
    assert [word.decode() for word in words] == ["cmd", *parts, f"in={item} {item}", "{x}"]


@pytest.mark.parametrize(
    "unsafe",
    [
        "cat {} | wc",
        "cat {} >out",
        "a && b",
        "a; b",
        "echo $(cat {})",
        "sh -c 'cat {}'",
        "sh -c",
        "/bin/bash -euo pipefail -c 'cat \"{.}\"'",
        "bash --rcfile rc -c 'cat {}'",
        "nice -n 5 env A=b dash -ec -- 'cat {/}'",
    ],
)
def test_a_handler_that_needs_a_shell_is_refused(unsafe):
    with pytest.raises(ValueError) as refusal:
        handler.check(unsafe)
    assert """sh -c '... "$1"' _ {}""" in str(refusal.value)


@pytest.mark.parametrize(
    "safe", ["""sh -c 'cat "$1" | wc > "$2"' _ {} {.}.n""", "grep -E 'a|b' --", "bash script.sh -c {}", r"tr \| '&'"]
)
def test_a_handler_may_have_quoted_shell_syntax(safe):
    assert handler.check(safe) == safe


def test_a_named_queue_remembers_its_handler_too(pool):
    pool.configure('[queues.data]\nhandler = "echo"')
    pool.start()
    pool.configure("[queues.data]")
    assert "keeps its handler 'echo'" in pool.run("reload").stderr
    pool.run("stop")
    pool.configure("")
    pool.run("restart")
    pool.configure("[queues.data]")
    assert "keeps its handler 'echo'" in pool.run("restart").stderr
    pool.write("touch x", fifo="data.fifo")
    assert pool.stdout(pool.finish()[0]) == "touch x\n"
    with pytest.raises(ptaskd.UsageError, match="takes commands"):
        pool.client.edit(1, queue="default")


WORK = """
import asyncio, ctypes, os, subprocess, sys, time

with open("imports", "a") as imports:
    print(os.getpid(), file=imports)

def echo(item):
    print(type(item).__name__, item)

def run(item):
    exec(item)

async def later(item):
    await asyncio.sleep(0)
    print("later", item)

def generate(item):
    yield item
"""


@pytest.fixture
def work(pool):
    (pool / "work.py").write_text(WORK)
    return lambda: (pool / "imports").read_text().split()


def test_a_function_gets_each_line_as_str_after_one_import(pool, work):
    pool.start("--call", "work:echo", workers=1)
    checked = len(work())
    assert [pool.stdout(task) for task in pool.finish(*HOSTILE, "x" * 500_000)] == [
        f"str {item}\n" for item in (*HOSTILE, "x" * 500_000)
    ]
    assert len(work()) == checked + 1


def test_a_generator_is_refused(pool, work):
    assert "is a generator" in pool.start("--call", "work:generate", code=2).stderr


def test_a_file_name_as_the_module_is_refused(pool, work):
    assert "without .py" in pool.start("--call", "work.py:later", code=2).stderr


def test_a_coroutine_is_awaited(pool, work):
    pool.start("--call", "work:later")
    assert pool.stdout(pool.finish("item")[0]) == "later item\n"


def test_a_failing_function_affects_only_its_own_task(pool, work):
    pool.start("--call", "work:run", workers=1)
    [worker] = pool.workers()
    endings = {
        "1 / 0": ("exception", None, "ZeroDivisionError: division by zero"),
        "e = KeyError(1); e.add_note('a note'); raise e": ("exception", None, "KeyError: 1"),
        "not python!": ("exception", None, "SyntaxError: invalid syntax"),
        "raise ValueError('\\udce9\\ud800')": ("exception", None, "ValueError"),
        "input()": ("exception", None, "EOFError"),
        "sys.exit(3)": ("exit", 3, "code 3"),
        "sys.exit('why')": ("exception", None, "why"),
        "sys.exit()": (None, 0, ""),
        "os._exit(0)": ("exit", 0, "mid-call"),
        "ctypes.string_at(0)": ("signal", None, "SIGSEGV"),
        "os.fork()": (None, 0, ""),
        "os.chdir('/'); os.environ['LEFT'] = 'x'": (None, 0, ""),
        "sys.stdout.close()": (None, 0, ""),
        "sys.stdout = None; os.close(2)": (None, 0, ""),
    }
    probe = "print(os.getcwd(), os.getenv('LEFT'), os.getenv('PTASKD_TASK_ID')); print('e', file=sys.stderr)"
    tasks = pool.finish(*(each for code in endings for each in (code, probe)))
    for task, after, (reason, code, error) in zip(tasks[::2], tasks[1::2], endings.values(), strict=True):
        assert (task.reason, task.exit_code) == (reason, code), task
        assert error in (task.error or "")
        assert pool.client.logs(after) == (f"{pool.directory} None {after.id}\n".encode(), b"e\n"), task
    assert 'work.py", line 11, in run' in os.fsdecode(pool.client.logs(1).stderr)
    assert pool.workers() == [worker]


def test_a_timeout_ends_a_function_with_what_it_started(pool, work):
    pool.start("--call", "work:run", workers=1)
    code = "print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid); time.sleep(600)"
    task = pool.client.submit(code)
    child = int(until(lambda: pool.stdout(task)))
    assert [each.state for each in pool.client.cancel(task)] == ["cancelled"]
    assert not is_alive(child)
    assert pool.client.submit("time.sleep(600)", timeout=0.1, wait=True).reason == "timeout"
    assert pool.client.submit("pass", wait=True).state == "succeeded"


def test_subprocesses_of_a_function_get_the_attempts_variables(pool):
    source = "import os\ndef f(item):\n    os.system('echo $PTASKD_TASK_ID $PTASKD_ATTEMPT')\n    exec(item)\n"
    (pool / "spawning.py").write_text(source)
    pool.start("--call", "spawning:f", workers=1)
    tasks = pool.finish("pass", "os.environ.clear()", "os.environ['PTASKD_TASK_ID'] = 'x'", "pass")
    assert [pool.stdout(task.id) for task in tasks] == ["1 1\n", "2 1\n", "3 1\n", "4 1\n"]
