"""Filling free slots with new workers, more and more slowly if they keep dying as they start."""

import select
import time

from ptaskd.intake import Intake
from ptaskd.ipc.log import WARNING
from ptaskd.ipc.slots import Slots
from ptaskd.pool.pool import Pool
from ptaskd.pool.supervisor.worker_table import WorkerTable
from ptaskd.pool.worker.boot import CannotBoot, fork_worker
from ptaskd.store import Store

_RETRY_AFTER = 0.5
_EARLY_DEATH = 0.05
"""A worker that dies within this many seconds of its fork, and has no attempt, makes the back-off grow."""
_LEAST_BACKOFF, _MOST_BACKOFF = 0.01, 5.0


class Spawner:
    def __init__(self, pool: Pool, slots: Slots, intake: Intake, workers: WorkerTable, poller: select.epoll) -> None:
        self._pool = pool
        self._slots = slots
        self._intake = intake
        self._workers = workers
        self._poller = poller
        self._forked_at: dict[int, float] = {}
        self._backoff = 0.0
        self._next_fork_at = 0.0
        self._unrecorded_respawns = 0

    def fill_slots(self, wanted: int) -> float | None:
        """Fork workers until there are `wanted`. During a back-off it only returns the seconds that are left."""
        if (wait := self._next_fork_at - time.monotonic()) > 0:
            return wait
        for index in self._workers.free_slots(wanted):
            self._fork(index)
        return None

    def handle_death(self, index: int) -> None:
        """A worker has exited without an order to do so. One that an earlier supervisor forked is not counted."""
        if index not in self._forked_at:
            return
        now = time.monotonic()
        if now - self._forked_at.pop(index) < _EARLY_DEATH and not self._slots.note(index):
            self._backoff = min(max(2 * self._backoff, _LEAST_BACKOFF), _MOST_BACKOFF)
        else:
            self._backoff = 0.0
        self._next_fork_at = now + self._backoff
        self._unrecorded_respawns += 1
        self._pool.log.write(f"worker {index} died; another takes its place", WARNING)

    def record_respawns(self, store: Store) -> None:
        if self._unrecorded_respawns:
            store.hosts.count_respawns(self._unrecorded_respawns)
            self._unrecorded_respawns = 0

    def _fork(self, index: int) -> None:
        self._slots.prepare(index)
        try:
            self._workers.add(index, fork_worker(self._pool, self._intake, index))
        except CannotBoot:
            self._workers.vacated.add(index)
            self._next_fork_at = time.monotonic() + _RETRY_AFTER
            raise
        self._forked_at[index] = time.monotonic()
        self._intake.watch(self._poller)  # again, so that a line wakes an idle worker before the supervisor
