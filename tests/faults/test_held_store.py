"""A command is suspended in the middle of a write."""

import os
import signal
from contextlib import contextmanager

import psutil
import pytest
from harness import WAIT_LIMIT, until
from pool_processes import freeze

from ptaskd.system.flock import holder_of

MANY = 150_000


@contextmanager
def large_submit(pool):
    """A `submit --file` that holds the store when the block begins."""
    (pool / "many").write_text("true\n" * MANY)
    with open(os.devnull, "w") as null:
        submit = pool.spawn("submit", "--delay", "1h", "--file", "many", stdout=null, process_group=0)
    with submit:
        try:
            until(lambda: holder_of(str(pool / ".ptaskd/store.lock")).pid == submit.pid, "the transaction")
            yield submit
        finally:
            submit.send_signal(signal.SIGCONT)
        assert submit.wait(WAIT_LIMIT) == 0


def test_ctrl_z_waits_for_the_commit(pool):
    pool.start()
    with large_submit(pool) as submit:
        submit.send_signal(signal.SIGTSTP)
        until(lambda: psutil.Process(submit.pid).status() == psutil.STATUS_STOPPED)
        assert pool.status()["counts"]["queued"] == MANY
        assert pool.run("submit", "--wait", "echo goes on").stdout == "goes on\n"


def test_a_prune_that_cannot_get_the_store_keeps_the_output(pool):
    pool.start(workers=1)
    pool.finish("head -c 100000 /dev/zero")
    with large_submit(pool) as submit:
        freeze(submit.pid)
        pool.run("prune", "1", code=1)
        assert len(pool.stdout(1)) == 100_000


@pytest.mark.parametrize("stops", [False, True])
def test_a_suspended_holder_is_named_and_no_result_is_lost(pool, gate, stops):
    pool.start(workers=1)
    pool.write(f"{gate.command}; echo done")
    gate.wait_until_reached()
    with large_submit(pool) as submit:
        freeze(submit.pid)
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
