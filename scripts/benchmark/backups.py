"""A backup of a large pool that is busy, and its restore."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise

from benchmark.dashboard import add_tasks
from benchmark.figures import Figure, at_most, number
from benchmark.pools import Pool, started
from benchmark.timing import clock, expect, until
from benchmark.workspace import WORKERS, Workspace

_NAP = 0.005
_SECONDS_OF_WORK = 120


def backup(workspace: Workspace) -> Iterator[Figure]:
    """How long a backup holds up a busy pool with a million tasks, and how long it and the restore take."""
    count, file = workspace.million, workspace.directory() / "pool.tar.gz"
    with started(workspace) as pool:
        pool.run("pause")
        add_tasks(pool.directory, "succeeded", count)
        queued = workspace.size(int(_SECONDS_OF_WORK * WORKERS / _NAP), 20_000)
        pool.fill(f"sleep {_NAP}\n".encode() * queued)
        pool.run("resume")
        until(lambda: pool.counts()["succeeded"] > count + 100, "the pool to be busy")
        began = time.time()
        seconds, _ = clock(lambda: pool.run("backup", str(file)))
        time.sleep(seconds)
        expect(pool.counts()["queued"] > 0, True, "whether the pool was busy to the end")
    during, after = _starts(pool, count, began, seconds), _starts(pool, count, began + seconds, seconds)
    yield Figure(
        f"Longest time in which no task starts, during a `backup` of {count:,} tasks",
        _longest_gap(during) * 1000,
        " ms",
        at_most(500),
        f"{number(_longest_gap(after) * 1000)} ms afterwards; "
        f"{number((len(during) - 2) / seconds)} against {number((len(after) - 2) / seconds)} tasks/s",
    )
    store = (pool.directory / ".ptaskd/tasks.db").stat().st_size
    yield Figure("That backup", seconds, " s", None, f"{number(file.stat().st_size / 2**20)} of {store >> 20} MiB")

    restored = Pool(workspace.directory())
    seconds, _ = clock(lambda: restored.run("restore", str(file)))
    expect(restored.counts().total(), count + queued, "restored tasks")
    yield Figure("Its `restore`", seconds, " s")


def _starts(pool: Pool, after_id: int, began: float, seconds: float) -> list[float]:
    """The times at which tasks started within a period, between its two ends."""
    query = "SELECT started_at FROM attempts WHERE task > ? AND started_at BETWEEN ? AND ? ORDER BY 1"
    with closing(sqlite3.connect(pool.directory / ".ptaskd/tasks.db")) as store:
        return [began, *(at for (at,) in store.execute(query, (after_id, began, began + seconds))), began + seconds]


def _longest_gap(times: list[float]) -> float:
    return max(later - earlier for earlier, later in pairwise(times))
