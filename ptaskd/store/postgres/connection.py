"""A lasting connection to PostgreSQL: a session that is set up on first use, and again after any failure."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from ptaskd.errors import StoreAway, StoreBusy, StoreError
from ptaskd.store import schema
from ptaskd.store.database import Access, Row
from ptaskd.store.postgres import connect as dialing
from ptaskd.store.postgres import session as tenancy
from ptaskd.store.postgres.pipeline import TRANSACTION_MODE, Pipeline, Statement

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


class Connection:
    """No wait outlasts what `deadline` gives. With `timeout`, redialing holds the caller no longer than that."""

    def __init__(self, url: str, lease: float, timeout: float | None, deadline: Callable[[], float | None]) -> None:
        self._silence = max(lease / 6, _LEAST_SILENCE)
        """How long either end waits for the other before it takes it for gone."""
        self.tenancy = tenancy.NONE
        self.began = 0.0
        """A boot time from just before the latest transaction began."""
        self._pipeline: Pipeline | None = None
        self._listening = False
        self._address = dialing.parse(url, self._silence)
        self._search_path = dialing.take_search_path(self._address)
        self._timeout = timeout
        self._deadline = deadline
        self._dial: dialing.Dial | None = None

    def connect(self) -> None:
        """Make sure of a session, and that the tables exist."""
        if self._pipeline and self._pipeline.is_usable():
            return
        self.hang_up()
        dial, deadline = self._dial or dialing.Dial(self._address), self._deadline()
        if self._timeout is not None and self.tenancy is not tenancy.NONE:
            deadline = dial.began + self._timeout
        self._dial = None
        if (connection := dial.answer(deadline)) is None:
            self._dial = dial
            raise dialing.away(dialing.NO_ANSWER)
        self._pipeline = Pipeline(connection, self._allowance, self._is_working)
        try:
            is_pooled = self._pipeline.identify()
            if is_pooled and self.tenancy is tenancy.NONE and self._is_shared(self._pipeline):
                raise StoreError(TRANSACTION_MODE)
            self.tenancy = tenancy.configure_session(self._pipeline, self._silence, self._search_path)
            if not self._has_tables():
                self._create()
        except BaseException:
            self.hang_up()
            raise

    def begin(self, access: Access, batch: Sequence[Statement]) -> list[list[Row]]:
        """Open a transaction with `batch`. The first cell of the answer is the time.

        Each wait for the lock is short, so that the queue for it holds no process that has frozen.
        """
        level = "REPEATABLE READ READ ONLY" if access is Access.READ else "READ COMMITTED"
        clock = (_LOCK, (self.tenancy.key,)) if access in (Access.WRITE, Access.DURABLE) else (_CLOCK, ())
        while True:
            self.began = time.clock_gettime(time.CLOCK_BOOTTIME)
            try:
                return self.send([(f"BEGIN ISOLATION LEVEL {level}", ()), clock, *batch])
            except StoreBusy:
                self.send([("ROLLBACK", ())])
                self.send([(_EVICT, (self.tenancy.key, self._silence))])
                if self._timeout is not None or self._deadline() is not None:
                    raise
            except StoreError:
                self.hang_up()
                raise

    def listen(self) -> int:
        self.connect()
        if not self._listening:
            self.send([(f"LISTEN {self.tenancy.channel}", ())])
            self._listening = True
        assert self._pipeline
        self._pipeline.take_news()
        return self._pipeline.descriptor

    def may_have_missed_news(self) -> bool:
        """News that came with a reply leaves no descriptor readable, and a new session does not listen yet."""
        return self._pipeline is not None and (self._pipeline.take_news() or not self._listening)

    def send(self, batch: Sequence[Statement]) -> list[list[Row]]:
        """One round trip. If it is cut short, by the network or by a signal, the session is given up."""
        if self._pipeline is None:
            raise dialing.away("the connection is lost")
        try:
            return self._pipeline.exchange(batch)
        except BaseException as error:
            if isinstance(error, StoreAway) or not isinstance(error, StoreError):
                self.hang_up()
            raise

    def hang_up(self) -> None:
        if self._pipeline:
            self._pipeline.close()
        self._pipeline, self._listening = None, False

    def _has_tables(self) -> bool:
        """Raises if they are too new for this code."""
        if not self.send([(tenancy.HAS_TABLES, (self.tenancy.schema,))])[0]:
            return False
        [[(version,)]] = self.send([(schema.STORED_VERSION, ())])
        schema.checked(int(version), "the PostgreSQL store")
        return True

    def _create(self) -> None:
        """Of several hosts that start at once, the first to get the lock does it."""
        has_schema = self.begin(Access.WRITE, [(tenancy.HAS_SCHEMA, (self.tenancy.schema,))])[-1]
        statements = [] if has_schema else [f"CREATE SCHEMA {self.tenancy.quoted_schema}"]
        if not self._has_tables():
            statements += [*schema.statements(0, schema.POSTGRES), *tenancy.FURNISHINGS]
        self.send([(statement, ()) for statement in (*statements, "COMMIT")])

    def _allowance(self) -> float:
        return min(time.monotonic() + self._silence / 2, self._deadline() or float("inf"))

    def _is_shared(self, link: Pipeline) -> bool:
        """Whether a pooler lends this idle session's backend to a second client, or gives the session another.

        This comes before any setting is made, which a shared backend would pass on to other programs.
        """
        until = min(self._allowance(), time.monotonic() + _SECONDS_TO_TEST_POOLER)
        return self._ask_aside(("SELECT pg_backend_pid()", ()), until) == [(link.backend,)] or link.identify()

    def _is_working(self, backend: int) -> bool:
        """A slow statement and a dead connection look alike, so a second connection asks which it is."""
        return bool(self._ask_aside((_IS_WORKING, (backend,)), self._allowance()))

    def _ask_aside(self, question: Statement, until: float) -> list[Row]:
        """Ask through a second connection. No rows if it has no answer by the monotonic time `until`."""
        with suppress(StoreError):
            if until > time.monotonic() and (connection := dialing.Dial(self._address).answer(until)):
                with closing(Pipeline(connection, lambda: until, lambda _: False)) as link:
                    return link.exchange([question])[0]
        return []
