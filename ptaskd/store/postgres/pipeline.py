"""The socket of one session. It sends a batch of statements in one round trip, and never waits for ever."""

import os
import re
import select
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from psycopg import OperationalError, pq
from psycopg.adapt import Transformer
from psycopg.pq.abc import PGconn, PGresult

from ptaskd.errors import StoreBusy, StoreError
from ptaskd.store.postgres import connect
from ptaskd.store.transaction import Row

Statement = tuple[str, Sequence[Any]]

_TUPLES, _SYNC, _FATAL = pq.ExecStatus.TUPLES_OK, pq.ExecStatus.PIPELINE_SYNC, pq.ExecStatus.FATAL_ERROR
_BINARY = pq.Format.BINARY
_ONE_OFF = re.compile(r"IN \(\d|BETWEEN \d|^\s*(CREATE|ALTER)|pg_backend_pid")
"""Statements that are not worth preparing, since they spell out ids or run once."""
_NO_FIRST_ANSWER = f"{connect.NO_ANSWER}; if it is a pooler, its pool_size may be too small for every worker"
TRANSACTION_MODE = (
    "the PostgreSQL store is behind a pooler in transaction mode, which shares sessions between its clients; "
    "use session mode (pool_mode = session in PgBouncer), or connect to the server itself"
)


class Pipeline:
    """After it has raised StoreAway, a pipeline cannot be used again.

    `reply_deadline` gives the monotonic time until which to wait for the server's next byte. When that has
    passed, `is_working`, given the server's process id, says whether to wait longer.
    """

    def __init__(
        self, connection: PGconn, reply_deadline: Callable[[], float], is_working: Callable[[int], bool]
    ) -> None:
        self._connection = connection
        connection.nonblocking = 1
        connection.enter_pipeline_mode()
        self.descriptor = connection.socket
        self.backend = connection.backend_pid
        """The server's process for this session. A pooler invents one, so `identify` asks for the true one."""
        self._has_answered = False
        self._reply_deadline = reply_deadline
        self._is_working = is_working
        self._owner = os.getpid()
        self._prepared: dict[str, bytes] = {}
        self._numbers = count()
        self._transformer = Transformer()

    def exchange(self, batch: Sequence[Statement]) -> list[list[Row]]:
        """The rows of each statement that returns rows. After one that fails, none is run."""
        known = len(self._prepared)
        try:
            for statement, parameters in batch:
                self._send(statement, parameters)
            self._connection.pipeline_sync()
            return self._receive()
        except OperationalError as error:
            raise connect.away(self._connection.error_message.decode(errors="replace") or error) from None
        except StoreError:
            while len(self._prepared) > known:  # the server may have skipped these
                self._prepared.popitem()
            raise

    def identify(self) -> bool:
        """Learn the true `backend`. Returns whether it differs from what was believed."""
        believed = self.backend
        [[(self.backend,)]] = self.exchange([("SELECT pg_backend_pid()", ())])
        return bool(self.backend != believed)

    def is_usable(self) -> bool:
        """False in a forked child, and once the server has hung up. Takes in what has arrived meanwhile."""
        with suppress(OperationalError):
            while self._owner == os.getpid():
                if not connect.wait_for(self.descriptor, select.POLLIN, 0):
                    return True
                self._connection.consume_input()
        return False

    def take_notifications(self) -> bool:
        """Whether another session's notification has been taken in since the last call."""
        return bool({each.be_pid for each in iter(self._connection.notifies, None)} - {self.backend})

    def close(self) -> None:
        """A forked child must not close the connection, since that would end its parent's session."""
        if self._owner == os.getpid():
            self._connection.finish()

    def _send(self, statement: str, parameters: Sequence[Any]) -> None:
        """Bytes travel as they are and all else as text, for the server to read as the type that it needs."""
        values = [each if each is None or type(each) is bytes else str(each).encode() for each in parameters]
        formats = [type(each) is bytes for each in parameters]
        if (name := self._prepared.get(statement)) is None:
            name = b"" if _ONE_OFF.search(statement) else b"s%d" % next(self._numbers)
            self._connection.send_prepare(name, _numbered(statement))
            if name:
                self._prepared[statement] = name
        self._connection.send_query_prepared(name, values, formats, _BINARY)

    def _receive(self) -> list[list[Row]]:
        connection, tables, failure = self._connection, [], None
        while connection.flush():
            self._read_input(select.POLLIN | select.POLLOUT)
        while True:
            while connection.is_busy():
                self._read_input(select.POLLIN)
            if (result := connection.get_result()) is None:
                if connection.status == pq.ConnStatus.BAD:
                    raise OperationalError("the connection is lost")
            elif (status := result.status) == _TUPLES:
                self._transformer.set_pgresult(result)
                tables.append(self._transformer.load_rows(0, result.ntuples, tuple))
            elif status == _FATAL:
                failure = _explain(result)
            elif status == _SYNC:
                break
        self._has_answered = True
        if failure:
            raise failure
        return tables

    def _read_input(self, events: int) -> None:
        while not connect.wait_for(self.descriptor, events, self._reply_deadline()):
            working = self._is_working(self.backend)
            if not working and not connect.wait_for(self.descriptor, events, 0):
                raise connect.away(connect.NO_ANSWER if self._has_answered else _NO_FIRST_ANSWER)
        self._connection.consume_input()


def _numbered(statement: str) -> bytes:
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", statement).encode()


def _explain(result: PGresult) -> StoreError:
    code, message = (
        (result.error_field(field) or b"").decode(errors="replace")
        for field in (pq.DiagnosticField.SQLSTATE, pq.DiagnosticField.MESSAGE_PRIMARY)
    )
    if code == "55P03":  # lock_not_available
        return StoreBusy("another process keeps the PostgreSQL store locked")
    if code in ("26000", "42P05"):  # a prepared statement is missing, or another client has made it
        return StoreError(f"{TRANSACTION_MODE} (the server says: {message})")
    if not code or code.startswith(("08", "57P", "25006", "25P03")):  # the session is over, or is on a standby
        return connect.away(message or result.error_message.decode(errors="replace"))
    remedy = {"53100": "make room on the server's disk", "42501": "grant that to the user in 'store'"}
    return StoreError(
        f"the PostgreSQL store says: {message}; {remedy.get(code, 'the log of the server has the details')}"
    )
