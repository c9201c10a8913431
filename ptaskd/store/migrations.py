"""Migrating a store that is in use, and knowing which hosts still run older code.

Opening a store never migrates it, and all that format 1 could do works on it as it is. A supervisor
migrates as it joins. A feature that needs a later migration calls `require` first.

Code is known by how many migrations it has. Whenever a host joins, a trigger forgets what code it ran.
So a host that goes back to the first release, which does not know `host_code`, is still seen for what it is.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ptaskd.errors import StoreBusy, UsageError
from ptaskd.store import schema
from ptaskd.store.database import Database
from ptaskd.store.transaction import Transaction, Undo

_SECONDS_FOR_TABLE_LOCKS = 10
_RECORD = """INSERT INTO host_code (host, supervisor, workers, cpu_refusal) VALUES (?, ?, ?, ?)
             ON CONFLICT (host) DO UPDATE SET supervisor = excluded.supervisor, workers = excluded.workers,
                 cpu_refusal = excluded.cpu_refusal"""


class Code(NamedTuple):
    """How many migrations a host's supervisor knows, and how many its oldest worker does."""

    supervisor: int = 1
    workers: int = 1


class Migrations:
    def __init__(self, database: Database, host: str) -> None:
        self._database = database
        self._host = host
        self._supported = 0
        """The latest migration that `require` has allowed. An executor asks again for each of its submits."""

    def join(self, register: Callable[[], None], inherits_workers: bool) -> None:
        """Migrate, `register` this host, and record its code, in one transaction.

        Inherited workers count as the code that the host ran before, until `record_new_workers`.
        """

        def migrate_and_register(transaction: Transaction) -> None:
            self._migrate(transaction)
            workers = len(schema.MIGRATIONS)
            if inherits_workers:
                workers = min(workers, self._recorded(transaction).get(self._host, Code()).workers)
            register()
            self._record(transaction, workers)

        self._write(migrate_and_register)

    def record_new_workers(self) -> None:
        """All of this host runs this code now. It also migrates, for a supervisor whose `join` failed in a reload."""
        with self._database.write() as transaction:
            self._migrate(transaction)
            self._record(transaction, len(schema.MIGRATIONS))

    def try_out(self) -> None:
        """Raise what a migration would raise, and change nothing."""

        def migrate_and_undo(transaction: Transaction) -> None:
            self._migrate(transaction)
            self._applied(transaction)  # a server gets the statements only when an answer is needed
            raise Undo

        with self._database.read() as transaction:
            is_behind = self._applied(transaction) < len(schema.MIGRATIONS)
        if is_behind:
            with suppress(Undo):
                self._write(migrate_and_undo)

    def require(self, migration: int, feature: str) -> None:
        """Refuse `feature` beside a running pool that is too old for it. A stopped pool's store is migrated."""
        if migration <= self._supported:
            return
        with self._database.write() as transaction:
            live = self._live_hosts(transaction)
            older = [name for name, code in live.items() if code.supervisor < migration]
            if self._host in older or (older and len(older) == len(live)):
                where = f" on host {self._host if self._host in older else older[0]}" if self._database.shared else ""
                raise UsageError(
                    f"the running pool is too old for {feature}; run 'ptaskd reload'{where}, "
                    "or 'ptaskd restart' if it was started from another installation"
                )
            if self._applied(transaction) < migration:
                self._migrate(transaction)
            transaction.on_commit(lambda: setattr(self, "_supported", migration))

    def _write(self, change: Callable[[Transaction], None]) -> None:
        """PostgreSQL locks a table to add a trigger. Each wait for that is short, so that other hosts go on."""
        give_up_at = time.monotonic() + _SECONDS_FOR_TABLE_LOCKS
        while True:
            try:
                with self._database.write(durable=True) as transaction:
                    return change(transaction)
            except StoreBusy:
                if not self._database.shared or time.monotonic() > give_up_at:
                    raise
                time.sleep(0.1)

    def _record(self, transaction: Transaction, workers: int) -> None:
        from ptaskd.system.placement import refusal_of_cpu_limit

        transaction.run(_RECORD, self._host, len(schema.MIGRATIONS), workers, refusal_of_cpu_limit())

    def _migrate(self, transaction: Transaction) -> None:
        dialect = schema.POSTGRES if self._database.shared else schema.SQLITE
        for statement in schema.statements(self._applied(transaction), dialect):
            transaction.run(statement)

    def _applied(self, transaction: Transaction) -> int:
        return int(transaction.value(schema.APPLIED))

    def _recorded(self, transaction: Transaction) -> dict[str, Code]:
        if self._applied(transaction) < schema.HOST_CODE:
            return {}
        rows = transaction.rows("SELECT host, supervisor, workers FROM host_code")
        return {host: Code(supervisor, workers) for host, supervisor, workers in rows}

    def _live_hosts(self, transaction: Transaction) -> dict[str, Code]:
        """Only a shared store has leases. Any other has one host, which is live until it leaves."""
        recorded = self._recorded(transaction)
        rows = transaction.rows("SELECT name, seen_at + lease FROM hosts WHERE seen_at IS NOT NULL ORDER BY name")
        return {
            name: recorded.get(name, Code())
            for name, until in rows
            if not self._database.shared or until > transaction.now
        }
