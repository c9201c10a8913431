"""Running a dispatch, and passing on what came of it: claims and requests, each to its worker.

On SQLite, a free worker dispatches for itself, and the supervisor keeps the ready list filled. On PostgreSQL, the
supervisor holds the host's one connection and dispatches for all. A worker stands in when the supervisor does not.
"""

import time
from functools import partial

from ptaskd.intake import Intake
from ptaskd.ipc import slot_notes
from ptaskd.ipc.scoreboard import encode_entry
from ptaskd.ipc.slots import ORDER_SIGNAL, Slots
from ptaskd.ipc.wakeup import WakeupPipe
from ptaskd.model.requests import Action, AttemptRequest
from ptaskd.pool.delivery import deliver
from ptaskd.pool.gates import is_any_gate_closed
from ptaskd.pool.ingest import ingest
from ptaskd.pool.pool import Pool
from ptaskd.store import Store
from ptaskd.store.dispatch import Request, Result
from ptaskd.system.process import boot_time

_TAKE_WITHIN = 0.5
"""A claim that its worker has not taken after this many seconds goes to another. That worker may be suspended."""


class Dispatcher:
    """The dispatches of the process in the slot `index`."""

    def __init__(self, pool: Pool, store: Store, slots: Slots, index: int, intake: Intake) -> None:
        self._pool = pool
        self._store = store
        self._slots = slots
        self._index = index
        self._ingest = partial(ingest, intake, store)
        self._scoreboard = store.scoreboard
        self._worker_wakeup = WakeupPipe(pool.paths.worker_wakeup)
        self._delivered_at: dict[int, float] = {}
        self._has_renewed = False
        self.is_gated = False
        """Whether the machine was too busy or too full for the last dispatch to start anything."""

    def dispatch(self, request: Request, with_lines: bool) -> Result:
        pool = self._pool
        self._scoreboard.note_attempt(self._index, boot_time())
        self.is_gated = is_any_gate_closed(pool.paths, pool.settings)
        request = request._replace(
            may_start=request.may_start and not self.is_gated, ingest=self._ingest if with_lines else None
        )
        attempts = self._running_attempts() if self._has_renewed else []
        result = self._store.dispatch.run(request)
        for worker, claim in result.promised.items():
            self._slots.write_claim(worker, encode_entry(claim))
            self._scoreboard.deliver(worker, claim)
            self._delivered_at[worker] = time.monotonic()
            self._slots.send(worker, ORDER_SIGNAL)
        if self._store.is_shared:
            if self._scoreboard.has_entries() and self._scoreboard.waiting_workers():
                self._worker_wakeup.wake()
        elif result.more_ready and request.may_start:  # for a worker that has left this dispatch to us
            self._worker_wakeup.wake()
        if result.requests:
            deliver(self._store, self._slots, result.requests)
        for end in result.recording.late:
            pool.log.write(f"the store already had an ending for an attempt of task {end.task}, which stands")
        pool.observer.changed(result.changed_tasks())
        if attempts:  # their starts are recorded now, so the store lacks only those that have ended or were taken
            known = self._store.hosts.running_tokens()
            lost = [AttemptRequest(0, worker, token, Action.CANCEL) for worker, token in attempts if token not in known]
            deliver(self._store, self._slots, lost)
        self._has_renewed = False
        return result

    def renew_lease(self, workers: int | None = None) -> None:
        """Extend the lease, and tell the workers. The next dispatch ends attempts that another host has taken."""
        self._scoreboard.note_attempt(self._index, began := boot_time())
        self._store.hosts.renew(workers)
        self._scoreboard.note_renewal(began)
        self._has_renewed = True

    def take_back_stale_claims(self) -> float | None:
        """Returns the seconds until a claim that is delivered now could be stale."""
        now, waiting = time.monotonic(), self._scoreboard.undelivered_workers()
        self._delivered_at = {worker: self._delivered_at.get(worker, now) for worker in waiting}
        if stale := [worker for worker, at in self._delivered_at.items() if now >= at + _TAKE_WITHIN]:
            self._scoreboard.withdraw(stale)
            for worker in stale:
                self._slots.send(worker, ORDER_SIGNAL)  # it asks again when it wakes
            return 0
        return min(self._delivered_at.values()) + _TAKE_WITHIN - now if waiting else None

    def _running_attempts(self) -> list[tuple[int, str]]:
        """The worker and the token of each attempt that runs here, by the workers' own notes."""
        notes = {worker: slot_notes.read(self._slots, worker) for worker in self._slots.workers()}
        return [(worker, note.token) for worker, note in notes.items() if note and not note.outcome]
