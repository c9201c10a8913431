"""`max_disk`: measuring the pool, and pruning the oldest ended tasks to stay under that size.

Pruning begins a margin below the limit. The margin has room for what tasks write between two looks, and for SQLite's
write-ahead log and free pages, which are given back when they fill half of it. An idle pool is not measured.

Deleting files can be slower than writing them. If the pool grows by a quarter of the margin in spite of pruning, a gate
keeps further tasks from starting until pruning has caught up. It is closed only while more tasks wait to be pruned,
since the growth may come from open tasks, and other hosts may supply a few ended ones for ever.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from math import inf

from ptaskd.errors import PtaskdError
from ptaskd.ipc.log import WARNING
from ptaskd.model.task import State
from ptaskd.model.units import show_size
from ptaskd.pool import retention
from ptaskd.pool.output_usage import OutputUsage
from ptaskd.pool.pool import Pool
from ptaskd.store import ACTIVITY_INTERVAL, Store
from ptaskd.store.retention import TASKS_PER_LOOK
from ptaskd.system.files import open_private, remove

_LARGEST_MARGIN = 1 << 30
_INTERVAL_NEAR_LIMIT = 0.1
_INTERVAL = 1.0
_LONGEST_STEP = 0.02
_REST_PER_SECOND_MEASURED = 5
_DIRECTORIES_PER_SWEEP = 4
_SECONDS_BETWEEN_WARNINGS = 60.0
_OPEN_TASKS = (
    "all that is left belongs to open tasks, or to tasks that they depend on; "
    "raise max_disk, lower max_output or cancel tasks"
)
_UNREAD_RESULTS = "the results of Python calls stay for 10s, so that their callers can read them; raise max_disk"


class DiskLimit:
    def __init__(self, pool: Pool, store: Store, limit: int) -> None:
        self._pool = pool
        self._store = store
        self._limit = limit
        self._margin = min(limit // 5, _LARGEST_MARGIN)
        self._output = OutputUsage(pool.paths, store.disk_usage)
        self._measuring: Iterator[None] | None = None
        self._seconds_measuring = 0.0
        self._look_at: float | None = 0.0
        self._began_at = 0.0
        self._least_used = inf
        """The lowest size since pruning last had nothing to do."""
        self._expiry = retention.Expiry(pool.paths, store)
        self._is_gate_closed = True  # a supervisor that was killed may have left it so
        self._warn_at: dict[str, float] = {}
        self._logged_reason: str | None = None
        self.problem: str | None = None
        """Why the pool stays over its limit, if only a user or the end of open tasks can change that."""

    def enforce(self, active_at: float) -> float | None:
        """A duty of the supervisor. `active_at` is when a process last told of a commit."""
        now = time.monotonic()
        if self._look_at is None and active_at < self._began_at and not self._store.disk_usage.has_changed():
            return None
        if self._look_at is not None and now < self._look_at:
            return self._look_at - now
        was_gate_closed = self._is_gate_closed
        try:
            is_measured = self._measure()
            self._seconds_measuring += time.monotonic() - now
            wait = self._act() if is_measured else _LONGEST_STEP
        except (PtaskdError, OSError):
            self._set_gate(closed=False)
            raise
        if wait is None and self._began_at < active_at + 2 * ACTIVITY_INTERVAL:  # not each commit is told of
            wait = _INTERVAL_NEAR_LIMIT
        self._look_at = None if wait is None else time.monotonic() + wait
        return 0 if was_gate_closed and not self._is_gate_closed else wait  # the next step dispatches

    def _measure(self) -> bool:
        """Go on measuring for a moment. Returns whether the sizes are up to date."""
        began = time.monotonic()
        steps, self._measuring = self._measuring, None  # after an error it starts again
        if steps is None:
            steps = chain(self._output.refresh(), self._store.disk_usage.refresh())
            self._began_at, self._seconds_measuring = began, 0.0
        for _ in steps:
            if time.monotonic() > began + _LONGEST_STEP:
                self._measuring = steps
                break
        return self._measuring is None

    def _act(self) -> float | None:
        store = self._store.disk_usage.size()
        used = store.used + self._output.size()
        if (excess := used - (self._limit - self._margin)) <= 0:
            self._set_gate(closed=False)
        is_tight = used + store.free_pages + store.write_ahead_log > self._limit - self._margin // 2
        if is_tight and store.write_ahead_log > self._margin // 4:
            self._store.sync(idle=True)
        if is_tight and store.free_pages > self._margin // 4:
            self._store.pruning.shrink()
            if store.free_pages > self._margin // 2 or excess <= 0:
                return self._store.pruning.rest
        seconds_to_wait = None
        if excess > 0:
            oldest, seconds_to_wait = self._store.pruning.expired(keep=0, keep_failed=0)
            if oldest:
                self._least_used = min(self._least_used, used)
                self._set_gate(closed=used > self._least_used + self._margin // 4)
                if self._prune(oldest[: self._expiry.most_per_step], excess) == len(oldest) < TASKS_PER_LOOK:
                    self._set_gate(closed=False)
                return self._store.pruning.rest
        self._least_used = max(used, self._limit - self._margin)
        self._set_gate(closed=False)
        seconds_to_warn = self._report(used, store.used, _OPEN_TASKS if seconds_to_wait is None else _UNREAD_RESULTS)
        is_working = self._store.stats.counts()[State.RUNNING] or self._store.scoreboard.has_entries()
        if not is_working:  # a running task prints without any commit
            seconds = seconds_to_warn if seconds_to_wait is None else seconds_to_wait
            return None if seconds is None else min(seconds, _INTERVAL)  # no activity is looked at before then
        if used < self._limit - 2 * _LARGEST_MARGIN:
            return _INTERVAL
        return min(max(_INTERVAL_NEAR_LIMIT, _REST_PER_SECOND_MEASURED * self._seconds_measuring), _INTERVAL)

    def _prune(self, oldest: list[int], excess: int) -> int:
        """Delete as many of `oldest` as should free `excess` bytes. Returns how many those were."""
        store = self._store
        if store.is_shared and self._sweep(min(oldest)):
            return 0
        in_store, in_files, chosen = store.disk_usage.of_tasks(oldest), self._output.of_tasks(oldest), []
        for task in oldest:
            chosen.append(task)
            if (excess := excess - in_store.get(task, 0) - in_files[task]) <= 0:
                break
        self._expiry.discard(chosen)
        store.payloads.free(store.payloads.copies())
        return len(chosen)

    def _set_gate(self, closed: bool) -> None:
        if closed == self._is_gate_closed:
            return
        if closed:
            with suppress(OSError):  # on a full disk, pruning must go on without it
                os.close(open_private(self._pool.paths.pruning_mark, os.O_WRONLY | os.O_CREAT))
        else:
            remove(self._pool.paths.pruning_mark)
        self._is_gate_closed = closed

    def _sweep(self, oldest: int) -> bool:
        """Delete the output of tasks that other hosts have just pruned. Returns whether there was any."""
        paths = self._pool.paths
        numbers = (int(name) for name in retention.output_directories(paths) if name.isdecimal())
        older = sorted(number for number in numbers if number <= oldest // 1000)
        return retention.delete_orphaned_output(paths, self._store, map(str, older[-_DIRECTORIES_PER_SWEEP:]))

    def _report(self, used: int, in_store: int, reason: str) -> float | None:
        """Log each reason once, and at most once a minute. Returns the seconds until it may log one that it has not."""
        if used <= self._limit:
            if self._logged_reason:
                self._pool.log.write("the pool is under max_disk again", WARNING)
            self.problem = self._logged_reason = None
            return None
        message = (
            f"the pool takes {show_size(used)} ({show_size(in_store)} in the store, {show_size(used - in_store)} of "
            f"output), and cannot get under max_disk of {show_size(self._limit)}: {reason}"
        )
        self.problem = message if reason == _OPEN_TASKS else None
        if reason == self._logged_reason:
            return None
        if (seconds := self._warn_at.get(reason, 0.0) - time.monotonic()) > 0:
            return seconds
        self._pool.log.write(message, WARNING)
        self._logged_reason, self._warn_at[reason] = reason, time.monotonic() + _SECONDS_BETWEEN_WARNINGS
        return None
