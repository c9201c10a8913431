"""The CPU and memory that each worker's task takes, from one pass over the processes."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from ptaskd.model.status import Usage, WorkerStatus
from ptaskd.system.process import Process, all_pids


class Meter:
    """CPU is the share since the last reading. In a worker's first, it is each process's lifetime share, as in ps."""

    def __init__(self) -> None:
        self._spent: dict[int, float] = {}
        self._read_at = 0.0

    def read(self, workers: Sequence[WorkerStatus]) -> dict[int, Usage]:
        children = _children() if workers else {}
        before, elapsed = self._spent, time.monotonic() - self._read_at
        self._spent, self._read_at = {}, time.monotonic()
        usage = {}
        for slot, pid, _ in workers:
            if pid is None:
                continue
            spent, cpu, memory = _totals(pid, children)
            self._spent[pid] = spent
            usage[slot] = Usage(max(0.0, spent - before[pid]) / elapsed if pid in before else cpu, memory)
        return usage


def _children() -> dict[int, list[int]]:
    children = defaultdict(list)
    for process in filter(None, map(Process.find, all_pids())):
        children[process.parent].append(process.pid)
    return children


def _totals(worker: int, children: Mapping[int, list[int]]) -> tuple[float, float, int]:
    """The CPU seconds below a worker, of ended processes too; and the live ones' lifetime share and memory."""
    spent, share, memory = 0.0, 0.0, 0
    family = [worker]
    for pid in family:
        family += children.get(pid, ())
        with suppress(psutil.Error), (process := psutil.Process(pid)).oneshot():
            times = process.cpu_times()
            spent += times.children_user + times.children_system
            if pid != worker:
                spent += times.user + times.system
                share += (times.user + times.system) / max(1.0, time.time() - process.create_time())
                memory += process.memory_info().rss
    return spent, share, memory
