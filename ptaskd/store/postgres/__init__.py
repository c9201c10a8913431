"""The PostgreSQL engine. Writers queue on one advisory lock, and the clock is the server's.

Statements wait in a batch until a result is needed, so a transaction costs one round trip for each
question that it asks and one to commit. One that does nothing never reaches the server.

A commit gives the lock back before it waits for the disk, so that many share one flush. It still
returns only when it is on disk, and so is every commit that it could have seen.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from ptaskd.config.paths import Paths
from ptaskd.errors import CommitInDoubt, StoreAway, StoreError
from ptaskd.store.database import Access, Database, Row
from ptaskd.store.postgres.connection import Connection
from ptaskd.store.postgres.pipeline import Statement
from ptaskd.store.postgres.session import FLUSH

_LONGEST_BATCH = 50_000
"""How many statements and parameters, counted together, may wait for one round trip."""
_ROWS_PER_INSERT = 50
_RECEIPTS_LAST = 7 * 86400


class Postgres(Database):
    shared = True

    def __init__(self, paths: Paths, url: str, lease: float, timeout: float | None = None) -> None:
        super().__init__(paths)
        self._connection = Connection(url, lease, timeout, lambda: self.deadline)
        self._lease = lease
        self._listener = False
        self._access = Access.READ
        self._batch: list[Statement] = []
        self._batch_size = 0
        self._questions: dict[tuple[str, Row], None] = {}
        self._wrote = False
        self._now: float | None = None
        """None until the transaction has begun on the server."""

    @property
    def now(self) -> float:
        if self._now is None:
            self._exchange()
        assert self._now is not None
        return self._now

    def rows(self, statement: str, *parameters: object) -> list[Row]:
        if not self._depth:
            with self.read():
                return self.rows(statement, *parameters)
        self.foresee(statement, *parameters)
        if (statement, parameters) not in self.foreseen:
            self._exchange()
        return self.foreseen.pop((statement, parameters))

    def foresee(self, statement: str, *parameters: object) -> None:
        if (question := (statement, parameters)) not in self.foreseen:
            self._questions[question] = None

    def run(self, statement: str, *parameters: object) -> None:
        self._note_write()
        self._batch.append((statement, parameters))
        self._batch_size += 1 + len(parameters)
        if self._batch_size >= _LONGEST_BATCH:
            self._exchange()

    def run_many(self, statement: str, rows: Sequence[Row]) -> None:
        in_bulk = len(rows) - len(rows) % _ROWS_PER_INSERT if statement.startswith("INSERT") else 0
        for start in range(0, in_bulk, _ROWS_PER_INSERT):
            self.run(
                _for_many_rows(statement), *[each for row in rows[start : start + _ROWS_PER_INSERT] for each in row]
            )
        for row in rows[in_bulk:]:
            self.run(statement, *row)

    def sync(self, idle: bool = False) -> None:
        """A commit of another process can be seen just before it is on disk."""
        self._connection.connect()
        self._connection.send([FLUSH])
        self._pass_news_on()

    def shrink(self) -> bool:
        """The server's autovacuum makes the space free for new rows."""
        return False

    def listen(self) -> int:
        self._listener = True
        return self._connection.listen()

    def close(self) -> None:
        self._connection.hang_up()
        super().close()

    def _begin(self, access: Access) -> None:
        self._access, self._now, self._wrote = access, None, False
        self._batch, self._batch_size, self._questions, self.foreseen = [], 0, {}, {}

    def _note_write(self) -> None:
        self._wrote, self._questions, self.foreseen = True, {}, {}

    def _ring(self) -> None:
        """Whoever hears a ring, or looks for the effect of a lost commit, must find the lock taken."""
        if self._now is None and (self._batch or self.wake_worker or self.wake_supervisor):
            self._exchange()
        if self.wake_worker or self.wake_supervisor:
            self._batch.append((f"NOTIFY {self._connection.tenancy.channel}", ()))
        super()._ring()

    def _commit(self) -> None:
        if self._now is None:
            return
        receipt = os.urandom(8).hex() if self._access is Access.DURABLE else None
        if receipt:
            self.run("DELETE FROM receipts WHERE made_at < ?", self._now - _RECEIPTS_LAST)
            self.run("INSERT INTO receipts VALUES (?, ?)", receipt, self._now)
        flush = [FLUSH] if self._wrote and self._access is not Access.ASIDE else []
        try:
            self._connection.send([*self._batch, ("COMMIT", ()), *flush])
        except StoreAway:
            if not receipt or not self._took_effect(receipt):
                raise
        self._now = None
        self._pass_news_on()

    def _rollback(self) -> None:
        if self._now is not None:
            with suppress(StoreError):
                self._connection.send([("ROLLBACK", ())])
        self._now = None
        self._pass_news_on()

    def _pass_news_on(self) -> None:
        if self._listener and self._connection.may_have_missed_news():
            self._supervisor_wakeup.wake()

    def _took_effect(self, receipt: str) -> bool:
        """Whether a commit whose reply was lost went through. Once the lock is ours, that is decided."""
        give_up_at = time.monotonic() + self._lease
        while time.monotonic() < give_up_at:
            try:
                self._connection.connect()
                found = self._connection.begin(Access.WRITE, [("SELECT 1 FROM receipts WHERE token = ?", (receipt,))])[
                    -1
                ]
                self._connection.send([("COMMIT", ()), FLUSH])
                return bool(found)
            except StoreError:
                time.sleep(0.1)
        raise CommitInDoubt(
            "the PostgreSQL store went away during a commit, which may have taken effect; "
            "when it is back, look at 'ptaskd list' before you try again"
        )

    def _exchange(self) -> None:
        """Send the writes that wait, then the questions, and keep the answers."""
        questions, batch = self._questions, [*self._batch, *self._questions]
        self._batch, self._batch_size, self._questions = [], 0, {}
        if self._now is None:
            self._connection.connect()
            tables = self._connection.begin(self._access, batch)
            self._now, self.began = tables[0][0][0], self._connection.began
        else:
            tables = self._connection.send(batch)
        self.foreseen.update(zip(questions, tables[len(tables) - len(questions) :], strict=True))


@cache
def _for_many_rows(insert: str) -> str:
    head, values = insert.split("VALUES")
    return f"{head}VALUES{','.join([values] * _ROWS_PER_INSERT)}"
