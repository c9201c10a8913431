"""Lanes: ready tasks are indexed by queue and by which resources they need, so a claim never scans past blocked ones.

The amounts are no part of a lane. A head that is short of a resource reserves it, so nothing behind it could start.
The exception is a head that needs more than this host has: behind that, each distinct need has a head of its own.

No index orders the lanes by their heads, so with many lanes a connection remembers that order. A claim or a
cancel only moves a lane back in it. Until a task arrives or turns ready, it is therefore enough to read the
first few lanes again.
"""

from bisect import bisect_right, insort
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ptaskd.model.schedule import Head, Resource, Throttle, beyond
from ptaskd.model.task import Grants
from ptaskd.store.schema import READY
from ptaskd.store.transaction import POOL, Row, Transaction

Choice = tuple[Head, Grants]

_FEW_LANES = 16
"""Up to this many lanes, each claim reads them all."""
_LEAST_WINDOW = 4
_ORDER_LASTS = 1.0
"""Seconds. Earlier releases do not call `note_ready`, so what they make ready is seen this late at worst."""

_COLUMNS = """lane, needs, id, priority, queue, paused, most_running, spacing, last_start,
              (SELECT value FROM counters WHERE queue = task.queue AND name = 'running'),
              (SELECT value FROM counters WHERE queue = task.queue AND name = 'queued')"""
_QUEUE = "LEFT JOIN queues ON queues.name = task.queue"
_FIRST_IN_LANE = f"{READY} AND lane = ? ORDER BY priority DESC, id LIMIT 1"
_HEAD_OF_LANE = f"SELECT {_COLUMNS} FROM tasks AS task {_QUEUE} WHERE {_FIRST_IN_LANE}"
# It skips from each value of a column to the next.
_HEADS = f"""
    WITH RECURSIVE heads (head) AS (
        SELECT (SELECT id FROM tasks WHERE {READY} {{within}} AND {{column}} > ''
                ORDER BY {{column}}, priority DESC, id LIMIT 1)
        UNION ALL
        SELECT (SELECT id FROM tasks WHERE {READY} {{within}}
                AND {{column}} > (SELECT {{column}} FROM tasks WHERE id = head)
                ORDER BY {{column}}, priority DESC, id LIMIT 1)
        FROM heads WHERE head IS NOT NULL)
    SELECT {_COLUMNS} FROM (
        SELECT head AS id, (SELECT lane FROM tasks WHERE id = head) AS lane,
               (SELECT needs FROM tasks WHERE id = head) AS needs,
               (SELECT priority FROM tasks WHERE id = head) AS priority,
               (SELECT queue FROM tasks WHERE id = head) AS queue
        FROM heads WHERE head IS NOT NULL) AS task {_QUEUE}"""
_HEAD_OF_EACH_LANE = _HEADS.format(column="lane", within="")
_HEAD_OF_EACH_NEED = _HEADS.format(column="needs", within="AND lane = ?")
_TASK = "SELECT id, queue, attempts, coalesce(ready_at, submitted_at), kind, command, options, environment FROM tasks"
_FIRST_TASK = f"{_TASK} WHERE {_FIRST_IN_LANE}"
_READIED = "SELECT sum(value) FROM counters WHERE queue = '' AND name IN ('ids', 'readied')"


class _HeadRow(NamedTuple):
    lane: str
    needs: str | None
    id: int
    priority: int
    queue: str
    paused: int | None
    limit: int | None
    spacing: float | None
    last_start: float | None
    running: int | None
    queued: int | None


class _Place(NamedTuple):
    """A lane's place in the order of starts, going by its head."""

    negated_priority: int
    task: int
    lane: str


class ReadyTask(NamedTuple):
    id: int
    queue: str
    attempts: int
    ready_at: float
    kind: str
    command: bytes
    options: str
    environment: int | None


class Next(NamedTuple):
    """The task to start. `several` is false only if no second task can be ready."""

    head: Head
    grants: Grants
    several: bool
    task: ReadyTask


def columns(queue: str, needs: Mapping[str, int]) -> tuple[str, str | None]:
    """A task's `lane` and `needs`."""
    names = sorted(needs)
    return " ".join([queue, *names]), " ".join(f"{name}={needs[name]}" for name in names) or None


def parse_needs(column: str | None) -> dict[str, int]:
    return {name: int(count) for name, count in (pair.split("=") for pair in column.split())} if column else {}


def note_ready(transaction: Transaction) -> None:
    """Call it in each transaction that may make a stored task ready, or move a ready one forward."""
    transaction.counter_changes[POOL, "readied"] = 1


def head_of_each_lane(transaction: Transaction) -> list[tuple[str, str, int]]:
    """Each lane that has ready tasks, with its queue and its highest priority."""
    return [(row.lane, row.queue, row.priority) for row in map(_HeadRow._make, transaction.rows(_HEAD_OF_EACH_LANE))]


class Lanes:
    """The lanes as one connection, on a host with these resources, sees them."""

    def __init__(self, resources: Mapping[str, Resource], prefetches: bool) -> None:
        self._prefetches = prefetches
        self._resources = resources
        self._order: list[_Place] = []
        self._window = _LEAST_WINDOW
        """How many lanes at the start of the order to read again."""
        self._read_at = 0.0
        self._readied: int | None = None
        """What the store's count of arrivals and of `note_ready` was when the order was read."""

    def heads(self, transaction: Transaction) -> list[Head]:
        """Every task that could be next."""
        return [self._head(transaction, row) for row in self._expand(transaction, transaction.rows(_HEAD_OF_EACH_LANE))]

    def prefetch_heads(self, transaction: Transaction) -> None:
        transaction.prefetch(_HEAD_OF_EACH_LANE)

    def prefetch_next(self, transaction: Transaction) -> None:
        """Prepare for `next`, which then needs no round trip unless the lanes have changed."""
        if not self._prefetches:
            return
        if len(self._order) <= _FEW_LANES:
            self.prefetch_heads(transaction)
        else:
            transaction.prefetch(_READIED)
            for place in self._order[: self._window]:
                transaction.prefetch(_HEAD_OF_LANE, place.lane)
        for place in self._order[:_FEW_LANES]:
            transaction.prefetch(_FIRST_TASK, place.lane)

    def next(self, transaction: Transaction, choose: Callable[[list[Head]], Choice | None]) -> Next | None:
        """The task that `choose` takes. It must take the first, by priority and id, that can start."""
        self.prefetch_next(transaction)
        earlier_order, found = self._order, None
        if len(earlier_order) > _FEW_LANES:
            readied = self._count_readied(transaction)
            age = transaction.now - self._read_at
            if readied is not None and readied == self._readied and 0 <= age < _ORDER_LASTS:
                found = self._pick(transaction, self._read_window(transaction), choose, more=True)
        else:
            readied = None
        if found is None:
            found = self._pick(transaction, self._read_all(transaction, readied), choose, more=False)
        if found:  # the next claim may have to go as far, past blocked lanes and those that others have emptied
            passed = bisect_right(earlier_order, _Place(-found.head.priority, found.head.id, ""))
            self._window = _LEAST_WINDOW + max(2 * passed, self._window // 2 - _LEAST_WINDOW)
        return found

    def _count_readied(self, transaction: Transaction) -> int | None:
        """None if this transaction, which may yet be rolled back, adds to the count."""
        pending = transaction.counter_changes
        if pending.get((POOL, "ids")) or pending.get((POOL, "readied")):
            return None
        return int(transaction.value(_READIED) or 0)

    def _read_all(self, transaction: Transaction, readied: int | None) -> list[_HeadRow]:
        rows = transaction.rows(_HEAD_OF_EACH_LANE)
        self._order = sorted(_place(_HeadRow._make(row)) for row in rows)
        self._read_at, self._readied = transaction.now, readied
        return self._expand(transaction, rows)

    def _read_window(self, transaction: Transaction) -> list[_HeadRow]:
        """The heads of the first lanes, as far as no other lane can have one before them."""
        window, self._order = self._order[: self._window], self._order[self._window :]
        first_unread = self._order[0] if self._order else None
        answers = transaction.rows_for_each(_HEAD_OF_LANE, ((place.lane,) for place in window))
        rows = [row for answer in answers.values() for row in answer]
        for row in rows:
            insort(self._order, _place(_HeadRow._make(row)))
        return [row for row in self._expand(transaction, rows) if first_unread is None or _place(row) < first_unread]

    def _expand(self, transaction: Transaction, rows: list[Row]) -> list[_HeadRow]:
        """Put the head of each distinct need in the place of a head that needs more than this host has."""
        heads, too_large = [], []
        for row in map(_HeadRow._make, rows):
            needs = parse_needs(row.needs)
            if needs and beyond(needs, self._resources) and needs.keys() <= self._resources.keys():
                too_large.append((row.lane, row.lane))
            else:
                heads.append(row)
        if too_large:
            for answer in transaction.rows_for_each(_HEAD_OF_EACH_NEED, too_large).values():
                heads += map(_HeadRow._make, answer)
        return heads

    def _pick(
        self, transaction: Transaction, rows: list[_HeadRow], choose: Callable[[list[Head]], Choice | None], more: bool
    ) -> Next | None:
        if not (choice := choose([self._head(transaction, row) for row in rows])):
            return None
        head, grants = choice
        row = next(row for row in rows if row.id == head.id)
        [task] = map(ReadyTask._make, transaction.rows(_FIRST_TASK, row.lane))
        if task.id != head.id:  # the first of its lane is too large for this host
            [task] = map(ReadyTask._make, transaction.rows(f"{_TASK} WHERE id = ?", head.id))
        queued = (row.queued or 0) + transaction.counter_changes.get((row.queue, "queued"), 0)
        return Next(head, grants, more or len(rows) > 1 or queued > 1, task)

    def _head(self, transaction: Transaction, row: _HeadRow) -> Head:
        running = (row.running or 0) + transaction.counter_changes.get((row.queue, "running"), 0)
        throttle = Throttle(bool(row.paused), running, row.limit, row.spacing, row.last_start)
        return Head(row.id, row.priority, parse_needs(row.needs), throttle)


def _place(row: _HeadRow) -> _Place:
    return _Place(-row.priority, row.id, row.lane)
