"""What the store needs of a database engine, and the part of a transaction that all engines share.

Writers take turns: a writing transaction sees no change but its own. So the statements of the
store are the same for every engine, and none of them has a race to think about.
"""

import signal
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import cache
from typing import Any, Self

from ptaskd.config.paths import Paths
from ptaskd.ipc.wakeup import WakeupPipe

Row = tuple[Any, ...]
POOL = ""
"""Stands for the queue in counters that belong to no queue."""
ACTIVITY_INTERVAL = 0.4
"""A process that commits tells the supervisor at most this often, in seconds, so that it syncs."""

_CHUNK = 500
_SUSPENDING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


class Access(Enum):
    """What a transaction may do."""

    READ = auto()
    ASIDE = auto()  # write what no other writer depends on, without waiting for a turn
    WRITE = auto()
    DURABLE = auto()  # write for a user, who is told the truth about it whatever fails


class Database(ABC):
    """Use as `with database.read():` or `with database.write():`. An inner block joins the outer one.

    Statements mark their parameters with `?`. Every failure is a StoreError.
    """

    shared: bool
    """Whether pools on other hosts may use the same database."""

    def __init__(self, paths: Paths) -> None:
        self.pending = defaultdict[tuple[str, str], int](int)
        """The changes to counters that this transaction will commit."""
        self.wake_worker = False
        """Set it when this transaction leaves work that can be claimed."""
        self.work_left: bool | None = None
        """What a claim saw. It overrules `wake_worker` on this host, and means nothing to others."""
        self.wake_supervisor = False
        """Set it when this transaction leaves a timer, a cancel request or a hook to see to."""
        self.deadline: float | None = None
        """The monotonic time after which to wait no more for a server."""
        self.began = 0.0
        """Of a shared store: a boot time from just before the latest transaction read the clock."""
        self.foreseen: dict[tuple[str, Row], list[Row]] = {}
        """Answers that came ahead of their questions. Any write puts an empty one in its place."""
        self._worker_wakeup = WakeupPipe(paths.worker_wakeup)
        self._supervisor_wakeup = WakeupPipe(paths.supervisor_wakeup)
        self._reported_at = 0.0
        self._depth = 0
        self._blocked: set[signal.Signals] = set()
        self._mode = Access.READ

    @property
    @abstractmethod
    def now(self) -> float:
        """The Unix time of this transaction, by the one clock that all hosts share."""

    @abstractmethod
    def rows(self, statement: str, *parameters: object) -> list[Row]: ...

    @abstractmethod
    def run(self, statement: str, *parameters: object) -> None:
        """Run a statement that returns nothing. It may be sent late, but never out of order."""

    @abstractmethod
    def run_many(self, statement: str, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def _begin(self, access: Access) -> None: ...

    @abstractmethod
    def _commit(self) -> None: ...

    @abstractmethod
    def _rollback(self) -> None:
        """End the transaction, whatever state it is in. Never fails."""

    @abstractmethod
    def sync(self, idle: bool = False) -> None:
        """Put every commit so far beyond a power cut. With `idle`, also give back scratch space."""

    @abstractmethod
    def shrink(self) -> bool:
        """Give back some space of deleted rows, in one short turn. True if there is more."""

    def foresee(self, statement: str, *parameters: object) -> None:  # noqa: B027 (it is only a hint)
        """Say that this question is about to be asked, so that it can share a round trip with another."""

    def listen(self) -> int | None:
        """A descriptor that turns readable when another host has news. Each call clears it."""
        return None

    def close(self) -> None:
        self._worker_wakeup.close()
        self._supervisor_wakeup.close()

    def read(self) -> Self:
        self._mode = Access.READ
        return self

    def write(self, durable: bool = False) -> Self:
        self._mode = Access.DURABLE if durable else Access.WRITE
        return self

    def aside(self) -> Self:
        self._mode = Access.ASIDE
        return self

    def __enter__(self) -> None:
        if not self._depth:
            self._put_off_suspension()
            try:
                self._begin(self._mode)
            except BaseException:
                self._allow_suspension()
                raise
        self._depth += 1

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        try:
            if kind is None:
                self._add_up_counters()
                self._ring()
                self._commit()
            else:
                self._rollback()
        except BaseException:
            self._rollback()
            raise
        finally:
            self.pending.clear()
            self.wake_worker = self.wake_supervisor = False
            self.work_left = None
            self._allow_suspension()

    def value(self, statement: str, *parameters: object) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(statement, *parameters)
        return rows[0][0] if rows else None

    def count(self, queue: str, name: str, change: int = 1) -> None:
        self.pending[queue, name] += change

    def counter(self, queue: str, name: str) -> int:
        stored = self.value("SELECT value FROM counters WHERE queue = ? AND name = ?", queue, name)
        return int(stored or 0) + self.pending.get((queue, name), 0)

    def _put_off_suspension(self) -> None:
        """Ctrl-Z waits for the end of a write, or the whole pool would wait for `fg`."""
        if self._mode is not Access.READ:
            self._blocked = _SUSPENDING - signal.pthread_sigmask(signal.SIG_BLOCK, _SUSPENDING)

    def _allow_suspension(self) -> None:
        if blocked := self._blocked:
            self._blocked = set()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)

    def _add_up_counters(self) -> None:
        values: list[object] = []
        for (queue, name), change in self.pending.items():
            if change:
                values += queue, name, change
        for start in range(0, len(values), 48):
            some = values[start : start + 48]
            self.run(_add_to_counters(len(some) // 3), *some)

    def _ring(self) -> None:
        """Rings come before the commit, so that no crash falls between the two.

        Whoever wakes waits for its turn to write, and so sees the commit.
        """
        if self.wake_worker if self.work_left is None else self.work_left:
            self._worker_wakeup.wake()
        if self.wake_supervisor or (self.pending and time.monotonic() > self._reported_at + ACTIVITY_INTERVAL):
            self._reported_at = time.monotonic()
            self._supervisor_wakeup.wake()


@cache
def _add_to_counters(count: int) -> str:
    return f"""INSERT INTO counters (queue, name, value) VALUES {", ".join(["(?, ?, ?)"] * count)}
               ON CONFLICT (queue, name) DO UPDATE SET value = counters.value + excluded.value"""


def id_lists(ids: Sequence[int]) -> Iterator[str]:
    """`ids` as SQL lists, such as `(1, 2, 3)`, each of a size that suits one statement."""
    for start in range(0, len(ids), _CHUNK):
        yield f"({', '.join(format(each, 'd') for each in ids[start : start + _CHUNK])})"
