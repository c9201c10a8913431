"""A suspended process that holds the store's lock neither makes `stop` hang in silence nor costs a result."""

import subprocess
import sys
from contextlib import contextmanager

import psutil
from harness import WAIT_LIMIT, is_alive, until

HOLD = "import fcntl, signal, sys; fcntl.flock(file := open(sys.argv[1]), fcntl.LOCK_EX); signal.raise_signal(19)"


@contextmanager
def suspended_holder(pool):
    with subprocess.Popen([sys.executable, "-c", HOLD, pool / ".ptaskd/store.lock"]) as holder:
        try:
            until(lambda: psutil.Process(holder.pid).status() == psutil.STATUS_STOPPED)
            yield holder.pid
        finally:
            holder.kill()


def finish_under_the_lock(gate):
    gate.open()
    until(lambda: not is_alive(gate.pids()[0]))


def assert_recorded_once(pool, gate):
    task = pool.reach(1, "succeeded")
    assert (task.attempts, len(gate.pids()), pool.stdout(1)) == (1, 1, "kept\n")


def test_stop_names_the_holder_and_the_next_start_records_the_result(pool, gate):
    pool.start(workers=1)
    pool.write(f"{gate.command}; echo kept")
    gate.wait_until_reached()
    with suspended_holder(pool) as holder:
        finish_under_the_lock(gate)
        stopped = pool.run("stop", "--grace", "0", code=None)
        assert str(holder) in stopped.stderr
    until(lambda: not pool.processes())
    pool.start(workers=1)
    assert_recorded_once(pool, gate)


def test_a_drain_names_the_holder_and_completes_when_the_lock_is_free(pool, gate):
    pool.start(workers=1)
    pool.write(f"{gate.command}; echo kept")
    gate.wait_until_reached()
    with suspended_holder(pool) as holder:
        finish_under_the_lock(gate)
        stop = pool.spawn("stop", "--drain")
        said = stop.stderr.readline()
    with stop:
        assert (b"%d" % holder in said, stop.wait(WAIT_LIMIT)) == (True, 0)
    assert_recorded_once(pool, gate)
