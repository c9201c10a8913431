"""What a pool costs while it has nothing to do."""

import time
from collections.abc import Iterator, Sequence
from statistics import mean

import psutil

from benchmark.figures import Figure, at_most, number
from benchmark.pools import started
from benchmark.throughput import PLAIN
from benchmark.workspace import WORKERS, Workspace, numbered


def idle(workspace: Workspace) -> Iterator[Figure]:
    """Wake-ups and memory of a pool that has worked, and now has nothing due."""
    settling, seconds, count = workspace.size(3, 0), workspace.size(15, 0), workspace.size(5000, 8)
    with started(workspace) as pool:
        pool.work_through(numbered(PLAIN, count))
        pool.run("submit", "--delay", "1h", "true")
        workers, supervisor = pool.workers(), pool.supervisor()
        time.sleep(settling)
        before = _switches(workers), _switches([supervisor])
        time.sleep(seconds)
        after = _switches(workers), _switches([supervisor])
        *of_workers, of_supervisor = (each.memory_full_info().pss / 2**20 for each in (*workers, supervisor))
    yield Figure(f"Wake-ups of {WORKERS} idle workers in {seconds} s", after[0] - before[0], "", at_most(0))
    yield Figure("Wake-ups of their supervisor, with a task due in an hour", after[1] - before[1], "", at_most(0))
    beside = f"the supervisor has {number(of_supervisor)} MiB"
    yield Figure(f"PSS a worker, of {WORKERS}, after {count:,} tasks", mean(of_workers), " MiB", at_most(8), beside)


def _switches(processes: Sequence[psutil.Process]) -> int:
    return sum(sum(process.num_ctx_switches()) for process in processes)
