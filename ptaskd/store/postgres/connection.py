"""A lasting connection to PostgreSQL: a session that is set up on first use, and again after any failure."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from math import inf
from typing import NamedTuple

from psycopg.pq.abc import PGconn

from ptaskd.errors import StoreAway, StoreBusy, StoreError
from ptaskd.store import schema
from ptaskd.store.postgres import connect, session
from ptaskd.store.postgres.pipeline import TRANSACTION_MODE, Pipeline, Statement
from ptaskd.store.transaction import Access, Row

_LEAST_SILENCE = 2.0
_SECONDS_TO_TEST_POOLER = 0.5
_CLOCK = "SELECT date_part('epoch', clock_timestamp())"
_LOCK = f"{_CLOCK}, set_config('synchronous_commit', 'off', true) FROM pg_advisory_xact_lock(?)"
# The server's own timeout misses a holder that fell silent in the middle of a batch.
_EVICT = """SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
            WHERE locktype = 'advisory' AND granted AND classid = 0 AND objid = ? AND datname = current_database()
              AND state = 'active' AND wait_event_type = 'Client'
              AND query_start < clock_timestamp() - make_interval(secs => ?)"""
_IS_WORKING = """SELECT 1 FROM pg_stat_activity
                 WHERE pid = ? AND state = 'active' AND wait_event_type IS DISTINCT FROM 'Client'"""


class Beginning(NamedTuple):
    began: float
    """The boot time just before the request was sent."""
    now: float
    """The server's Unix time, once the lock was taken."""
    tables: list[list[Row]]


class Connection:
    """No wait outlasts `deadline()`. With `timeout`, reconnecting waits no longer than that for each reply."""

    def __init__(self, url: str, lease: float, timeout: float | None, deadline: Callable[[], float | None]) -> None:
        self._silence = max(lease / 6, _LEAST_SILENCE)
        """How long either end waits for the other before it takes it for gone."""
        self.namespace = session.NO_NAMESPACE
        self._pipeline: Pipeline | None = None
        self._listening = False
        self._address = connect.parse(url, self._silence)
        self._search_path = connect.take_search_path(self._address)
        self._timeout = timeout
        self._deadline = deadline
        self._connector: connect.Connector | None = None

    def connect(self) -> None:
        """Make sure of a session, and that the tables exist."""
        if self._pipeline and self._pipeline.is_usable():
            return
        self.close()
        self._pipeline = Pipeline(self._open_socket(), self._reply_deadline, self._is_working)
        try:
            is_pooled = self._pipeline.identify()
            if is_pooled and self.namespace is session.NO_NAMESPACE and self._is_shared(self._pipeline):
                raise StoreError(TRANSACTION_MODE)
            self.namespace = session.configure_session(self._pipeline, self._silence, self._search_path)
            if not self._has_tables():
                self._create()
        except BaseException:
            self.close()
            raise

    def begin(self, access: Access, batch: Sequence[Statement]) -> Beginning:
        """Begin a transaction, and send `batch` in the same round trip.

        Each wait for the lock is short, so that the queue for it holds no process that has frozen.
        """
        level = "REPEATABLE READ READ ONLY" if access is Access.READ else "READ COMMITTED"
        clock = (_LOCK, (self.namespace.key,)) if access >= Access.WRITE else (_CLOCK, ())
        while True:
            began = time.clock_gettime(time.CLOCK_BOOTTIME)
            try:
                [(now, *_)], *tables = self.send([(f"BEGIN ISOLATION LEVEL {level}", ()), clock, *batch])
                return Beginning(began, now, tables)
            except StoreBusy:
                self.send([("ROLLBACK", ())])
                self.send([(_EVICT, (self.namespace.key, self._silence))])
                if self._timeout is not None or self._deadline() is not None:
                    raise
            except StoreError:
                self.close()
                raise

    def listen(self) -> int:
        self.connect()
        descriptor, _ = self._listen_on(self.namespace.channel)
        return descriptor

    def listen_for_calls(self) -> int | None:
        self.connect()
        descriptor, may_have_missed = self._listen_on(self.namespace.channel_for_calls)
        return None if may_have_missed else descriptor

    def _listen_on(self, channel: str) -> tuple[int, bool]:
        """A session listens on one channel. Returns its socket, and whether a notification may have come already."""
        if is_new := not self._listening:
            self.send([(f"LISTEN {channel}", ())])
            self._listening = True
        assert self._pipeline
        return self._pipeline.descriptor, self._pipeline.take_notifications() or is_new

    def may_have_missed_notification(self) -> bool:
        """It may have come with a reply, which leaves no descriptor readable, or before a new session listened."""
        return self._pipeline is not None and (self._pipeline.take_notifications() or not self._listening)

    def send(self, batch: Sequence[Statement]) -> list[list[Row]]:
        """One round trip. If it is cut short, by the network or by a signal, the session is given up."""
        if self._pipeline is None:
            raise connect.away("the connection is lost")
        try:
            return self._pipeline.exchange(batch)
        except BaseException as error:
            if isinstance(error, StoreAway) or not isinstance(error, StoreError):
                self.close()
            raise

    def close(self) -> None:
        if self._pipeline:
            self._pipeline.close()
        self._pipeline, self._listening = None, False

    def disconnect(self) -> None:
        """Close the session, and also give up a try to connect that is not done."""
        self.close()
        if self._connector and self._connector.owner == os.getpid():
            self._connector.abandon()
        self._connector = None

    def _open_socket(self) -> PGconn:
        """A try that is not done in time is kept, and the next call resumes it."""
        deadline = self._deadline() or inf
        longest_stall = inf if self._timeout is None or self.namespace is session.NO_NAMESPACE else self._timeout
        connector, self._connector = self._connector, None
        if connector is None or connector.owner != os.getpid():
            connector = connect.Connector(self._address, may_block=min(deadline, longest_stall) == inf)
        if (connection := connector.resume(deadline, longest_stall)) is None:
            self._connector = connector
            raise connect.away(connect.NO_ANSWER)
        return connection

    def _has_tables(self) -> bool:
        """Raises if they are too new for this code."""
        [found] = self.send([(session.HAS_TABLES, (self.namespace.schema,))])
        if not found:
            return False
        [[(version,)]] = self.send([(schema.STORED_VERSION, ())])
        schema.check_version(int(version), "the PostgreSQL store")
        return True

    def _create(self) -> None:
        """Of several hosts that start at once, the first to get the lock does it."""
        [has_schema] = self.begin(Access.WRITE, [(session.HAS_SCHEMA, (self.namespace.schema,))]).tables
        statements = [] if has_schema else [f"CREATE SCHEMA {self.namespace.quoted_schema}"]
        if not self._has_tables():
            statements += [*schema.statements(0, schema.POSTGRES), *session.EXTRA_SCHEMA]
        self.send([(statement, ()) for statement in (*statements, "COMMIT")])

    def _reply_deadline(self) -> float:
        return min(time.monotonic() + self._silence / 2, self._deadline() or inf)

    def _is_shared(self, pipeline: Pipeline) -> bool:
        """Whether a pooler lends this idle session's backend to a second client, or gives the session another.

        This comes before any setting is made, which a shared backend would pass on to other programs.
        """
        until = min(self._reply_deadline(), time.monotonic() + _SECONDS_TO_TEST_POOLER)
        return (
            self._ask_separately(("SELECT pg_backend_pid()", ()), until) == [(pipeline.backend,)] or pipeline.identify()
        )

    def _is_working(self, backend: int) -> bool:
        """A slow statement and a dead connection look alike, so a second connection asks which it is."""
        return bool(self._ask_separately((_IS_WORKING, (backend,)), self._reply_deadline()))

    def _ask_separately(self, query: Statement, until: float) -> list[Row]:
        """Ask through a second connection. No rows if it has no answer by the monotonic time `until`."""
        with suppress(StoreError):
            if until > time.monotonic() and (
                connection := connect.Connector(self._address, may_block=False).resume(until)
            ):
                with closing(Pipeline(connection, lambda: until, lambda _: False)) as pipeline:
                    [rows] = pipeline.exchange([query])
                    return rows
        return []
