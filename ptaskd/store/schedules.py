"""Schedules in the store. A task and the record of its time commit together, so no time gives two, or none.

Each host declares its own definitions, and for each name one of them is in force: the one that changed last. Every
host that has the name follows that one. So hosts that disagree, even only on their zone, still see the same times.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ptaskd.errors import UsageError
from ptaskd.model import cron
from ptaskd.model.cron import Progress, Timing
from ptaskd.model.task import Draft, Kind
from ptaskd.store import Store, schema
from ptaskd.store.transaction import Row, Transaction

_CAN_BE_REFUSED = ("after", "after_any", "needs", "unique")
"""The options that depend on what the store holds. A rejected task does without them."""
_IN_FORCE = """SELECT s.name, s.host, since, handled_until, last_time, last_task, cron, every, timezone
               FROM schedules s JOIN schedule_definitions d ON d.name = s.name AND d.host = s.host ORDER BY s.name"""
_DEFINITIONS = """SELECT name, host, written, cron, every, timezone, overlap, catch_up, kind, command, options
                  FROM schedule_definitions"""
_ONE_DEFINITION = f"{_DEFINITIONS} WHERE name = ? AND host = ?"
_DECLARE = """INSERT INTO schedule_definitions
                  (name, host, written, cron, every, timezone, overlap, catch_up, kind, command, options)
              VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"""
_SAVE = """INSERT INTO schedules (name, host, since, handled_until, last_time, last_task) VALUES (?, ?, ?, ?, ?, ?)
           ON CONFLICT (name) DO UPDATE SET host = excluded.host, since = excluded.since,
               handled_until = excluded.handled_until, last_time = excluded.last_time, last_task = excluded.last_task"""


class Definition(NamedTuple):
    """A schedule as one host has it. `written` is what its settings say, without the defaults of the host."""

    written: str
    timing: Timing
    overlap: bool
    catch_up: bool
    draft: Draft

    def agrees_with(self, other: "Definition") -> bool:
        return self.written == other.written and self.timing == other.timing


class Entry(NamedTuple):
    """A schedule that is in force, by the definition of `host`."""

    name: str
    host: str
    timing: Timing
    progress: Progress


class Handled(NamedTuple):
    """What became of a time: it gave `task`, which may be a rejected one, or it was skipped."""

    name: str
    time: float
    task: int | None = None
    rejection: str | None = None
    open_task: int | None = None
    """The last task, if the time was skipped for it. Any other time that has no task was missed."""


Definitions = dict[str, dict[str, Definition]]
"""By the name of the schedule, and then of the host."""


class Schedules:
    def __init__(self, store: Store, host: str) -> None:
        self._store = store
        self.host = host if store.is_shared else ""

    def entries(self) -> dict[str, Entry]:
        with self._store.snapshot() as transaction:
            if not transaction.has_migration(schema.SCHEDULES):
                return {}
            return {
                name: Entry(name, host, Timing(expression, every, zone), Progress(*progress))
                for name, host, *progress, expression, every, zone in transaction.rows(_IN_FORCE)
            }

    def definitions(self) -> Definitions:
        found: Definitions = {}
        with self._store.snapshot() as transaction:
            if not transaction.has_migration(schema.SCHEDULES):
                return found
            rows = transaction.rows(f"{_DEFINITIONS} ORDER BY name, host")
        for name, host, *columns in rows:
            found.setdefault(name, {})[host] = _definition(columns)
        return found

    def after_declaring(self, own: Mapping[str, Definition], is_start: bool) -> tuple[dict[str, Entry], Definitions]:
        """The entries and the definitions that `declare` would leave."""
        with self._store.snapshot() as transaction:
            entries, definitions, now = self.entries(), self.definitions(), transaction.now
            running = {host.name for host in self._store.hosts.all() if host.alive} - {self.host}
        if not is_start:
            running.add(self.host)
        for name in sorted(own.keys() | {name for name in definitions if self.host in definitions[name]}):
            before, entry = definitions.pop(name, {}), entries.pop(name, None)
            after = {host: each for host, each in before.items() if host != self.host}
            if name in own:
                after[self.host] = own[name]
            if not after:
                continue
            host = self._host_in_force(entry.host, before, after) if entry else self.host
            progress = entry.progress if entry else Progress(now, now)
            if entry and entry.timing != after[host].timing:
                progress = progress._replace(since=now, handled_until=max(now, progress.handled_until))
            elif not after[host].catch_up and running.isdisjoint(before):
                progress = progress._replace(handled_until=max(now, progress.handled_until))
            entries[name], definitions[name] = Entry(name, host, after[host].timing, progress), after
        return entries, definitions

    def declare(self, own: Mapping[str, Definition], is_start: bool) -> dict[str, str]:
        """Replace this host's definitions. A schedule that no host has any more is forgotten.

        Returns the host that each schedule follows, where that host's definition differs from this one's.
        """
        with self._store.transaction() as transaction:
            stored = self.entries()
            if not (own or stored):
                return {}
            entries, definitions = self.after_declaring(own, is_start)
            transaction.run("DELETE FROM schedule_definitions WHERE host = ?", self.host)
            transaction.run_many(_DECLARE, [(name, self.host, *_columns(each)) for name, each in own.items()])
            transaction.run_many("DELETE FROM schedules WHERE name = ?", [(name,) for name in stored.keys() - entries])
            _save(transaction, [entry for name, entry in entries.items() if entry != stored.get(name)])
            transaction.wake_supervisor = True
        followed = {name: entries[name].host for name in own}
        return {name: host for name, host in followed.items() if not own[name].agrees_with(definitions[name][host])}

    def handle(self, seen: Collection[Entry]) -> list[Handled]:
        """Add a task for each of these whose time has come, unless another host has changed or handled it since."""
        with self._store.transaction(durable=True) as transaction:
            entries = [entry for entry in self.entries().values() if entry in seen]
            rows = transaction.rows_for_each(_ONE_DEFINITION, [(entry.name, entry.host) for entry in entries])
            now, handled = transaction.now, []
            for entry in entries:
                progress = entry.progress._replace(handled_until=now)
                if cron.next_time(entry.timing, entry.progress) <= now:
                    [(_, _, *columns)] = rows[entry.name, entry.host]
                    handled.append(result := self._handle_time(entry, _definition(columns), now))
                    if result.task:
                        progress = progress._replace(last_time=result.time, last_task=result.task)
                elif not entry.progress.is_ahead_of(now):
                    continue
                _save(transaction, [entry._replace(progress=progress)])
            return handled

    def _handle_time(self, entry: Entry, definition: Definition, now: float) -> Handled:
        time, last = cron.due_time(entry.timing, entry.progress, definition.catch_up, now), entry.progress.last_task
        if time is None:
            return Handled(entry.name, cron.next_time(entry.timing, entry.progress))
        if last and not definition.overlap and self._is_open(last):
            return Handled(entry.name, time, open_task=last)
        draft = definition.draft
        try:
            [task] = self._store.enqueue.submit([draft])
        except UsageError as error:  # as with a bad line, a failed task tells whoever watches the pool
            kept = {key: value for key, value in draft.options.items() if key not in _CAN_BE_REFUSED}
            [task] = self._store.enqueue.submit([draft._replace(options=kept, rejection=str(error))])
            return Handled(entry.name, time, task, str(error))
        return Handled(entry.name, time, task)

    def _is_open(self, task: int) -> bool:
        if self._store.queries.still_open([task]):
            self._store.reservations.settle()  # its end may be in the journal
            return bool(self._store.queries.still_open([task]))
        return False

    def _host_in_force(self, current: str, before: Mapping[str, Definition], after: Mapping[str, Definition]) -> str:
        """An edit takes over, and so does a new host with a definition that no other has. A restart never does."""
        in_force = before[current].written
        if current not in after:
            return min(after, key=lambda host: (after[host].written != in_force, host))
        if self.host not in after or (own := after[self.host].written) == in_force:
            return current
        known = [before[self.host]] if self.host in before else before.values()
        return current if any(each.written == own for each in known) else self.host


def _save(transaction: Transaction, entries: Iterable[Entry]) -> None:
    transaction.run_many(_SAVE, [(entry.name, entry.host, *entry.progress) for entry in entries])


def _columns(definition: Definition) -> Row:
    written, timing, overlap, catch_up, draft = definition
    return written, *timing, int(overlap), int(catch_up), str(draft.kind), draft.command, json.dumps(draft.options)


def _definition(columns: list[Any]) -> Definition:
    written, expression, every, zone, overlap, catch_up, kind, command, encoded = columns
    options = json.loads(encoded)
    for key in options.keys() & {"after", "after_any"}:  # JSON has made lists of the ranges
        options[key] = [each if isinstance(each, str) else tuple(each) for each in options[key]]
    draft = Draft(Kind(kind), bytes(command), options)
    return Definition(written, Timing(expression, every, zone), bool(overlap), bool(catch_up), draft)
