"""The option `tty`: a task on a pseudo-terminal."""

import json
import shlex
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from harness import is_alive, until
from pool_processes import descriptors_of, until_asleep

import ptaskd

PYTHON = shlex.quote(sys.executable)
CALLS = """
import os, sys
def run(item):
    print(item, sys.stdout.isatty())
    print("error", file=sys.stderr)
    if item == "exit":
        os._exit(3)
"""


def test_both_streams_come_in_order_with_plain_newlines(pool):
    pool.start()
    line = "echo a; echo b >&2; echo c > /dev/tty; stty size; printenv TERM PAGER COLUMNS; test -t 0"
    task = pool.submit("--tty", line, env={"TERM": "dumb", "PAGER": "less", "COLUMNS": "200"})
    pool.reach(task, "succeeded")
    logs = pool.client.logs(task)
    assert logs.stdout == b"a\nb\nc\n24 80\nxterm-256color\ncat\n"
    assert logs.stderr == b""


def test_a_buffered_print_shows_while_the_task_runs(pool):
    pool.start()
    task = pool.submit("--tty", "--env", "PYTHONUNBUFFERED=", f"{PYTHON} -c 'print(1); import signal; signal.pause()'")
    until(lambda: pool.stdout(task) == "1\n")


def test_output_larger_than_the_terminal_holds_is_kept_whole(pool):
    pool.start()
    task = pool.submit("--tty", "seq 100000")
    pool.reach(task, "succeeded")
    assert pool.stdout(task).split("\n") == [*map(str, range(1, 100001)), ""]


def descriptors_outside(pool, pid):
    """What a process has open, but for the pool's own files, which a worker opens when it needs them."""
    return sorted(target for target in descriptors_of(pid).values() if not target.is_relative_to(pool.directory))


def test_a_worker_gives_up_each_terminal(pool):
    pool.start(workers=1)
    pool.reach(pool.submit("true"), "succeeded")
    (worker,) = pool.workers()
    until_asleep([worker])
    before = descriptors_outside(pool, worker)
    for command in (["true"], ["/no/such/program"], ["sh", "-c", "kill -9 $$"], ["echo", "last"]):
        pool.client.submit(command, tty=True)
    pool.client.submit("echo > /dev/tty")
    assert [task.reason for task in pool.finish()] == [None, None, "spawn", "signal", None, "exit"]
    assert pool.workers() == [worker]
    until_asleep([worker])
    assert descriptors_outside(pool, worker) == before
    files = [each.path for each in psutil.Process(worker).open_files()]
    assert len(files) == len(set(files)), "a fork closes the store, which is then opened again"


def test_the_death_of_the_shell_leaves_its_children_their_grace(pool):
    (pool / "child.sh").write_text(
        "trap 'until grep -q \") Z\" /proc/$PPID/stat; do sleep 0.01; done; touch saved; exit' TERM\n"
        "echo ready; while :; do sleep 0.05; done\n"
    )
    pool.start()
    task = pool.submit("--tty", "sh child.sh; echo never")
    until(lambda: "ready" in pool.stdout(task))
    pool.run("cancel", task)
    pool.reach(task, "cancelled")
    assert (pool / "saved").exists()


def test_a_background_process_is_hung_up_unless_it_ignores_that(pool, gate):
    pool.start()
    line = f"sleep 600 & echo $!; trap '' HUP; ({gate.command}; seq 100000 && touch done) &"
    task = pool.submit("--tty", line)
    pool.reach(task, "succeeded")
    until(lambda: not is_alive(int(pool.stdout(task))))
    gate.open()
    until(Path("done").exists)


def test_a_call_has_a_terminal_only_if_it_asks(pool):
    (pool / "calls.py").write_text(CALLS)
    pool.start("--call", "calls:run", workers=1)
    for arguments in (["a"], ["--tty", "b"], ["--tty", "exit"], ["--tty", "c"], ["d"]):
        pool.submit(*arguments)
    tasks = pool.finish()
    assert [task.exit_code for task in tasks] == [0, 0, 3, 0, 0]
    assert [pool.stdout(task.id) for task in tasks] == [
        "a False\n",
        "b True\nerror\n",
        "exit True\nerror\n",
        "c True\nerror\n",
        "d False\n",
    ]


def test_map_keeps_its_stdin_on_a_terminal(batch):
    assert batch.run("map", "--tty", "cat; test -t 1 && echo {} >&2", ":::", "x").stdout == "x\n"
    assert batch.run("map", "--tty", "--pipe", "test -t 1 && wc -l", input="a\nb\n").stdout == "2\n"


def test_results_reads_a_coloured_line_after_a_progress_bar(pool):
    pool.start()
    pool.reach(pool.submit("--tty", r"""printf ' 50%%\r\033[1m{"loss": \033[0;32m2}\033[0m\n'"""), "succeeded")
    assert json.loads(pool.run("results", "--json").stdout)["loss"] == 2


def test_a_full_terminal_refuses_lines_and_loses_none(pool, gate):
    pool.start()
    task = pool.submit("--tty", f"stty -echo; {gate.command}; awk '/end/ {{ exit }} {{ print length }}'")
    gate.wait_until_reached()
    taken = 0
    with pytest.raises(ptaskd.PtaskdError, match="no room"):
        for taken in range(100):  # noqa: B007
            pool.client.send(task, "x" * 4095)
    gate.open()

    def send_end():
        with suppress(ptaskd.PtaskdError):
            pool.client.send(task, "end\n\x04")
            return True

    until(send_end)
    pool.reach(task, "succeeded")
    assert pool.stdout(task) == "4095\n" * taken
