"""How much room the store takes, for `max_disk`. It only reads.

SQLite knows how many of its pages are in use. The files of PostgreSQL say nothing of the kind, since they keep the
room of deleted rows. There the size is that of the rows' content, added up for each thousand ids, and a thousand is
added up again only when it has changed.
"""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ptaskd.config.paths import Paths
from ptaskd.model.task import ENDED, State
from ptaskd.store.database import Database
from ptaskd.store.schema import ENDING, LONGEST_USE
from ptaskd.store.transaction import POOL, Transaction

_ROW_OVERHEAD = 300
"""The bytes that count for the other columns and the indexes of each task and each attempt."""
_ROWS_OF_TASK = f"""{_ROW_OVERHEAD} + length(command) + length(options)
    + coalesce((SELECT sum({_ROW_OVERHEAD} + coalesce(length(stdout), 0) + coalesce(length(stderr), 0))
                FROM attempts AS attempt WHERE task = id), 0)
    + coalesce((SELECT sum(length(value)) FROM call_values WHERE task = id), 0)"""
_PAYLOADS_OF_TASK = f"""coalesce((SELECT sum(size) FROM blobs WHERE task = id), 0) + coalesce((
    SELECT sum((SELECT coalesce(length(content), (SELECT size FROM blobs WHERE blobs.name = blob))
                FROM payloads WHERE digest = used.digest) / (last - first + 1))
    FROM payload_uses AS used WHERE last >= id AND last < id + {LONGEST_USE} AND first <= id), 0)"""
_SIZES = f"SELECT id, CAST({_ROWS_OF_TASK} + {_PAYLOADS_OF_TASK} AS bigint) FROM tasks WHERE id IN {{ids}}"
_THOUSAND = f"SELECT count(*), CAST(sum({_ROWS_OF_TASK}) AS bigint) FROM tasks WHERE id >= ? AND id < ?"
_COUNT_OF_THOUSAND = "SELECT count(*) FROM tasks WHERE id >= ? AND id < ?"
_ENDED_SINCE = "SELECT DISTINCT id / 1000 FROM tasks WHERE state = ? AND ending > ?"
_TASKS = f"SELECT CAST(sum(value) AS bigint) FROM counters WHERE name IN {tuple(state.value for state in State)}"
_BLOBS = "SELECT CAST(sum(size) AS bigint) FROM blobs WHERE expires_at IS NULL"
_SMALL_PAYLOADS = "SELECT CAST(sum(length(content)) AS bigint) FROM payloads"
_THOUSANDS_PER_STEP = 8


class StoreSize(NamedTuple):
    """`used` includes the blobs. The rest can be given back without deleting anything."""

    used: int
    free_pages: int = 0
    write_ahead_log: int = 0


class _Thousand(NamedTuple):
    tasks: int
    size: int


class DiskUsage:
    def __init__(self, database: Database, paths: Paths) -> None:
        self._database = database
        self._paths = paths
        self._thousands: dict[int, _Thousand] = {}
        self._changed: set[int] = set()
        self._last_id = self._last_ending = self._last_pruned = 0

    def refresh(self) -> Iterator[None]:
        """Catch up with the store, in short steps. Exhaust this before `size`."""
        if not self._database.shared:
            return
        while self._measure_changed():
            yield
        # Nothing says which tasks were pruned, but the counts say how many. Most are near those pruned before.
        suspects = deque(sorted(self._thousands, key=lambda number: (number < self._last_pruned, number)))
        while suspects and self._find_pruned(suspects):
            yield

    def has_changed(self) -> bool:
        """Whether a shared store has had new or ended tasks since `refresh`. Other hosts do not tell of their work."""
        if not self._database.shared:
            return False
        with self._database.read() as transaction:
            return _progress(transaction) != (self._last_id, self._last_ending)

    def size(self) -> StoreSize:
        with self._database.read() as transaction:
            blobs = transaction.value(_BLOBS) or 0
            if self._database.shared:
                rows = sum(each.size for each in self._thousands.values())
                return StoreSize(rows + blobs + (transaction.value(_SMALL_PAYLOADS) or 0))
            page, pages, free = (
                transaction.value(f"PRAGMA {name}") for name in ("page_size", "page_count", "freelist_count")
            )
        log = 0
        with suppress(FileNotFoundError):
            log = os.path.getsize(f"{self._paths.database}-wal")
        return StoreSize((pages - free) * page + blobs, free * page, log)

    def of_tasks(self, ids: Sequence[int]) -> dict[int, int]:
        """About how many bytes of the store go with each task."""
        with self._database.read() as transaction:
            return dict(transaction.rows_for_ids(_SIZES, ids))

    def may_write(self, attempts: Sequence[tuple[int, str]]) -> set[tuple[int, str]]:
        """Those of `attempts`, each a task and a token, whose end the store does not have."""
        with self._database.read() as transaction:
            still_open = set(transaction.ids_where(f"{ENDING} = 0", sorted({task for task, _ in attempts})))
            ended = transaction.rows_for_ids("SELECT task, token FROM attempts WHERE task IN {ids}", sorted(still_open))
        return {(task, token) for task, token in attempts if task in still_open} - set(ended)

    def _measure_changed(self) -> bool:
        """Returns whether more thousands have changed."""
        with self._database.read() as transaction:
            if not self._changed:
                self._note_changes(transaction)
            self._measure(transaction, some := sorted(self._changed)[:_THOUSANDS_PER_STEP])
        self._changed.difference_update(some)
        return bool(self._changed)

    def _note_changes(self, transaction: Transaction) -> None:
        last_id, last_ending = _progress(transaction)
        if first_new := transaction.value("SELECT min(id) FROM tasks WHERE id > ?", self._last_id):
            self._changed.update(range(first_new // 1000, last_id // 1000 + 1))
        if self._last_id and last_ending > self._last_ending:
            found = transaction.rows_for_each(_ENDED_SINCE, [(state.value, self._last_ending) for state in ENDED])
            self._changed.update(number for rows in found.values() for (number,) in rows)
        self._last_id, self._last_ending = last_id, last_ending

    def _find_pruned(self, suspects: deque[int]) -> bool:
        """Look at the first few suspects. Returns False if no task is missing any more."""
        with self._database.read() as transaction:
            newer = transaction.value("SELECT count(*) FROM tasks WHERE id > ?", self._last_id)
            if sum(each.tasks for each in self._thousands.values()) + newer <= (transaction.value(_TASKS) or 0):
                return False
            some = [suspects.popleft() for _ in range(min(_THOUSANDS_PER_STEP, len(suspects)))]
            counts = transaction.rows_for_each(_COUNT_OF_THOUSAND, map(self._bounds, some))
            shrunk = [each for each in some if counts[self._bounds(each)][0][0] != self._thousands[each].tasks]
            self._measure(transaction, shrunk)
        self._last_pruned = min(shrunk, default=self._last_pruned)
        return True

    def _measure(self, transaction: Transaction, numbers: Sequence[int]) -> None:
        found = transaction.rows_for_each(_THOUSAND, map(self._bounds, numbers))
        for number in numbers:
            [(tasks, size)] = found[self._bounds(number)]
            if tasks:
                self._thousands[number] = _Thousand(tasks, size)
            else:
                self._thousands.pop(number, None)

    def _bounds(self, number: int) -> tuple[int, int]:
        return number * 1000, min(number * 1000 + 1000, self._last_id + 1)


def _progress(transaction: Transaction) -> tuple[int, int]:
    """The latest id and the latest ending."""
    return transaction.counter(POOL, "ids"), transaction.counter(POOL, "endings")
