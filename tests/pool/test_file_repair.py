"""What a supervisor does when files that were deleted under it cannot simply be put back."""

import os
import shutil
import signal
from contextlib import contextmanager

from harness import is_alive, until
from pool_processes import until_idle


@contextmanager
def suspended(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def files_of(pool):
    statuses = {path: path.lstat() for path in pool.directory.rglob("*") if not path.name.endswith("-shm")}
    return {path: (each.st_ino, each.st_size, each.st_mtime_ns) for path, each in statuses.items()}


def test_displaced_pool_stops_without_touching_the_new_pool(pool, gate):
    pool.start()
    pool.write(gate.command)
    old = [pool.supervisor(), *pool.workers(), *gate.wait_until_reached()]
    until_idle(pool)
    with suspended(old[0]):
        shutil.rmtree(pool / ".ptaskd")
        pool.fifo.unlink()
        pool.start()
        pool.finish("true")
        new = [pool.supervisor(), *pool.workers()]
        until_idle(pool)
        before = files_of(pool)
    until(lambda: not any(map(is_alive, old)), "the old pool and its task to end")
    assert files_of(pool) == before
    assert [pool.supervisor(), *pool.workers()] == new
    assert [task.state for task in pool.finish("true")] == ["succeeded"] * 2


def test_deleted_spool_is_logged_as_a_possible_loss(pool):
    pool.start()
    spool = pool / ".ptaskd/spool/default.a"
    with open(pool.fifo, "ab", buffering=0) as writer:
        writer.write(b"echo half a line")
        until(lambda: spool.read_bytes().endswith(b"half a line"))
        spool.unlink()
        until(lambda: "made anew" in pool.log())
    [line] = [line for line in pool.log().splitlines() if "made anew" in line]
    assert "spool/default.a" in line and "lines that were in it and were not tasks yet may be lost" in line
