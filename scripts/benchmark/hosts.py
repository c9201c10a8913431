"""Pools that share a PostgreSQL server, which runs on this machine too, on a Unix socket."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median

from benchmark.figures import Figure, at_least, at_most, compare_rates, number
from benchmark.pools import Pool, started
from benchmark.response import beacon
from benchmark.servers import host, running_server, transactions
from benchmark.throughput import PLAIN
from benchmark.timing import clock, expect, medians, until
from benchmark.workspace import WORKERS, Workspace, numbered

_HOSTS = 3
_IDLE_SECONDS = 10


def postgres(workspace: Workspace) -> Iterator[Figure]:
    """Three pools on one server against SQLite, and what a host costs the server."""
    count = workspace.size(3000, 20)
    lines = numbered(PLAIN, count)
    with running_server() as server, ExitStack() as pools:
        url = server.new_database()
        hosts = [pools.enter_context(host(workspace, url, f"host-{index}")) for index in range(_HOSTS)]
        alone = pools.enter_context(started(workspace, workers=_HOSTS * WORKERS))
        before = transactions(server, url)
        seconds = medians(workspace.few_rounds, hosts[0].trial(lines), alone.trial(lines))
        time.sleep(workspace.size(11, 0))  # a session that has gone idle reports its last transactions after 10 s
        busy = transactions(server, url)
        time.sleep(rest := workspace.size(_IDLE_SECONDS, 0))
        idle = transactions(server, url) - busy
    what = f"{_HOSTS} pools of {WORKERS} on PostgreSQL, against one of {_HOSTS * WORKERS} on SQLite"
    yield compare_rates(what, count, *seconds, at_least(0.5))
    yield Figure("A flush of this disk, which each commit on PostgreSQL waits for", _flush(workspace) * 1000, " ms")
    yield Figure("Transactions for each plain command", (busy - before) / count / workspace.few_rounds, "")
    yield Figure("Transactions of an idle host", idle / _HOSTS / max(rest, 1), " a second")


def handover(workspace: Workspace) -> Iterator[Figure]:
    """From a write on a busy host to the task's first act on an idle one."""
    with (
        running_server() as server,
        beacon(workspace) as sign,
        host(workspace, url := server.new_database(), "busy", workers=1) as busy,
    ):
        busy.write(b"sleep 1000\n")
        until(lambda: busy.counts()["running"], "the only worker to be busy")
        with host(workspace, url, "idle"):
            seconds = sorted(sign.through(busy)() for _ in range(workspace.size(100, 2)))
    what, worst = "From a write on a busy host to the first act on an idle one", number(seconds[-1] * 1000)
    yield Figure(what, median(seconds) * 1000, " ms", at_most(50), f"the worst of {len(seconds)}: {worst} ms")


def queue(workspace: Workspace) -> Iterator[Figure]:
    """Plain commands on PostgreSQL, ahead of a million that are ready in the same lane."""
    count = workspace.size(1000, 5)
    lines = numbered('{"command": "/bin/true {}", "priority": 1}', count)
    with (
        running_server() as server,
        host(workspace, server.new_database(), "long") as long,
        host(workspace, server.new_database(), "short") as short,
    ):
        for pool, backlog in ((long, workspace.million), (short, 2 * WORKERS)):
            pool.run("pause")
            pool.fill(numbered("sleep 1000 # {}", backlog))

        def trial(pool: Pool) -> float:
            first = pool.counts().total() + 1
            pool.fill(lines)
            seconds, _ = clock(lambda: (pool.run("resume"), pool.run("wait", f"{first}-{first + count - 1}")))
            pool.run("pause")
            pool.run("restart")
            expect(pool.counts()["failed"], 0, "failed tasks")
            return seconds

        seconds = medians(workspace.few_rounds, lambda: trial(long), lambda: trial(short))
    what = f"Plain commands on PostgreSQL ahead of {workspace.million:,} queued, against {2 * WORKERS}"
    yield compare_rates(what, count, *seconds, at_least(0.8))


def _flush(workspace: Workspace) -> float:
    with open(workspace.directory() / "flushed", "wb", buffering=0) as file:
        block = bytes(8192)
        [seconds] = medians(51, lambda: clock(lambda: (os.pwrite(file.fileno(), block, 0), os.fdatasync(file)))[0])
    return seconds
