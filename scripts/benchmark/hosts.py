"""Pools that share a PostgreSQL server, which runs on this machine too, on a Unix socket."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import urlsplit

from benchmark.figures import Figure, at_least, at_most, compare_rates, number
from benchmark.pools import Pool, started
from benchmark.response import beacon
from benchmark.throughput import PLAIN
from benchmark.timing import clock, expect, medians, until
from benchmark.workspace import WORKERS, Skipped, Workspace, numbered

_HOSTS = 3
_IDLE_SECONDS = 10


def postgres(workspace: Workspace) -> Iterator[Figure]:
    """Three pools on one server against SQLite, what a host costs the server, and a long queue."""
    with _server() as server:
        yield from _throughput(workspace, server)
        yield from _hand_over(workspace, server)
        yield from _long_queue(workspace, server)


def _throughput(workspace: Workspace, server: Any) -> Iterator[Figure]:
    count, url = workspace.size(3000, 20), server.new_database()
    lines = numbered(PLAIN, count)
    with ExitStack() as pools:
        hosts = [pools.enter_context(_host(workspace, url, f"host-{index}")) for index in range(_HOSTS)]
        alone = pools.enter_context(started(workspace, workers=_HOSTS * WORKERS))
        before = _transactions(server, url)
        seconds = medians(workspace.few_rounds, hosts[0].trial(lines), alone.trial(lines))
        time.sleep(workspace.size(11, 0))  # a session that has gone idle reports its last transactions after 10 s
        busy, [(connections,)] = _transactions(server, url), server.sql(_of_database("numbackends", url))
        time.sleep(rest := workspace.size(_IDLE_SECONDS, 0))
        idle = _transactions(server, url) - busy
    what = f"{_HOSTS} pools of {WORKERS} on PostgreSQL, against one of {_HOSTS * WORKERS} on SQLite"
    yield compare_rates(what, count, *seconds, at_least(0.5))
    yield Figure("A flush of this disk, which each commit on PostgreSQL waits for", _flush(workspace) * 1000, " ms")
    yield Figure("Transactions for each task", (busy - before) / count / workspace.few_rounds, "")
    yield Figure("Transactions of an idle host", idle / _HOSTS / max(rest, 1), " a second")
    yield Figure(f"Connections of a host with {WORKERS} workers", connections / _HOSTS, "")


def _hand_over(workspace: Workspace, server: Any) -> Iterator[Figure]:
    url = server.new_database()
    with beacon(workspace) as sign, _host(workspace, url, "busy", workers=1) as busy:
        busy.write(b"sleep 1000\n")
        until(lambda: busy.counts()["running"], "the only worker to be busy")
        with _host(workspace, url, "idle"):
            seconds = sorted(sign.through(busy)() for _ in range(workspace.size(100, 2)))
    what, worst = "From a write on a busy host to the first act on an idle one", number(seconds[-1] * 1000)
    yield Figure(what, median(seconds) * 1000, " ms", at_most(50), f"the worst of {len(seconds)}: {worst} ms")


def _long_queue(workspace: Workspace, server: Any) -> Iterator[Figure]:
    """The million are ready and in the same lane, behind the tasks that are timed."""
    count = workspace.size(1000, 5)
    lines = numbered('{"command": "/bin/true {}", "priority": 1}', count)
    with (
        _host(workspace, server.new_database(), "long") as long,
        _host(workspace, server.new_database(), "short") as short,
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


@contextmanager
def _server() -> Iterator[Any]:
    """The server of the tests, with PostgreSQL's own defaults."""
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    try:
        from postgres_server import Server, find_programs
    except ImportError:
        raise Skipped("install ptaskd with its `postgres` extra") from None
    if not find_programs():
        raise Skipped("install the PostgreSQL server")
    with Server() as server:
        yield server


def _host(workspace: Workspace, url: str, name: str, workers: int = WORKERS) -> AbstractContextManager[Pool]:
    return started(workspace, workers=workers, settings=f'store = "{url}"\nhost = "{name}"\ngrace = 0\n')


def _transactions(server: Any, url: str) -> int:
    return int(server.sql(_of_database("xact_commit + xact_rollback", url))[0][0])


def _of_database(column: str, url: str) -> str:
    return f"SELECT {column} FROM pg_stat_database WHERE datname = '{urlsplit(url).path[1:]}'"


def _flush(workspace: Workspace) -> float:
    with open(workspace.directory() / "flushed", "wb", buffering=0) as file:
        block = bytes(8192)
        [seconds] = medians(51, lambda: clock(lambda: (os.pwrite(file.fileno(), block, 0), os.fdatasync(file)))[0])
    return seconds
