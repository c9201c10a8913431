"""The PostgreSQL engine. Writers queue on one advisory lock, and the clock is the server's.

Statements wait in a batch until a result is needed, so a transaction costs one round trip for each
query and one to commit. One that does nothing never reaches the server.

A commit gives the lock back before it waits for the disk, so that many share one flush. It still
returns only when it is on disk, and so is every commit that it could have seen.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from ptaskd.config.paths import Paths
from ptaskd.errors import CommitInDoubt, StoreAway, StoreError
from ptaskd.store.database import Database
from ptaskd.store.postgres.connection import Connection
from ptaskd.store.postgres.pipeline import Statement
from ptaskd.store.postgres.session import FLUSH
from ptaskd.store.transaction import Access, Bookkeeping, Row, Transaction

_LONGEST_BATCH = 50_000
"""How many statements and parameters, counted together, may wait for one round trip."""
_ROWS_PER_INSERT = 50
_RECEIPTS_LAST = 7 * 86400


class Postgres(Database):
    shared = True

    def __init__(self, paths: Paths, url: str, lease: float, timeout: float | None = None) -> None:
        super().__init__(paths)
        self._connection = Connection(url, lease, timeout, lambda: self._deadline)
        self._lease = lease
        self._is_listener = False

    def sync(self, idle: bool = False) -> None:
        """A commit of another process can be seen just before it is on disk."""
        self._connection.connect()
        self._connection.send([FLUSH])
        self._forward_notifications()

    def shrink(self) -> bool:
        """The server's autovacuum makes the space free for new rows."""
        return False

    def listen(self) -> int:
        self._is_listener = True
        return self._connection.listen()

    def listen_for_calls(self) -> int | None:
        return self._connection.listen_for_calls()

    def close(self) -> None:
        self._connection.disconnect()
        super().close()

    def _begin(self, access: Access) -> Transaction:
        return _Transaction(self._connection, access, self._lease, self._forward_notifications)

    def _forward_notifications(self) -> None:
        """A notification that came with a reply leaves no descriptor readable, so the supervisor needs a wake-up."""
        if self._is_listener and self._connection.may_have_missed_notification():
            self._supervisor_wakeup.wake()


class _Transaction(Transaction):
    """It begins on the server only when an answer, or the time, is needed."""

    def __init__(self, connection: Connection, access: Access, lease: float, on_end: Callable[[], None]) -> None:
        super().__init__(access)
        self._connection = connection
        self._lease = lease
        self._on_end = on_end
        self._writes: list[Statement] = []
        self._writes_size = 0
        self._queries: dict[tuple[str, Row], None] = {}
        self._answers: dict[tuple[str, Row], list[Row]] = {}
        self._has_written = False
        self._is_open_on_server = False
        self._now: float | None = None

    @property
    def now(self) -> float:
        if self._now is None:
            self._exchange()
        assert self._now is not None
        return self._now

    def rows(self, statement: str, *parameters: object) -> list[Row]:
        if (query := (statement, parameters)) not in self._answers:
            self._queries[query] = None
            self._exchange()
        return self._answers.pop(query)

    def prefetch(self, statement: str, *parameters: object) -> None:
        if (query := (statement, parameters)) not in self._answers:
            self._queries[query] = None

    def run(self, statement: str, *parameters: object) -> None:
        if not isinstance(statement, Bookkeeping):
            self._answers.clear()
        self._queries.clear()
        self._has_written = True
        self._writes.append((statement, parameters))
        self._writes_size += 1 + len(parameters)
        if self._writes_size >= _LONGEST_BATCH:
            self._exchange()

    def run_many(self, statement: str, rows: Sequence[Row]) -> None:
        in_bulk = len(rows) - len(rows) % _ROWS_PER_INSERT if statement.startswith("INSERT") else 0
        for start in range(0, in_bulk, _ROWS_PER_INSERT):
            values = [value for row in rows[start : start + _ROWS_PER_INSERT] for value in row]
            self.run(_for_many_rows(statement), *values)
        for row in rows[in_bulk:]:
            self.run(statement, *row)

    def prepare_commit(self) -> None:
        """Take the lock now: a process that is woken, or that checks on a lost commit, must have to wait for it."""
        super().prepare_commit()
        wakes_others = self.wake_worker or self.wake_supervisor
        if not self._is_open_on_server and (self._writes or wakes_others):
            self._exchange()
        if wakes_others:
            self._writes.append((f"NOTIFY {self._connection.namespace.channel}", ()))
        if self.wake_callers:
            self._writes.append((f"NOTIFY {self._connection.namespace.channel_for_calls}", ()))

    def commit(self) -> None:
        if self._is_open_on_server:
            self._send_commit()
            self._is_open_on_server = False
            self._on_end()
        self._run_commit_callbacks()

    def rollback(self) -> None:
        if self._is_open_on_server:
            self._is_open_on_server = False
            with suppress(StoreError):
                self._connection.send([("ROLLBACK", ())])
        self._on_end()

    def _send_commit(self) -> None:
        receipt = os.urandom(8).hex() if self.access is Access.DURABLE_WRITE else None
        if receipt:
            self.run("DELETE FROM receipts WHERE made_at < ?", self.now - _RECEIPTS_LAST)
            self.run("INSERT INTO receipts VALUES (?, ?)", receipt, self.now)
        flush = [FLUSH] if self._has_written and self.access is not Access.UNLOCKED_WRITE else []
        try:
            self._connection.send([*self._writes, ("COMMIT", ()), *flush])
        except StoreAway:
            if not receipt or not self._took_effect(receipt):
                raise

    def _took_effect(self, receipt: str) -> bool:
        """Whether a commit whose reply was lost went through. That is settled once this process has the lock."""
        give_up_at = time.monotonic() + self._lease
        while time.monotonic() < give_up_at:
            try:
                self._connection.connect()
                query = "SELECT 1 FROM receipts WHERE token = ?", (receipt,)
                [found] = self._connection.begin(Access.WRITE, [query]).tables
                self._connection.send([("COMMIT", ()), FLUSH])
                return bool(found)
            except StoreError:
                time.sleep(0.1)
        raise CommitInDoubt(
            "the PostgreSQL store went away during a commit, which may have taken effect; "
            "when it is back, look at 'ptaskd list' before you try again"
        )

    def _exchange(self) -> None:
        """Send the writes that wait, then the queries, and keep the answers."""
        queries, batch = self._queries, [*self._writes, *self._queries]
        self._writes, self._writes_size, self._queries = [], 0, {}
        if self._now is None:
            self._connection.connect()
            self.began, self._now, tables = self._connection.begin(self.access, batch)
            self.clock_offset = self._now - time.time()
            self._is_open_on_server = True
        else:
            tables = self._connection.send(batch)
        self._answers.update(zip(queries, tables[len(tables) - len(queries) :], strict=True))


@cache
def _for_many_rows(insert: str) -> str:
    head, values = insert.split("VALUES")
    return f"{head}VALUES{','.join([values] * _ROWS_PER_INSERT)}"
