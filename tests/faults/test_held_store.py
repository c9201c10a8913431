"""A command is suspended in the middle of a write."""

import signal
from contextlib import contextmanager

import psutil
import pytest
from harness import WAIT_LIMIT, until

SIGNAL_IN_TRANSACTION = """
import signal, sqlite3

def connect(*arguments, real=sqlite3.connect, **options):
    connection = real(*arguments, **options)
    connection.set_trace_callback(trace)
    return connection

def trace(statement, pending=[%d]):
    if statement.startswith("INSERT INTO tasks") and pending:
        signal.raise_signal(pending.pop())

sqlite3.connect = connect
"""


@contextmanager
def suspended_submit(pool, number=signal.SIGSTOP):
    """A `submit` that has stopped after it got a signal in the middle of its transaction."""
    (site := pool / "site").mkdir()
    (site / "sitecustomize.py").write_text(SIGNAL_IN_TRANSACTION % number)
    with pool.spawn("submit", "--delay", "1h", "true", env={"PYTHONPATH": str(site)}, process_group=0) as submit:
        try:
            until(lambda: psutil.Process(submit.pid).status() == psutil.STATUS_STOPPED, "the submit to stop")
            yield submit
        finally:
            submit.send_signal(signal.SIGCONT)
        assert submit.wait(WAIT_LIMIT) == 0


def test_ctrl_z_waits_for_the_commit(pool):
    pool.start()
    with suspended_submit(pool, signal.SIGTSTP):
        assert pool.status()["counts"]["queued"] == 1
        assert pool.run("submit", "--wait", "echo goes on").stdout == "goes on\n"


def test_a_prune_that_cannot_get_the_store_keeps_the_output(pool):
    pool.start(workers=1)
    pool.finish("head -c 100000 /dev/zero")
    with suspended_submit(pool):
        pool.run("prune", "1", code=1)
        assert len(pool.stdout(1)) == 100_000


@pytest.mark.parametrize("stops", [False, True])
def test_a_suspended_holder_is_named_and_no_result_is_lost(pool, gate, stops):
    pool.start(workers=1)
    pool.write(f"{gate.command}; echo done")
    gate.wait_until_reached()
    with suspended_submit(pool) as submit:
        remedy = f"kill -CONT {submit.pid}"
        assert remedy in pool.run("status").stderr
        until(lambda: remedy in pool.log())
        gate.open()
        assert remedy in pool.run("submit", "true", code=1).stderr
        if stops:
            pool.run("stop", code=None)
            assert pool.supervisor() is None
    pool.start(workers=1)
    assert (pool.reach(1, "succeeded").attempts, pool.stdout(1), len(gate.pids())) == (1, "done\n", 1)
