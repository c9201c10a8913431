"""What decides how many hosts one server carries: connections, distance, and the writers' lock."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from urllib.parse import quote

from benchmark.figures import Figure, at_least, at_most, compare_rates, number
from benchmark.pools import started
from benchmark.relay import delaying
from benchmark.servers import connected, database_name, host, running_server, transactions
from benchmark.throughput import PLAIN
from benchmark.timing import clock, expect, medians, until
from benchmark.workspace import Workspace, numbered

_WORKERS = 8
_ROUND_TRIP = 0.005
_SOCKET = ".s.PGSQL.5432"
_ENDED = "SELECT count(*) FROM ptaskd.attempts"
_MOST_AT_ONCE = """SELECT max((SELECT count(*) FROM ptaskd.attempts
                               WHERE started_at <= one.started_at AND finished_at > one.started_at))
                   FROM ptaskd.attempts AS one"""
_IS_LOCKED = "SELECT count(*) > 0 FROM pg_locks WHERE locktype = 'advisory' AND granted"


class Window(NamedTuple):
    """A stretch of Unix time in which the server was watched."""

    began: float
    ended: float
    transactions: int
    lock_samples: list[bool]

    @property
    def seconds(self) -> float:
        return self.ended - self.began

    def overlap(self, began: float, ended: float) -> float:
        return max(0.0, min(ended, self.ended) - max(began, self.began))


def connections(workspace: Workspace) -> Iterator[Figure]:
    """The most connections that a host with 64 busy workers has at once."""
    workers = workspace.size(64, 2)
    waves = numbered("sleep 2 # {}", workspace.size(3, 1) * workers), numbered(PLAIN, workspace.size(5000, 20))
    with running_server(log_connections="on", log_disconnections="on", log_line_prefix="[%p] ") as server:
        url, count = server.new_database(), 0
        with host(workspace, url, "large", workers) as pool, connected(url) as observer:
            for lines in waves:
                pool.write(lines)
                is_first, count = count == 0, count + lines.count(b"\n")
                _wait_for_attempts(observer, count)
                if is_first:
                    expect(observer.execute(_MOST_AT_ONCE).fetchone()[0], workers, "workers that were busy at once")
            log = (server.directory / "log").read_text()
            peak, total = _count_sessions(log, database_name(url), observer.info.backend_pid)
            expect(pool.counts()["succeeded"], count, "tasks that succeeded")
    expect(peak > 0, True, "sessions in the server's log")
    what = f"Connections of a host with {workers} busy workers, at the peak"
    yield Figure(what, peak, "", at_most(4), f"{total} opened in all, from `start` on")


def distant(workspace: Workspace) -> Iterator[Figure]:
    """Plain commands with 5 ms of round trip to PostgreSQL, against SQLite."""
    count = workspace.size(5000, 20)
    lines = numbered(PLAIN, count)
    with (
        running_server() as server,
        TemporaryDirectory(prefix="ptaskd-relay-") as directory,  # the scratch path may be too long for a socket
        delaying(Path(directory, _SOCKET), server.directory / _SOCKET, _ROUND_TRIP),
    ):
        url = server.new_database().replace(quote(str(server.directory), safe=""), quote(directory, safe=""))
        with connected(url) as probe:
            [round_trip] = medians(51, lambda: clock(lambda: probe.execute("SELECT 1"))[0])
        expect(round_trip >= _ROUND_TRIP, True, "a round trip as long as the relay's delay")
        with host(workspace, url, "distant", _WORKERS) as far, started(workspace, workers=_WORKERS) as alone:
            seconds = medians(workspace.few_rounds, far.trial(lines), alone.trial(lines))
    what = f"Plain commands with {_WORKERS} workers, {number(_ROUND_TRIP * 1000)} ms from PostgreSQL, against SQLite"
    figure = compare_rates(what, count, *seconds, at_least(0.6))
    yield figure._replace(readings=f"{figure.readings}; a round trip took {number(round_trip * 1000)} ms")


def fleet(workspace: Workspace) -> Iterator[Figure]:
    """20 hosts of 8 workers on one server, with tasks of a second."""
    hosts, settling, watched = workspace.size(20, 2), workspace.size(3, 1), workspace.size(15, 1)
    workers = hosts * _WORKERS
    # Tasks that end together share a transaction. The first ones differ in length, so that the ends are spread out.
    lines = "".join(f"sleep {index / workers:.3f}\n" for index in range(workers)).encode()
    lines += b"sleep 1\n" * (workers * (settling + watched + 2))
    with running_server() as server, ExitStack() as stack:
        url = server.new_database()
        pools = [stack.enter_context(host(workspace, url, f"host-{index}", _WORKERS)) for index in range(hosts)]
        with connected(url) as observer:
            pools[0].write(lines)
            _wait_for_attempts(observer, 1)
            time.sleep(settling)
            window = _watch(server, url, watched)
            _wait_for_attempts(observer, lines.count(b"\n"))
            attempts = observer.execute(
                "SELECT started_at, finished_at FROM ptaskd.attempts WHERE task > %s", [workers]
            )
            spans = attempts.fetchall()
        expect(pools[0].counts()["succeeded"], lines.count(b"\n"), "tasks that succeeded")
    expect(max(began for began, _ in spans) > window.ended, True, "tasks that waited until the watch was over")
    yield from _fleet_figures(hosts, window, spans)


def _fleet_figures(hosts: int, window: Window, spans: Sequence[tuple[float, float]]) -> Iterator[Figure]:
    """Only the second that a task sleeps counts as busy, not the time that it takes to hand it out and spawn it."""
    busy = sum(window.overlap(max(began, ended - 1), ended) for began, ended in spans) / window.seconds
    what = f"Workers busy, of {hosts} hosts of {_WORKERS} with tasks of 1 s"
    yield Figure(what, 100 * busy / (hosts * _WORKERS), "%", at_least(90), f"{number(busy)} tasks/s")
    rate = window.transactions / window.seconds
    yield Figure("Transactions of those hosts", rate, " a second", None, f"{number(rate / busy)} for each task")
    held = mean(window.lock_samples)
    readings = f"{number(1000 * held / busy)} ms for each task, from {len(window.lock_samples):,} samples"
    yield Figure("Time in which one of them holds the writers' lock", 100 * held, "%", None, readings)


def _watch(server: Any, url: str, seconds: float) -> Window:
    """The samples are taken from another database, so they are not among the transactions."""
    with connected(server.url()) as sampler:
        before, began, samples = transactions(server, url), time.time(), []
        while (now := time.time()) < began + seconds:
            samples.append(sampler.execute(_IS_LOCKED).fetchone()[0])
            time.sleep(0.01)
        return Window(began, now, transactions(server, url) - before, samples)


def _wait_for_attempts(observer: Any, count: int) -> None:
    until(lambda: observer.execute(_ENDED).fetchone()[0] >= count, "the tasks to end", 0.1)


def _count_sessions(log: str, database: str, ignored_pid: int) -> tuple[int, int]:
    """The most at once, and all. The server's log has even those that are too short for a sample to see."""
    current = peak = total = 0
    for pid, event in re.findall(
        rf"\[(\d+)\] LOG: +(connection authorized|disconnection):.* database={database}\b", log
    ):
        if int(pid) == ignored_pid:
            continue
        if event == "disconnection":
            current -= 1
        else:
            current, total = current + 1, total + 1
            peak = max(peak, current)
    return peak, total
