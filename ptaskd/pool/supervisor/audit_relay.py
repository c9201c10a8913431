"""Logging the changes that users have made on other hosts, and echoing those made here to stderr."""

import time

from ptaskd.pool.pool import Pool
from ptaskd.store import Store
from ptaskd.store.audit import directory_identity

_INTERVAL = 0.5
_LATE_AFTER = 5.0


class AuditRelay:
    def __init__(self, pool: Pool, store: Store) -> None:
        self._pool = pool
        self._store = store
        self._look_at = 0.0
        self._is_due = True
        self._unmarked: int | None = None
        """How far the changes are logged, while the store does not know it."""

    def note_wakeup(self) -> None:
        """Each change wakes every supervisor."""
        self._is_due = True

    def advance(self) -> float | None:
        """A wake-up comes before its commit, so the last look is an interval after the last wake-up."""
        if not (self._store.is_shared or self._pool.log.echo):
            return None
        if (now := time.monotonic()) < self._look_at:
            return self._look_at - now
        if not (self._is_due or self._look_at or self._store.is_shared):  # a lost connection loses notifications
            return None
        self._log_changes()
        self._look_at, self._is_due = now + _INTERVAL if self._is_due else 0.0, False
        return _INTERVAL if self._look_at else None

    def _log_changes(self) -> None:
        self._mark_logged()  # if that failed the last time, the same changes would come again
        changes, self._unmarked = self._store.audit.unlogged()
        for message, fields, logged_in, made_at in changes:
            if time.time() > made_at + _LATE_AFTER:
                message += time.strftime(" (at %Y-%m-%d %H:%M:%S %z)", time.localtime(made_at))
            self._pool.log.write(message, fields=fields, to_file=logged_in != directory_identity(self._pool.paths))
        self._mark_logged()

    def _mark_logged(self) -> None:
        if self._unmarked is not None:
            self._store.audit.mark_logged(self._unmarked)
            self._unmarked = None
