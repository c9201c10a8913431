"""Lanes: ready tasks are indexed by queue and by which resources they need, so a claim never scans past blocked ones.

The amounts are no part of a lane. A head that is short of a resource reserves it, so nothing behind it could start.
The exception is a head that needs more than this host has: behind that, each distinct need has a head of its own.

No index orders the lanes by their heads, so with many lanes a connection remembers that order. A claim or a
cancel only moves a lane back in it. Until a task arrives or turns ready, it is therefore enough to read the
first few lanes again.
"""

from bisect import bisect_right, insort
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import islice
from math import inf
from typing import NamedTuple

from ptaskd.model.next_task import Head, Resource, Throttle, beyond, choose
from ptaskd.model.task import Grants
from ptaskd.store.schema import READY
from ptaskd.store.transaction import POOL, Row, Transaction

FENCE = "ptaskd>0.1"
"""A resource that no user can name. A task needs it only in the eyes of the first release, which so never runs it."""

_FEW_LANES = 16
"""Up to this many lanes, each claim reads them all."""
_LEAST_WINDOW = 4
_MOST_LANES_AT_ONCE = 8
"""One transaction takes tasks from this many lanes at most."""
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
_TASK = """SELECT id, priority, needs, queue, attempts, coalesce(ready_at, submitted_at), kind, command, options,
                  environment, has_dependents FROM tasks"""
_FIRST_TASKS = f"{_TASK} WHERE {READY} AND lane = ? ORDER BY priority DESC, id LIMIT ?"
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
    priority: int
    needs: str | None
    queue: str
    attempts: int
    ready_at: float
    kind: str
    command: bytes
    options: str
    environment: int | None
    has_dependents: bool


class Next(NamedTuple):
    """A task that can start once those before it have."""

    task: ReadyTask
    grants: Grants
    is_constrained: bool
    """Whether it needs a resource, or its queue has a limit or a rate."""
    has_rate: bool


def columns(queue: str, needs: Mapping[str, int], fenced: bool) -> tuple[str, str | None]:
    """A task's `lane` and `needs`."""
    if fenced:
        needs = {**needs, FENCE: 1}
    names = sorted(needs)
    return " ".join([queue, *names]), " ".join(f"{name}={needs[name]}" for name in names) or None


def parse_needs(column: str | None) -> dict[str, int]:
    if not column:
        return {}
    return {name: int(count) for name, count in (pair.split("=") for pair in column.split()) if name != FENCE}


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
        self._last_lanes_read: list[str] = []
        self._read_at = 0.0
        self.rate_wait: float | None = None
        """After `upcoming`: the seconds until the rate of a queue with ready tasks allows a start."""
        self.has_more = False
        """After `upcoming`: false only if no other task can be ready."""
        self._readied: int | None = None
        """What the store's count of arrivals and of `note_ready` was when the order was read."""

    def heads(self, transaction: Transaction) -> list[Head]:
        """Every task that could be next."""
        return [self._head(transaction, row) for row in self._expand(transaction, transaction.rows(_HEAD_OF_EACH_LANE))]

    def upcoming(self, transaction: Transaction, held: Callable[[], list[Grants]], count: int) -> list[Next]:
        """Up to `count` tasks in the order of their starts. `held` gives what the host's running tasks hold."""
        self.prefetch(transaction, count)
        earlier_order, held, found = self._order, cache(held), list[Next]()
        readied = self._count_readied(transaction) if len(earlier_order) > _FEW_LANES else None
        if readied is not None and readied == self._readied and 0 <= transaction.now - self._read_at < _ORDER_LASTS:
            rows, first_unread = self._read_window(transaction)
            found = list(islice(self._simulate(transaction, rows, first_unread, held, count), count))
            self.has_more = True
        if not found:
            rows = self._read_all(transaction, readied)
            found = list(islice(self._simulate(transaction, rows, None, held, count), count))
            queued = sum((row.queued or 0) + transaction.counter_changes.get((row.queue, "queued"), 0) for row in rows)
            self.has_more = bool(found) and max(queued, len(rows)) > len(found)
        if found:  # the next claim may have to go as far, past blocked lanes and those that others have emptied
            passed = bisect_right(earlier_order, _Place(-found[-1].task.priority, found[-1].task.id, ""))
            self._window = _LEAST_WINDOW + max(2 * passed, self._window // 2 - _LEAST_WINDOW)
        return found

    def prefetch(self, transaction: Transaction, count: int) -> None:
        """With this, `upcoming` needs only one round trip, unless the lanes have changed."""
        if not self._prefetches:
            return
        if len(self._order) <= _FEW_LANES:
            transaction.prefetch(_HEAD_OF_EACH_LANE)
        else:
            transaction.prefetch(_READIED)
            for place in self._order[: self._window]:
                transaction.prefetch(_HEAD_OF_LANE, place.lane)
        for lane in self._last_lanes_read:
            transaction.prefetch(_FIRST_TASKS, lane, count)

    def _simulate(
        self,
        transaction: Transaction,
        rows: list[_HeadRow],
        first_unread: _Place | None,
        held: Callable[[], list[Grants]],
        count: int,
    ) -> Iterator[Next]:
        """Choose again and again, as if each chosen task had started. It stops where it has read too little to know."""
        now, heads = transaction.now, {row: self._head(transaction, row) for row in rows}
        waits = [
            head.throttle.rate_allows_at(now) - now for head in heads.values() if head.throttle.obstacle(now) == "rate"
        ]
        self.rate_wait = min(waits, default=None)
        granted = list(held()) if self._resources and any(head.needs for head in heads.values()) else []
        tasks: dict[str, deque[ReadyTask]] = {}
        while choice := choose(heads.values(), self._resources, granted, now):
            head, grants = choice
            row = next(row for row, each in heads.items() if each is head)
            if not tasks:
                tasks = self._read_tasks(transaction, heads, row, count, now)
                if tasks[row.lane][0].id != head.id:  # the first of its lane is too large for this host
                    [task] = map(ReadyTask._make, transaction.rows(f"{_TASK} WHERE id = ?", head.id))
                    yield Next(task, grants, True, bool(head.throttle.spacing))
                    return
            lane = tasks.get(row.lane)
            if not lane or lane[0].id != head.id or (first_unread and _place_of(lane[0]) > first_unread[:2]):
                return
            throttle = head.throttle
            is_constrained = bool(head.needs or throttle.limit or throttle.spacing)
            yield Next(lane.popleft(), grants, is_constrained, bool(throttle.spacing))
            if is_constrained:
                granted.append(grants)
                started = throttle._replace(running=throttle.running + 1, last_start=now)
                heads |= {each: heads[each]._replace(throttle=started) for each in heads if each.queue == row.queue}
            else:  # nothing but another lane can come between this lane's tasks
                rivals = [
                    (-other.priority, other.id)
                    for other in heads.values()
                    if other is not head and not other.throttle.paused
                ]
                limit = min([*rivals, first_unread[:2] if first_unread else (inf, 0)])
                while lane and _place_of(lane[0]) < limit:
                    yield Next(lane.popleft(), grants, False, False)
            if not lane:
                del heads[row]
                continue
            heads[row] = heads[row]._replace(id=lane[0].id, priority=lane[0].priority, needs=parse_needs(lane[0].needs))
            if beyond(heads[row].needs, self._resources):
                return  # the tasks behind it may be small enough

    def _read_tasks(
        self, transaction: Transaction, heads: dict[_HeadRow, Head], chosen: _HeadRow, count: int, now: float
    ) -> dict[str, deque[ReadyTask]]:
        """The first `count` tasks of the chosen lane, and of the next few that are not held back."""
        following = sorted((row for row in heads if _place(row) > _place(chosen)), key=_place) if count > 1 else []
        others = [row.lane for row in following if not heads[row].throttle.obstacle(now)]
        self._last_lanes_read = lanes = list(dict.fromkeys([chosen.lane, *others]))[: min(count, _MOST_LANES_AT_ONCE)]
        answers = transaction.rows_for_each(_FIRST_TASKS, ((lane, count) for lane in lanes))
        return {lane: deque(map(ReadyTask._make, answers[lane, count])) for lane in lanes}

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

    def _read_window(self, transaction: Transaction) -> tuple[list[_HeadRow], _Place | None]:
        """The heads of the first lanes, as far as no other lane can have one before them, and where that is."""
        window, self._order = self._order[: self._window], self._order[self._window :]
        first_unread = self._order[0] if self._order else None
        answers = transaction.rows_for_each(_HEAD_OF_LANE, ((place.lane,) for place in window))
        rows = [row for answer in answers.values() for row in answer]
        for row in rows:
            insort(self._order, _place(_HeadRow._make(row)))
        heads = self._expand(transaction, rows)
        return [row for row in heads if first_unread is None or _place(row) < first_unread], first_unread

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

    def _head(self, transaction: Transaction, row: _HeadRow) -> Head:
        running = (row.running or 0) + transaction.counter_changes.get((row.queue, "running"), 0)
        throttle = Throttle(bool(row.paused), running, row.limit, row.spacing, row.last_start)
        return Head(row.id, row.priority, parse_needs(row.needs), throttle)


def _place(row: _HeadRow) -> _Place:
    return _Place(-row.priority, row.id, row.lane)


def _place_of(task: ReadyTask) -> tuple[float, int]:
    return -task.priority, task.id
