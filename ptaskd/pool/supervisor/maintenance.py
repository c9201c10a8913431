"""The supervisor's periodic duties: syncing, pruning, and the lease. An idle pool has none."""

import time

from ptaskd.intake import Intake
from ptaskd.ipc import pruned_files
from ptaskd.pool import ingest, retention
from ptaskd.pool.dispatcher import Dispatcher
from ptaskd.pool.pool import Pool
from ptaskd.pool.supervisor import recovery
from ptaskd.pool.supervisor.disk_limit import DiskLimit
from ptaskd.pool.worker.lease import RENEWALS_PER_LEASE
from ptaskd.store import ACTIVITY_INTERVAL, Store

SYNC_INTERVAL = 0.5
_PRUNE_INTERVAL = 1.0
_DIRECTORIES_PER_SWEEP = 4
_COPIES_PER_SWEEP = 1000
_REST_BETWEEN_DELETIONS = 0.02


class Maintenance:
    """Each duty returns the seconds until it is next due, or None if only new work can make it so."""

    def __init__(self, pool: Pool, store: Store, intake: Intake, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._pool = pool
        self._store = store
        self._intake = intake
        self._payloads = store.payloads
        self._free_at = self._freed_at = 0.0
        self._unchecked_copies: list[str] = []
        self._active_at = time.monotonic()
        self._sync_at: float | None = self._active_at
        self._prune_at = self._sweep_at = self._renew_at = 0.0
        self._unswept: list[str] = []
        self._expiry = retention.Expiry(pool.paths, store)
        self._may_shrink = False
        self._in_contact_since: float | None = None
        self._disk_limit = DiskLimit(pool, store, pool.settings.max_disk) if pool.settings.max_disk else None

    @property
    def over_max_disk(self) -> str | None:
        return self._disk_limit.problem if self._disk_limit else None

    def note_activity(self) -> None:
        """Something was committed or spooled. A process that goes on committing wakes the supervisor again soon."""
        self._active_at = time.monotonic()
        self._sync_at = self._sync_at or self._active_at + SYNC_INTERVAL

    def sync(self) -> float | None:
        if self._sync_at is not None and (now := time.monotonic()) >= self._sync_at:
            idle = now > self._active_at + 2 * ACTIVITY_INTERVAL
            self._pool.log.rotate()
            pruned_files.delete_abandoned(self._pool.paths)
            ingest.checkpoint(self._intake, self._store, idle)
            self._sync_at = None if idle else now + SYNC_INTERVAL
        return None if self._sync_at is None else self._sync_at - time.monotonic()

    def prune(self) -> float | None:
        keep, keep_failed = self._pool.settings.keep, self._pool.settings.keep_failed
        if keep is None and keep_failed is None:
            if lease := self._store.hosts.lease:  # another host may prune tasks whose output is here
                self._sweep(time.monotonic(), lease)
            return None
        if (now := time.monotonic()) < self._prune_at:
            return self._prune_at - now
        due, wait = self._store.pruning.expired(keep, keep_failed)
        if len(due) > self._expiry.most_per_step:
            due, wait = due[: self._expiry.most_per_step], 0
        gone = self._expiry.discard(due)
        self._may_shrink |= bool(gone)
        self._sweep(now, _PRUNE_INTERVAL)
        if wait != 0 and self._may_shrink and self._sync_at is None:  # a busy pool would fill the space again
            self._may_shrink = self._store.pruning.shrink()
            wait = 0 if self._may_shrink else wait
        if wait == 0:
            self._prune_at = time.monotonic() + self._store.pruning.rest
            return self._store.pruning.rest
        self._prune_at = now + _PRUNE_INTERVAL if gone or self._sync_at else 0.0
        if self._may_shrink:
            return _PRUNE_INTERVAL
        return None if wait is None else max(wait, _PRUNE_INTERVAL)

    def limit_disk(self) -> float | None:
        return self._disk_limit.enforce(self._active_at) if self._disk_limit else None

    def free_payloads(self) -> float | None:
        """Delete the data of calls that are gone, whoever pruned them. Its last timer comes just after any activity."""
        if (now := time.monotonic()) >= self._free_at:
            self._free_at = now + _PRUNE_INTERVAL
            if not (copies := self._unchecked_copies):
                copies, self._freed_at = self._payloads.copies(), now
            self._unchecked_copies = copies[_COPIES_PER_SWEEP:]
            if self._payloads.free(copies[:_COPIES_PER_SWEEP]):
                self._free_at = now
                return _REST_BETWEEN_DELETIONS
        is_done = not self._unchecked_copies and self._freed_at > self._active_at + ACTIVITY_INTERVAL
        return None if is_done else self._free_at - now

    def renew_lease(self, workers: int) -> float | None:
        """Renew this host's lease, and take back the tasks of hosts whose lease has ended.

        After an outage every host looks silent, so the others first get half a lease in which to renew.
        """
        if (lease := self._store.hosts.lease) is None:
            return None
        if (now := time.monotonic()) >= self._renew_at:
            since, self._in_contact_since = self._in_contact_since, None
            if since is None or now > self._renew_at + lease / 2:
                since = now
            self._dispatcher.renew_lease(workers)
            if now - since >= lease / 2 and self._store.hosts.silent():
                recovery.reclaim_from_silent_hosts(self._pool, self._store)
            self._in_contact_since, self._renew_at = since, now + lease / RENEWALS_PER_LEASE
        return self._renew_at - now

    def _sweep(self, now: float, interval: float) -> None:
        """Delete orphaned output from the next few directories. This sets no timer, so an idle pool does not wake."""
        if now >= self._sweep_at:
            directories = self._unswept or retention.output_directories(self._pool.paths)
            self._unswept, self._sweep_at = directories[_DIRECTORIES_PER_SWEEP:], now + interval
            retention.delete_orphaned_output(self._pool.paths, self._store, directories[:_DIRECTORIES_PER_SWEEP])
