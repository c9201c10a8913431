"""Reservations: the queued tasks that a host has set aside for its ready list, and how they are taken back.

A reserved task stays `queued`. It leaves the index of ready tasks because one is added to its `unmet`, so no claim
sees it. Each host has a row with the ids that it holds, and with the position up to which its journal is recorded.

A reserved task may have started, or even ended, without the store knowing. So whoever is about to act on the state of
tasks first *settles*: it closes the list, records the journal, and releases the tasks that have not started.
"""

import json
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ptaskd.config.settings import Settings
from ptaskd.ipc.scoreboard import Scoreboard
from ptaskd.model.task import Assignment
from ptaskd.store import lanes, schema
from ptaskd.store.attempts import Attempts
from ptaskd.store.database import Database
from ptaskd.store.hosts import FRESH_PART_OF_LEASE, Hosts
from ptaskd.store.recording import Recording
from ptaskd.store.transaction import Bookkeeping, Transaction

_OWN_ROW = f"""
    SELECT stream, position, tasks, revoked_until,
           (SELECT seen_at + {FRESH_PART_OF_LEASE} * lease FROM hosts WHERE name = reservations.host),
           (SELECT max(seen_at + lease) FROM hosts WHERE NOT EXISTS (
                SELECT 1 FROM host_code WHERE host_code.host = hosts.name
                AND host_code.supervisor >= {schema.RESERVATIONS} AND host_code.workers >= {schema.RESERVATIONS}))
    FROM reservations WHERE host = ?"""
_SAVE = Bookkeeping("""
    INSERT INTO reservations (host, stream, position, tasks) VALUES (?, ?, ?, ?)
    ON CONFLICT (host) DO UPDATE SET stream = excluded.stream, position = excluded.position, tasks = excluded.tasks""")
_HOLDERS = """SELECT host, tasks, (SELECT seen_at + lease FROM hosts WHERE name = host) FROM reservations
              WHERE tasks <> '[]' ORDER BY host"""
_REVOKED_FOR = 2.0
"""How long hosts refrain from reserving after a change has asked them to. The change asks again while it waits."""
_NOTICE_AFTER = 1.0


class _Row(NamedTuple):
    stream: str = ""
    position: int = 0
    tasks: str = "[]"
    revoked_until: float = 0.0
    fresh_until: float | None = None
    """Until then, the host's lease has enough left to outlast an entry of the ready list."""
    older_code_until: float | None = None
    """When the last lease ends of the hosts whose code knows nothing of reservations."""


@dataclass
class Holding:
    """What this host holds, as one transaction sees and changes it."""

    recording: Recording
    stored: _Row
    is_ours: bool
    """False if the store's row belongs to another scoreboard. Nothing may then be reserved or released."""
    reserved: set[int]
    position: int
    listed: list[Assignment]
    generation: int = 0
    waiting: list[int] = field(default_factory=list)


class Reservations:
    def __init__(
        self, database: Database, settings: Settings, attempts: Attempts, scoreboard: Scoreboard, hosts: Hosts
    ) -> None:
        self._database = database
        self._attempts = attempts
        self._scoreboard = scoreboard
        self._hosts = hosts
        self._host = settings.host if database.shared else ""  # a pool on SQLite may get a new name at any start
        self.on_wait: Callable[[str], object] = lambda _notice: None
        """Called with a sentence for the user when a change has to wait long for another host."""

    def settle(self) -> None:
        """Make the store exact about this host. Nothing more starts here before another transaction says so."""
        with self._database.write() as transaction:
            if not (self._scoreboard.open() and transaction.has_migration(schema.RESERVATIONS)):
                return
            if not self._database.shared:  # the row can be no other pool's, even after a reboot or in a copy
                self._settle_and_own()
                return
            holding = self.read(transaction)
            self.catch_up(transaction, holding, close=True)
            self.save(transaction, holding)

    def settle_below(self, priority: int) -> None:
        """Settle only if a new task of this priority would have to start before one that this host has reserved."""
        with self._database.write() as transaction:
            if self._scoreboard.open() and transaction.has_migration(schema.RESERVATIONS):
                reserved = json.loads(self._own_row(transaction).tasks)
                if transaction.ids_where(f"priority < {priority:d}", reserved):
                    self.settle()

    @contextmanager
    def revoked(self) -> Iterator[Transaction]:
        """A durable transaction in which no host holds a reservation. Waiting for other hosts holds no lock."""
        began, told, has_asked = time.monotonic(), False, False
        while True:
            with self._database.write(durable=True) as transaction:
                if self._database.shared and transaction.has_migration(schema.RESERVATIONS):
                    transaction.prefetch(_HOLDERS)
                self.settle()
                holders = self.release_silent_hosts(transaction)
                if not (holders or self._is_out_of_reach(transaction)):
                    if has_asked:
                        transaction.run("UPDATE reservations SET revoked_until = 0")
                    yield transaction
                    return
                transaction.run("UPDATE reservations SET revoked_until = ?", transaction.now + _REVOKED_FOR)
                transaction.wake_supervisor = has_asked = True
                now = transaction.now
            if holders and not told and time.monotonic() > began + _NOTICE_AFTER:
                host, lease_ends = next(iter(holders.items()))
                told, seconds = True, lease_ends - now
                self.on_wait(
                    f"waiting for host {host} to give back the tasks that it has reserved; "
                    f"if it stays silent, its lease ends in {seconds:.0f}s"
                )
            time.sleep(min(0.02 + (time.monotonic() - began) / 10, 0.5))

    def release_silent_hosts(self, transaction: Transaction) -> dict[str, float]:
        """Take back what hosts hold whose lease has ended. Returns the other holders, with the ends of theirs."""
        holders = {}
        if self._database.shared and transaction.has_migration(schema.RESERVATIONS):
            for host, tasks, lease_ends in transaction.rows(_HOLDERS):
                if lease_ends is not None and lease_ends >= transaction.now:
                    holders[host] = lease_ends
                else:
                    _release(transaction, json.loads(tasks))
                    transaction.run("UPDATE reservations SET tasks = '[]' WHERE host = ?", host)
        return holders

    def take_over(self, is_in_use: bool) -> None:
        """A new supervisor settles what the last one left. `is_in_use` says that workers of that one are alive."""
        scoreboard = self._scoreboard
        scoreboard.create()
        self._settle_and_own()
        if not (is_in_use and scoreboard.is_current()):
            self._database.sync()  # the journal is about to go
            scoreboard.reset()
            self._settle_and_own()
        scoreboard.withdraw(scoreboard.waiting_workers())

    def read(self, transaction: Transaction) -> Holding:
        stored = self._own_row(transaction)
        is_ours = stored.stream == self._scoreboard.stream and self._scoreboard.is_current()
        recording = self._attempts.recording(transaction)
        if not is_ours:
            return Holding(recording, stored, False, set(), 0, [])
        return Holding(recording, stored, True, set(json.loads(stored.tasks)), stored.position, [])

    def may_reserve(self, transaction: Transaction, holding: Holding) -> bool:
        """Code that knows nothing of reservations would neither revoke them, nor release those of a dead host."""
        row, now = holding.stored, transaction.now
        if not holding.is_ours or row.revoked_until > now:
            return False
        if not self._database.shared:
            return row.older_code_until is None
        return (row.older_code_until or 0) < now < (row.fresh_until or 0)

    def is_displaced(self, holding: Holding) -> bool:
        """Whether another pool has joined under this host's name. It would take our attempts for its own."""
        return bool(holding.stored.stream) and not holding.is_ours and self._hosts.is_name_taken()

    def catch_up(self, transaction: Transaction, holding: Holding, close: bool) -> None:
        """Record the journal, and release the reserved tasks that have neither started nor are still in the list."""
        contents = self._scoreboard.read(holding.position, close)
        holding.waiting = contents.waiting
        holding.recording.add(contents.records, holding.reserved)
        holding.generation, holding.position, holding.listed = contents.generation, contents.end, contents.listed
        unstarted, listed = holding.reserved - holding.recording.started, {entry.id for entry in contents.listed}
        _release(transaction, unstarted - listed)
        holding.reserved = unstarted & listed
        if not listed <= unstarted:  # another host has taken them back, because our lease had ended
            self.catch_up(transaction, holding, close=True)

    def reserve(self, transaction: Transaction, holding: Holding, ids: list[int]) -> None:
        _update_unmet(transaction, "unmet = unmet + 1", ids)
        holding.reserved.update(ids)

    def save(self, transaction: Transaction, holding: Holding) -> None:
        """A server shows a commit before it is on disk, and only a write waits for that. So the row is written even
        if it is unchanged, whenever the journal is about to be freed up to its position.
        """
        row = (self._scoreboard.stream, holding.position, json.dumps(sorted(holding.reserved), separators=(",", ":")))
        has_changed = row != (holding.stored.stream, holding.stored.position, holding.stored.tasks)
        if holding.is_ours and (has_changed or (self._database.shared and self._scoreboard.has_unrecorded())):
            transaction.run(_SAVE, self._host, *row)

    def _settle_and_own(self) -> None:
        """The journal counts even after a reboot or a move, and so does the row of a scoreboard that is lost."""
        with self._database.write() as transaction:
            holding = self.read(transaction)
            if not self.is_displaced(holding):
                holding.is_ours, holding.reserved = True, set(json.loads(holding.stored.tasks))
                holding.position = holding.stored.position if holding.stored.stream == self._scoreboard.stream else 0
            self.catch_up(transaction, holding, close=True)
            self.save(transaction, holding)

    def _is_out_of_reach(self, transaction: Transaction) -> bool:
        """Whether workers hold tasks on a scoreboard that was deleted. If none is alive, the tasks are released."""
        if self._database.shared or self._scoreboard.open() or not transaction.has_migration(schema.RESERVATIONS):
            return False
        tasks = json.loads(self._own_row(transaction).tasks)
        if tasks and self._scoreboard.has_workers():
            return True
        _release(transaction, tasks)
        transaction.run("UPDATE reservations SET tasks = '[]'")
        return False

    def _own_row(self, transaction: Transaction) -> _Row:
        return next(map(_Row._make, transaction.rows(_OWN_ROW, self._host)), _Row())


def _release(transaction: Transaction, ids: Collection[int]) -> None:
    if ids:
        _update_unmet(transaction, schema.UNRESERVE, ids)
        lanes.note_ready(transaction)
        transaction.wake_worker = True


def _update_unmet(transaction: Transaction, assignment: str, ids: Collection[int]) -> None:
    ordered = sorted(ids)
    if ordered[-1] - ordered[0] + 1 == len(ordered):
        transaction.run(f"UPDATE tasks SET {assignment} WHERE id BETWEEN ? AND ?", ordered[0], ordered[-1])
    else:
        transaction.run_for_ids(f"UPDATE tasks SET {assignment} WHERE id IN {{ids}}", ordered)
