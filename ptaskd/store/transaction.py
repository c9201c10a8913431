"""A transaction: its statements, its changes to the counters, and whom it wakes.

One writer at a time holds the store's lock, so a writing transaction sees no change but its own.
The statements of the store are therefore the same for every engine, and none of them has a race.
"""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from enum import IntEnum, auto
from functools import cache
from typing import Any, TypeVar

from ptaskd.store.schema import APPLIED

Row = tuple[Any, ...]
POOL = ""
"""Stands for the queue in counters that belong to no queue."""

_IDS_PER_STATEMENT = 500
_COUNTERS_PER_STATEMENT = 16
_Parameters = TypeVar("_Parameters", bound=tuple[Hashable, ...])


class Access(IntEnum):
    """What a transaction may do. Each level includes those before it."""

    READ = auto()
    UNLOCKED_WRITE = auto()  # writes only rows that no other writer depends on, so it needs no lock on a server
    WRITE = auto()
    DURABLE_WRITE = auto()  # is on disk when it returns, and finds out what became of a commit whose reply was lost


class Undo(Exception):
    """Raised inside a transaction to roll it back."""


class Bookkeeping(str):
    """A write that changes no queued task and no queue. Answers that were prefetched about those outlive it."""


class Transaction(ABC):
    """Get one from `with database.write() as transaction:`, and use it only inside that block.

    Statements mark their parameters with `?`. Every failure is a StoreError.
    """

    def __init__(self, access: Access) -> None:
        self.access = access
        self.began = time.clock_gettime(time.CLOCK_BOOTTIME)
        """A boot time that is no later than the moment at which `now` was read."""
        self.clock_offset = 0.0
        """How far the store's clock is ahead of this host's. It is known once `now` has been read."""
        self.counter_changes = defaultdict[tuple[str, str], int](int)
        """By queue and name, what the commit will add to each counter."""
        self.wake_worker = False
        """Set it when this transaction leaves work that can be claimed."""
        self.work_left: bool | None = None
        """Whether a claim saw more work. It overrules `wake_worker` on this host, but not on others."""
        self.wake_supervisor = False
        """Set it when this transaction leaves a timer, a cancel request or a hook event."""
        self.wake_callers = False
        """Set it when this transaction may have started or ended a task that calls a Python function."""
        self.known_migrations = 0
        """The store has had at least so many. None is ever undone, so the Database carries this over each commit."""
        self._commit_callbacks: list[Callable[[], object]] = []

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

    def prefetch(self, statement: str, *parameters: object) -> None:  # noqa: B027 (an engine may ignore the hint)
        """Announce a query, so that it can share a round trip with another. A later write discards the answer."""

    def on_commit(self, callback: Callable[[], object]) -> None:
        """Call `callback` once the commit has succeeded, and never after a rollback. It must not use the store.

        On SQLite the store's lock is still held then, and a durable write has not been synced yet.
        """
        self._commit_callbacks.append(callback)

    def value(self, statement: str, *parameters: object) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(statement, *parameters)
        return rows[0][0] if rows else None

    def has_migration(self, number: int) -> bool:
        if self.known_migrations < number:
            self.known_migrations = int(self.value(APPLIED))
        return self.known_migrations >= number

    def count(self, queue: str, name: str, change: int = 1) -> None:
        self.counter_changes[queue, name] += change

    def counter(self, queue: str, name: str) -> int:
        """The value of a counter, including this transaction's changes."""
        stored = self.value("SELECT value FROM counters WHERE queue = ? AND name = ?", queue, name)
        return int(stored or 0) + self.counter_changes.get((queue, name), 0)

    # Each of these takes one round trip. The holder of the lock must never wait for a server once for each task.

    def rows_for_each(self, statement: str, parameters: Iterable[_Parameters]) -> dict[_Parameters, list[Row]]:
        """The rows that `statement` gives for each tuple of parameters."""
        distinct = dict.fromkeys(parameters)
        for each in distinct:
            self.prefetch(statement, *each)
        return {each: self.rows(statement, *each) for each in distinct}

    def rows_of_all(self, statements: Iterable[str], *parameters: object) -> list[Row]:
        """The rows of several statements that take the same parameters, one after another."""
        distinct = dict.fromkeys(statements)
        for statement in distinct:
            self.prefetch(statement, *parameters)
        return [row for statement in distinct for row in self.rows(statement, *parameters)]

    def rows_for_ids(self, statement: str, ids: Sequence[int]) -> list[Row]:
        """The rows of `statement`, in which `{ids}` stands for a list of any number of ids."""
        return self.rows_of_all(statement.replace("{ids}", some) for some in id_lists(ids))

    def run_for_ids(self, statement: str, ids: Sequence[int]) -> None:
        for some in id_lists(ids):
            self.run(statement.replace("{ids}", some))

    def ids_where(self, condition: str, ids: Sequence[int]) -> list[int]:
        """Those of `ids` whose task is stored and meets `condition`, in order."""
        rows = self.rows_for_ids(f"SELECT id FROM tasks WHERE id IN {{ids}} AND {condition} ORDER BY id", ids)
        return sorted(task for (task,) in rows)

    # The Database calls the rest, as the outermost block ends.

    def prepare_commit(self) -> None:
        """Write the counters. The wake-ups are sent after this, and then comes the commit."""
        changes = [(queue, name, change) for (queue, name), change in self.counter_changes.items() if change]
        for start in range(0, len(changes), _COUNTERS_PER_STATEMENT):
            some = changes[start : start + _COUNTERS_PER_STATEMENT]
            self.run(_add_to_counters(len(some)), *[value for row in some for value in row])

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def rollback(self) -> None:
        """End the transaction, whatever state it is in. This never fails."""

    def _run_commit_callbacks(self) -> None:
        """A callback may refer to this transaction. If it were kept, that cycle would hold on to all that was read."""
        callbacks, self._commit_callbacks = self._commit_callbacks, []
        for callback in callbacks:
            callback()


@cache
def _add_to_counters(count: int) -> str:
    return f"""INSERT INTO counters (queue, name, value) VALUES {", ".join(["(?, ?, ?)"] * count)}
               ON CONFLICT (queue, name) DO UPDATE SET value = counters.value + excluded.value"""


def id_lists(ids: Sequence[int]) -> Iterator[str]:
    """`ids` as SQL lists, such as `(1, 2, 3)`, each of a size that suits one statement."""
    for start in range(0, len(ids), _IDS_PER_STATEMENT):
        some = tuple(ids[start : start + _IDS_PER_STATEMENT])
        yield f"({', '.join(['%d'] * len(some))})" % some
