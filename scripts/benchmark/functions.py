"""`ptaskd.Executor` and its peers. Each contestant is a script, timed from its start to its exit."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from importlib.metadata import PackageNotFoundError, version

from benchmark.figures import Figure, at_least, at_most, compare_rates, number
from benchmark.timing import clock, expect, medians, run
from benchmark.workspace import WORKERS, Skipped, Workspace

_OURS = "from ptaskd import Executor"
_STANDARD = "from concurrent.futures import ProcessPoolExecutor as Executor"

_MAP = """
def double(n):
    return 2 * n

if __name__ == "__main__":
    with Executor(max_workers=WORKERS) as pool:
        print(sum(pool.map(double, range(COUNT), chunksize=1)))
"""

_ROUND_TRIPS = """
import statistics, time

def double(n):
    return 2 * n

def round_trip(pool, n):
    time.sleep(0.05)
    began = time.perf_counter()
    assert pool.submit(double, n).result() == 2 * n
    return time.perf_counter() - began

if __name__ == "__main__":
    with Executor(max_workers=WORKERS) as pool:
        list(pool.map(time.sleep, [0.2] * WORKERS))
        print(statistics.median(round_trip(pool, n) for n in range(COUNT)))
"""

_PRINT_PEAK = """
total = sum(future.result() for future in futures)
print(total, *(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""

_SUBMITS = """
def double(n):
    return 2 * n

with Executor(max_workers=WORKERS) as pool:
    futures = [pool.submit(double, n) for n in range(COUNT)]
"""

_BARE_FUTURES = """
from concurrent.futures import Future

futures = [Future() for _ in range(COUNT)]
for n, future in enumerate(futures):
    future.set_result(2 * n)
"""

_HUEY_TASKS = """
from huey import SqliteHuey

huey = SqliteHuey(filename="huey.db", journal_mode="wal", fsync=False, timeout=60)

@huey.task()
def double(n):
    return 2 * n
"""

_HUEY_CALLER = """
from tasks import double

results = [double(n) for n in range({count})]
print(sum(result.get(blocking=True, timeout=600, max_delay=0.01) for result in results))
"""

_HUEY_CONSUMER = [
    *(sys.executable, "-m", "huey.bin.huey_consumer", "tasks.huey", "--quiet", "--no-periodic"),
    *("--workers", str(WORKERS), "--worker-type", "process", "--delay", "0.01", "--max-delay", "0.01"),
]
"""Processes, as ptaskd has. It logs no task, and does not back off while the queue is empty."""


def executor(workspace: Workspace) -> Iterator[Figure]:
    """Trivial calls through `Executor.map`, against ProcessPoolExecutor, and the round trip of one call."""
    count = workspace.size(20_000, 20)
    seconds = medians(workspace.rounds, *(partial(_time_map, workspace, each, count) for each in (_OURS, _STANDARD)))
    what = f"`Executor.map` of {count:,} trivial calls, `chunksize=1`, start-up included, against `ProcessPoolExecutor`"
    yield compare_rates(what, count, *seconds, at_least(0.8))

    trips = workspace.size(100, 3)
    ours, theirs = (1000 * float(_run_script(workspace, each + _ROUND_TRIPS, trips)) for each in (_OURS, _STANDARD))
    readings = f"{number(theirs)} ms with `ProcessPoolExecutor`"
    yield Figure("Median round trip of one call on an idle `Executor`", ours, " ms", at_most(10), readings)


def huey(workspace: Workspace) -> Iterator[Figure]:
    """The same calls against huey on SQLite."""
    try:
        what = f"huey {version('huey')} on SQLite (WAL, no fsync, processes)"
    except PackageNotFoundError:
        raise Skipped("huey is not installed") from None
    count = workspace.size(20_000, 20)
    trials = partial(_time_map, workspace, _OURS, count), partial(_time_huey, workspace, count)
    seconds = medians(workspace.few_rounds, *trials)
    yield compare_rates(f"`Executor.map` of {count:,} trivial calls, against {what}", count, *seconds, at_least(3))


def futures(workspace: Workspace) -> Iterator[Figure]:
    """The caller's memory for a million submits, against a million bare futures."""
    count = workspace.million

    def peak(script: str) -> float:
        total, kibibytes = map(int, _run_script(workspace, script + _PRINT_PEAK, count).split())
        _check_total(total, count)
        return kibibytes / 1024

    ours, bare = peak(_OURS + _SUBMITS), peak(_BARE_FUTURES)
    what = f"Peak memory of a caller that submits {count:,} calls, against as many bare `Future`s"
    yield Figure(what, ours / bare, "x", None, f"{number(ours)} against {number(bare)} MiB")


def _run_script(workspace: Workspace, script: str, count: int) -> bytes:
    path = workspace.directory() / "contestant.py"
    path.write_text(f"WORKERS, COUNT = {WORKERS}, {count}\n{script}")
    return run([sys.executable, str(path)], cwd=path.parent, env=os.environ | {"TMPDIR": str(workspace.scratch)})


def _time_map(workspace: Workspace, importing: str, count: int) -> float:
    seconds, output = clock(lambda: _run_script(workspace, importing + _MAP, count))
    _check_total(int(output), count)
    return seconds


def _time_huey(workspace: Workspace, count: int) -> float:
    """Neither making its database nor stopping its consumer is timed."""
    directory = workspace.directory()
    (directory / "tasks.py").write_text(_HUEY_TASKS)
    run([sys.executable, "tasks.py"], cwd=directory)
    with subprocess.Popen(_HUEY_CONSUMER, cwd=directory) as consumer:
        try:
            caller = [sys.executable, "-c", _HUEY_CALLER.format(count=count)]
            seconds, output = clock(lambda: run(caller, cwd=directory))
        finally:
            consumer.send_signal(signal.SIGINT)
    _check_total(int(output), count)
    return seconds


def _check_total(total: int, count: int) -> None:
    expect(total, count * (count - 1), "the sum of the results")
