"""A process's line to PostgreSQL: a session that is set up on first use, and again after any failure."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from ptaskd.errors import StoreAway, StoreError
from ptaskd.store import dialing, tenancy
from ptaskd.store.database import Row
from ptaskd.store.link import Link, Statement

_LEAST_SILENCE = 2.0
_IS_WORKING = """SELECT 1 FROM pg_stat_activity
                 WHERE pid = ? AND state = 'active' AND wait_event_type IS DISTINCT FROM 'Client'"""


class Line:
    """No wait outlasts what `deadline` gives. With `patience`, redialing holds the caller no longer than that."""

    def __init__(self, url: str, lease: float, patience: float | None, deadline: Callable[[], float | None]) -> None:
        self.silence = max(lease / 6, _LEAST_SILENCE)
        """How long either end waits for the other before it takes it for gone."""
        self.tenancy = tenancy.NONE
        self.link: Link | None = None
        self._address = dialing.parse(url, self.silence)
        self._patience = patience
        self._deadline = deadline
        self._dial: dialing.Dial | None = None

    def connect(self) -> bool:
        """Make sure of a session. True if it is a new one."""
        if self.link and self.link.is_usable():
            return False
        self.hang_up()
        dial, deadline = self._dial or dialing.Dial(self._address), self._deadline()
        if self._patience is not None and self.tenancy is not tenancy.NONE:
            deadline = dial.began + self._patience
        self._dial = None
        if (connection := dial.answer(deadline)) is None:
            self._dial = dial
            raise dialing.away(dialing.NO_ANSWER)
        self.link = Link(connection, self._allowance, self._is_working)
        try:
            self.tenancy = tenancy.move_in(self.link, self.silence)
        except BaseException:
            self.hang_up()
            raise
        return True

    def send(self, batch: Sequence[Statement]) -> list[list[Row]]:
        """One round trip. If it is cut short, by the network or by a signal, the session is given up."""
        if self.link is None:
            raise dialing.away("the connection is lost")
        try:
            return self.link.exchange(batch)
        except BaseException as error:
            if isinstance(error, StoreAway) or not isinstance(error, StoreError):
                self.hang_up()
            raise

    def hang_up(self) -> None:
        if self.link:
            self.link.close()
            self.link = None

    def _allowance(self) -> float:
        return min(time.monotonic() + self.silence / 2, self._deadline() or float("inf"))

    def _is_working(self, backend: int) -> bool:
        """A slow statement and a dead connection look alike, so a second connection asks which it is."""
        if (until := self._allowance()) <= time.monotonic():
            return False
        with suppress(StoreError):
            if connection := dialing.Dial(self._address).answer(until):
                with closing(Link(connection, lambda: until, lambda _: False)) as link:
                    return bool(link.exchange([(_IS_WORKING, (backend,))])[0])
        return False
