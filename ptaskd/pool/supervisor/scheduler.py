"""The supervisor's duty of adding the tasks of schedules. Between their times it sets an alarm, and does not poll."""

import time

from ptaskd.ipc.log import ERROR, WARNING
from ptaskd.model import cron
from ptaskd.model.units import show_time
from ptaskd.pool.pool import Pool
from ptaskd.store import Store
from ptaskd.store.schedules import Entry, Handled, Schedules
from ptaskd.system.alarm import Alarm

_TRUSTED_FOR = 1.0
"""A busy supervisor reads the schedules no more often than this, unless one is due."""
_MOST_AT_ONCE = 16
"""How many schedules one transaction handles. Each costs round trips while it holds the store's lock."""


class Scheduler:
    """The supervisor polls `alarm`, calls `handle_alarm` when it is readable, and calls `advance` in each step."""

    def __init__(self, pool: Pool, store: Store) -> None:
        self.alarm = Alarm()
        self._log = pool.log
        self._names = pool.settings.schedules.keys()
        self._store = store
        self._schedules = Schedules(store, pool.settings.host)
        self._read_at = self._trusted_until = 0.0
        self._unusable: set[tuple[str, str]] = set()

    def handle_alarm(self) -> None:
        self.alarm.set(None)
        self._trusted_until = 0.0

    def advance(self) -> float | None:
        """Handle the times that have come. Returns the seconds until it is due again, if the alarm will not say."""
        if self._read_at <= (began := time.time()) < self._trusted_until:
            # Another host may have woken us because it has changed a schedule.
            return self._trusted_until - began if self._store.is_shared else None
        self._trusted_until = 0.0
        with self._store.snapshot() as transaction:
            entries = [entry for name, entry in self._schedules.entries().items() if name in self._names]
            now, offset = transaction.now, transaction.clock_offset
        times = {entry: at for entry in entries if (at := self._next_time(entry)) is not None}
        if due := [entry for entry, at in times.items() if at <= now or entry.progress.is_ahead_of(now)]:
            self._handle(sorted(due, key=times.__getitem__)[:_MOST_AT_ONCE], now)
            return 0
        wake_at = min(times.values()) - offset if times else None
        self.alarm.set(wake_at)
        self._read_at, self._trusted_until = began, min(began + _TRUSTED_FOR, wake_at or float("inf"))
        return None

    def _next_time(self, entry: Entry) -> float | None:
        """The definition in force may be another host's, and name a zone that this machine lacks."""
        try:
            return cron.next_time(entry.timing, entry.progress)
        except ValueError as error:
            if (problem := (entry.name, str(error))) not in self._unusable:
                self._unusable.add(problem)
                self._log.write(f"schedule {entry.name} adds no tasks from this host: {error}", ERROR)
            return None

    def _handle(self, due: list[Entry], now: float) -> None:
        for handled in self._schedules.handle(due):
            self._report(handled)
        for entry in due:
            if entry.progress.is_ahead_of(now):
                self._log.write(f"the clock has gone far back; schedule {entry.name} goes on from now", WARNING)

    def _report(self, handled: Handled) -> None:
        schedule, when = f"schedule {handled.name}", show_time(handled.time)
        if handled.rejection:
            self._log.write(f"{schedule}: task {handled.task} for {when} is rejected: {handled.rejection}", ERROR)
        elif handled.task:
            self._log.write(f"{schedule} gives task {handled.task} for {when}")
        elif handled.open_task:
            self._log.write(f"{schedule} skips {when}, since task {handled.open_task} is still open", WARNING)
        else:
            self._log.write(f"{schedule} skips {when}, which was missed", WARNING)
