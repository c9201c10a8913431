"""A power cut keeps what was synced. So syncs must come in the right order, and either file may lag the other."""

import os

from harness import kill, until
from pool_processes import freeze, holding, supervisor_of, workers_of

from ptaskd.config.paths import Paths

TRACER = """
import os
def trace(name, describe, real):
    def traced(*arguments):
        real(*arguments)
        with open(os.environ["TRACE"], "a") as file:
            print(name, os.path.basename(describe(arguments[-1])), file=file)
    setattr(os, name, traced)
trace("fsync", lambda descriptor: os.readlink(f"/proc/self/fd/{descriptor}"), os.fsync)
trace("rename", os.fspath, os.rename)
"""


def traced(pool, directory):
    """Returns a function that gives the syncs and renames of the pool's commands and processes so far."""
    (directory / "sitecustomize.py").write_text(TRACER)
    (trace := directory / "trace").touch()
    pool.env |= {"PYTHONPATH": str(directory), "TRACE": str(trace)}
    return lambda: trace.read_text().splitlines()


def test_store_is_synced_before_the_spool_is_reclaimed(pool, gate, tmp_path):
    events = traced(pool, tmp_path)
    pool.start(workers=1)
    earlier = len(events())
    pool.write(gate.command)
    until(lambda: "rename default.a" in events()[earlier:], "the spool to be reclaimed")
    later = events()[earlier:]
    assert {"fsync default.a", "fsync tasks.db-wal"} <= set(later[: later.index("rename default.a")])


def test_submit_syncs_before_it_answers(pool, tmp_path):
    pool.start(workers=1)
    pool.client.pause()
    events = traced(pool, tmp_path)
    pool.submit("true")
    assert "fsync tasks.db-wal" in events()


def test_spool_that_lags_the_store_swallows_no_later_line(pool):
    pool.start(workers=1)
    spool = pool / ".ptaskd/spool/default.a"
    empty = spool.stat().st_size
    paths = Paths(pool.directory)
    with holding(paths.store_lock, paths.queue_lock):
        freeze(supervisor_of(pool))  # a timer may wake it at any moment, and it must not keep a lock
    pool.write("true, and longer than the next line")
    pool.reach(1, "failed")
    kill(supervisor_of(pool), *workers_of(pool))
    assert spool.stat().st_size > empty
    os.truncate(spool, empty)
    pool.start(workers=1)
    assert [task.command for task in pool.finish("true")][1:] == ["true"]
