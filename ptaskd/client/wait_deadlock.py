"""Detecting a deadlock of waits inside tasks. Each occupies a worker, which the awaited tasks may need."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ptaskd.client.session import Session
from ptaskd.errors import PtaskdError, StoreError
from ptaskd.ipc.slots import SUPERVISOR
from ptaskd.model import deadlock
from ptaskd.store.waits import Waits

_INTERVAL = 0.5
_STALE_AFTER = 10.0
_REMEDY = "run the later work with --after instead of waiting in a task, or give the pool more room"


class OwnAttempt(NamedTuple):
    task: int
    token: str


def own_attempt(waits: Waits) -> OwnAttempt | None:
    """The attempt that this process belongs to, if that is a running task of this store."""
    task, token = os.environ.get("PTASKD_TASK_ID", ""), os.environ.get("PTASKD_TOKEN", "")
    if not (task + token).isascii() or not task.isdigit() or len(task) > 18:
        return None
    return OwnAttempt(int(task), token) if waits.is_running(int(task), token) else None


class DeadlockDetector:
    """Records in the store what this task waits for, and compares that with the waits of other tasks."""

    def __init__(self, session: Session, own: OwnAttempt) -> None:
        self._session = session
        self._waits = Waits(session.store)
        self._task, self._token = own
        self._key = os.urandom(8).hex()
        self._due = time.monotonic() + _INTERVAL
        self._recorded = False
        self._suspected_at: float | None = None

    def check(self, ids: Sequence[int]) -> None:
        """Raise if `ids` can never end. Every waiter in the deadlock must first show that it is still alive."""
        if time.monotonic() < self._due:
            return
        with suppress(StoreError):  # a full disk or a busy store must not end the wait
            resources = self._session.settings.resources
            capacity = {name: resource.most * resource.share for name, resource in resources.items()}
            now = self._waits.renew(self._key, self._task, self._token, self._waits.needed(ids), capacity)
            self._recorded = True
            if not self._explain(now - _STALE_AFTER):
                self._suspected_at = None
            elif self._suspected_at is None:
                self._suspected_at = now
            elif reason := self._give_up(self._suspected_at):
                raise PtaskdError(f"task {self._task} would wait for ever, since {reason}; {_REMEDY}")
        self._due = time.monotonic() + _INTERVAL

    def close(self) -> None:
        if self._recorded:
            with suppress(StoreError):
                self._waits.withdraw(self._key)

    def _give_up(self, suspected_at: float) -> str | None:
        """The decision and the withdrawal are one transaction, so only one wait of a deadlock fails."""
        with self._session.store.transaction():
            if reason := self._explain(suspected_at):
                self._waits.withdraw(self._key)
            return reason

    def _explain(self, renewed_since: float) -> str | None:
        store = self._waits
        with self._session.store.snapshot():
            waits = store.renewed_since(renewed_since)
            waiters = store.running(sorted({wait.task for wait in waits.values()}))
            queued = store.queued(sorted({task for wait in waits.values() for task in wait.needed}))
            first = store.first_with_needs() if any(job.needs for job in queued) else []
            situation = deadlock.Situation(
                waits, waiters, {job.id: job for job in queued}, first, self._machines(), store.limits()
            )
        return deadlock.explain(situation, self._key)

    def _machines(self) -> list[deadlock.Machine]:
        session = self._session
        workers = {host.name: host.workers for host in session.store.hosts.all() if host.alive}
        if session.slots.holder(SUPERVISOR) is not None:
            note = session.slots.note(SUPERVISOR)
            workers[session.settings.host] = (
                0 if note.get("stopping") else note.get("wanted") or session.settings.workers
            )
        resources = self._waits.resources()
        return [deadlock.Machine(name, count, resources.get(name, {})) for name, count in workers.items()]
