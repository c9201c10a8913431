"""Finding one page of the tasks that match a filter, in a time that does not grow with the store.

Another index would slow down every task. So a search walks the index that suits its filter best, from a position, and
tests the rest of the filter on each row. After `MOST_SEARCHED` rows it stops, and says where it would go on.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ptaskd.model.task import ENDED, Reason, State
from ptaskd.store import reasons
from ptaskd.store.selection import WILDCARD, matches_name
from ptaskd.store.transaction import Transaction

MOST_SEARCHED = 100_000
MOST_COUNTED = 10_000
_MOST_GLOB_CANDIDATES = 5000

Position = tuple[int, int]
"""A place in a list: the `ending` of a task if the list is in that order and otherwise 0, and then its id."""


class TaskFilter(NamedTuple):
    state: State | None = None
    queue: str | None = None
    name: str | None = None
    """An exact name or a glob."""
    reason: Reason | None = None
    exit_code: int | None = None
    signal: int | None = None
    host: str | None = None
    parent: int | None = None
    """Only the tasks that run after this one."""
    child: int | None = None
    """Only the tasks that this one runs after."""

    @property
    def implied_state(self) -> State | None:
        return self.state or (State.FAILED if self.reason else None)

    @property
    def has_glob(self) -> bool:
        return bool(self.name and WILDCARD.search(self.name))

    @property
    def is_by_ending(self) -> bool:
        """Whether the list is in the order in which its tasks ended. Otherwise it is in the order of their ids."""
        has_better_index = self.parent or self.child or (self.name and not self.has_glob)
        return self.implied_state in ENDED and not has_better_index


class Found(NamedTuple):
    positions: list[Position]
    rest: Position | None
    """The position beyond which more tasks may match."""
    gave_up: bool
    """Whether it stopped searching before the page was full."""


class _Range(NamedTuple):
    """A stretch of one index. `order` names the columns of the index that `where` leaves open."""

    source: str
    where: str
    order: tuple[str, ...]
    parameters: tuple[object, ...] = ()


def find(transaction: Transaction, wanted: TaskFilter, count: int, start: Position | None, descending: bool) -> Found:
    """The first `count` matching tasks beyond `start`, in the order of the search."""
    ranges = list(_ranges(wanted, start, "<" if descending else ">"))
    condition, parameters = _condition(transaction, wanted)
    limit = max(count + 1, _MOST_GLOB_CANDIDATES if wanted.has_glob else 0)
    positions: list[Position] = []
    stops: list[Position] = []
    for each in ranges:
        order = ", ".join(f"{column} DESC" if descending else column for column in each.order)
        place = f"FROM {each.source} WHERE {each.where} ORDER BY {order}"
        key = f"{'ending' if wanted.is_by_ending else '0'} AS major, {each.order[-1]} AS minor"
        # Both engines pass on the rows of a subquery in its order. To ask for that again would make SQLite sort them.
        rows = transaction.rows(
            f"""SELECT major, minor, name FROM (SELECT {key}, name, {condition} AS is_wanted
                {place} LIMIT {MOST_SEARCHED:d}) AS searched WHERE is_wanted LIMIT {limit:d}""",
            *parameters,
            *each.parameters,
        )
        positions += [(major, minor) for major, minor, name in rows if matches_name(name, wanted.name)]
        if len(rows) < limit:
            rows = transaction.rows(f"SELECT {key} {place} LIMIT 1 OFFSET {MOST_SEARCHED - 1:d}", *each.parameters)
        stops += [(row[0], row[1]) for row in rows[-1:]]
    positions.sort(reverse=descending)
    stop = (max if descending else min)(stops, default=None)
    if stop is not None:
        positions = [each for each in positions if (each >= stop if descending else each <= stop)]
    if len(positions) > count:
        return Found(positions[:count], positions[count - 1], gave_up=False)
    return Found(positions, stop, gave_up=stop is not None and len(positions) < count)


def _ranges(wanted: TaskFilter, start: Position | None, beyond: str) -> Iterator[_Range]:
    """A range or a comparison of rows stands where `=` would let PostgreSQL walk the primary key instead."""
    ending, task = start or (0, 0)

    def past(columns: str, values: str) -> str:
        return f"({columns}) {beyond} ({values})" if start else "TRUE"

    state = wanted.implied_state
    if relative := wanted.parent or wanted.child:
        known, listed = ("parent", "child") if wanted.parent else ("child", "parent")
        where = f"{known} BETWEEN {relative:d} AND {relative:d} AND {past(listed, f'{task:d}')}"
        yield _Range(f"edges LEFT JOIN tasks ON id = {listed}", where, (known, listed))
    elif wanted.name and not wanted.has_glob:
        for each in [state] if state else State:
            where = f"name = ? AND state BETWEEN '{each}' AND '{each}' AND {past('id + 0', f'{task:d}')}"
            yield _Range("tasks", where, ("state", "id"), (wanted.name,))
    elif state:
        yield _Range("tasks", f"state = '{state}' AND {past('ending, id', f'{ending:d}, {task:d}')}", ("ending", "id"))
    else:
        yield _Range("tasks", past("id", f"{task:d}"), ("id",))


def _condition(transaction: Transaction, wanted: TaskFilter) -> tuple[str, list[object]]:
    """Of a glob it tests only the literal parts."""
    tests: dict[str, object] = {
        "state = ?": wanted.implied_state and wanted.implied_state.value,
        "queue = ?": wanted.queue,
        "host = ?": wanted.host,
        "exit_code = ?": wanted.exit_code,
        "signal = ?": wanted.signal,
        f"{reasons.of_task(transaction)} = ?": wanted.reason and wanted.reason.value,
    }
    if wanted.name:
        literals = (re.sub("[%_!]", r"!\g<0>", each) for each in WILDCARD.split(wanted.name))
        tests["name LIKE ? ESCAPE '!'"] = "%".join(literals)
    given = {test: value for test, value in tests.items() if value is not None}
    return f"({' AND '.join(['id IS NOT NULL', *given])})", list(given.values())


def count_relatives(transaction: Transaction, task: int) -> tuple[int, int]:
    """How many parents and how many children a task has. Counting ends just above `MOST_COUNTED`."""
    parents, children = (
        transaction.value(
            f"""SELECT count(*) FROM (SELECT 1 AS edge FROM edges WHERE {known} BETWEEN ? AND ?
                ORDER BY {known}, {listed} LIMIT {MOST_COUNTED + 1:d}) AS counted""",
            task,
            task,
        )
        for known, listed in (("child", "parent"), ("parent", "child"))
    )
    return parents, children


def count_open_parents(transaction: Transaction, ids: Sequence[int]) -> dict[int, int]:
    rows = transaction.rows_for_ids("SELECT id, unmet FROM tasks WHERE id IN {ids} ORDER BY id", ids)
    return dict(rows)
