"""The PostgreSQL engine. Writers queue on one advisory lock, and the clock is the server's.

Statements wait in a batch until a result is needed, so a transaction costs one round trip for each
question that it asks and one to commit. One that does nothing never reaches the server.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress

from ptaskd.errors import CommitInDoubt, StoreAway, StoreBusy, StoreError
from ptaskd.paths import Paths
from ptaskd.store import schema, tenancy
from ptaskd.store.database import Access, Database, Row
from ptaskd.store.line import Line
from ptaskd.store.link import Statement

_CLOCK = "SELECT date_part('epoch', clock_timestamp())"
_LOCK = f"{_CLOCK} FROM pg_advisory_xact_lock(?)"
# The server's own timeout misses a holder that fell silent in the middle of a batch.
_EVICT = """SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
            WHERE locktype = 'advisory' AND granted AND classid = 0 AND objid = ? AND datname = current_database()
              AND state = 'active' AND wait_event_type = 'Client'
              AND query_start < clock_timestamp() - make_interval(secs => ?)"""

_LONGEST_BATCH = 1000
_RECEIPTS_LAST = 7 * 86400


class Postgres(Database):
    shared = True

    def __init__(self, paths: Paths, url: str, lease: float, patience: float | None = None) -> None:
        super().__init__(paths)
        self._line = Line(url, lease, patience, lambda: self.deadline)
        self._lease = lease
        self._patience = patience
        self._listener = self._listening = False
        self._access = Access.READ
        self._batch: list[Statement] = []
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
        self._batch.append((statement, parameters))
        return self._exchange()[-1]

    def run(self, statement: str, *parameters: object) -> None:
        self._batch.append((statement, parameters))
        if len(self._batch) >= _LONGEST_BATCH:
            self._exchange()

    def run_many(self, statement: str, rows: Sequence[Row]) -> None:
        for row in rows:
            self.run(statement, *row)

    def sync(self, idle: bool = False) -> None:
        """Every commit is on the server's disk already."""

    def shrink(self) -> None:
        """The server's autovacuum makes the space free for new rows."""

    def listen(self) -> int:
        self._listener = False
        try:
            self._connect()
            if not self._listening:
                self._line.send([(f"LISTEN {self._line.tenancy.channel}", ())])
                self._listening = True
        finally:
            self._listener = True
        assert self._line.link
        self._line.link.take_news()
        return self._line.link.descriptor

    def close(self) -> None:
        self._line.hang_up()
        super().close()

    def _begin(self, access: Access) -> None:
        self._access, self._batch, self._now = access, [], None

    def _ring(self) -> None:
        """Whoever hears a ring, or looks for the effect of a lost commit, must find the lock taken."""
        if self._now is None and (self._batch or self.wake_worker or self.wake_supervisor):
            self._exchange()
        if self.wake_worker or self.wake_supervisor:
            self.run(f"NOTIFY {self._line.tenancy.channel}")
        super()._ring()

    def _commit(self) -> None:
        if self._now is None:
            return
        receipt = os.urandom(8).hex() if self._access is Access.DURABLE else None
        if receipt:
            self.run("DELETE FROM receipts WHERE made_at < ?", self._now - _RECEIPTS_LAST)
            self.run("INSERT INTO receipts VALUES (?, ?)", receipt, self._now)
        self._batch.append(("COMMIT", ()))
        try:
            self._exchange()
        except StoreAway:
            if not receipt or not self._took_effect(receipt):
                raise
        self._now = None
        self._pass_news_on()

    def _rollback(self) -> None:
        if self._now is not None:
            with suppress(StoreError):
                self._line.send([("ROLLBACK", ())])
        self._batch, self._now = [], None
        self._pass_news_on()

    def _pass_news_on(self) -> None:
        """News that came with a reply leaves no descriptor readable, and a new session does not listen yet."""
        if self._listener and (link := self._line.link) and (link.take_news() or not self._listening):
            self._supervisor_bell.ring()

    def _took_effect(self, receipt: str) -> bool:
        """Whether a commit whose reply was lost went through. Once the lock is ours, that is decided."""
        give_up_at = time.monotonic() + self._lease
        while time.monotonic() < give_up_at:
            self._begin(Access.WRITE)
            try:
                self.run("SELECT 1 FROM receipts WHERE token = ?", receipt)
                return bool(self._exchange()[-1])
            except StoreError:
                time.sleep(0.1)
            finally:
                self._rollback()
        raise CommitInDoubt(
            "the PostgreSQL store went away during a commit, which may have taken effect; "
            "when it is back, look at 'ptaskd list' before you try again"
        )

    def _exchange(self) -> list[list[Row]]:
        batch, self._batch = self._batch, []
        if self._now is not None:
            return self._line.send(batch)
        self._connect()
        return self._open_with(self._access, batch)

    def _open_with(self, access: Access, batch: list[Statement]) -> list[list[Row]]:
        """Each wait for the lock is short, so that the queue for it holds no process that has frozen."""
        line, takes_turn = self._line, access in (Access.WRITE, Access.DURABLE)
        level = "REPEATABLE READ READ ONLY" if access is Access.READ else "READ COMMITTED"
        opening = [(f"BEGIN ISOLATION LEVEL {level}", ()), (_LOCK, (line.tenancy.key,)) if takes_turn else (_CLOCK, ())]
        while True:
            self.began = time.clock_gettime(time.CLOCK_BOOTTIME)
            try:
                tables = line.send([*opening, *batch])
            except StoreBusy:
                line.send([("ROLLBACK", ())])
                line.send([(_EVICT, (line.tenancy.key, line.silence))])
                if self._patience is not None or self.deadline is not None:
                    raise
            except StoreError:
                line.hang_up()
                raise
            else:
                self._now = tables[0][0][0]
                return tables

    def _connect(self) -> None:
        if self._line.connect():
            self._listening = False
            try:
                if self._stored_version() < schema.VERSION:
                    self._migrate()
            except BaseException:
                self._line.hang_up()
                raise
            finally:
                self._now = None

    def _stored_version(self) -> int:
        [found] = self._line.send([(tenancy.HAS_TABLES, (self._line.tenancy.schema,))])
        if not found:
            return 0
        [[(version,)]] = self._line.send([(schema.STORED_VERSION, ())])
        return schema.checked(int(version), "the PostgreSQL store")

    def _migrate(self) -> None:
        """Of several hosts that start at once, the first to get the lock does it."""
        place = self._line.tenancy
        has_schema = self._open_with(Access.WRITE, [(tenancy.HAS_SCHEMA, (place.schema,))])[-1]
        version = self._stored_version()
        statements = [] if has_schema else [f"CREATE SCHEMA {place.quoted_schema}"]
        statements += schema.migration(version, tenancy.DIALECT)
        statements += () if version else tenancy.FURNISHINGS
        self._line.send([(statement, ()) for statement in (*statements, "COMMIT")])
