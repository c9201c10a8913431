"""The CPU and memory that each worker's task takes, from one pass over the processes."""

import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from ptaskd.model.status import Usage, WorkerStatus
from ptaskd.system.process import ProcessTree, live_processes


class UsageMeter:
    """Reports the CPU use since the last reading. A worker's first reading gives the lifetime average, as ps does."""

    def __init__(self) -> None:
        self._spent: dict[int, float] = {}
        self._read_at = 0.0

    def read(self, workers: Sequence[WorkerStatus]) -> dict[int, Usage]:
        tree = ProcessTree(live_processes() if workers else [])
        before, elapsed = self._spent, time.monotonic() - self._read_at
        self._spent, self._read_at = {}, time.monotonic()
        usage = {}
        for slot, pid, _ in workers:
            if pid is None:
                continue
            spent, cpu, memory = _totals(pid, tree)
            self._spent[pid] = spent
            usage[slot] = Usage(max(0.0, spent - before[pid]) / elapsed if pid in before else cpu, memory)
        return usage


def _totals(worker: int, tree: ProcessTree) -> tuple[float, float, int]:
    """The CPU seconds of a worker's descendants, live or ended, and the average CPU and the memory of the live ones."""
    spent, share, memory = 0.0, 0.0, 0
    for pid in [worker, *(each.pid for each in tree.descendants(worker))]:
        with suppress(psutil.Error), (process := psutil.Process(pid)).oneshot():
            times = process.cpu_times()
            spent += times.children_user + times.children_system
            if pid != worker:
                spent += times.user + times.system
                share += (times.user + times.system) / max(1.0, time.time() - process.create_time())
                memory += process.memory_info().rss
    return spent, share, memory
