"""Finding one page of the tasks that match a filter, in a time that does not grow with the store.

Another index would slow down every task. So a search walks the index that suits its filter best, from a position, and
tests the rest of the filter on each row. After at most `MOST_SEARCHED` rows it stops, and says where it would go on.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ptaskd.model.task import ENDED, Reason, State
from ptaskd.store import Store, reasons
from ptaskd.store.selection import WILDCARD, matches_name, name_bounds
from ptaskd.store.transaction import Transaction

MOST_SEARCHED = 100_000
_MOST_LOOKED_UP = 25_000
"""The bound for a search through another index than that of ids, where each row may be on a page of its own."""
MOST_COUNTED = 10_000
_MOST_GLOB_CANDIDATES = 5000
_MOST_SORTED = 20_000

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


def find(store: Store, wanted: TaskFilter, count: int, start: Position | None, descending: bool) -> Found:
    """The first `count` matching tasks beyond `start`, in the order of the search."""
    limit = max(count + 1, _MOST_GLOB_CANDIDATES if wanted.has_glob else 0)
    with store.snapshot() as transaction:
        ranges = list(_ranges(store, wanted, start, "<" if descending else ">"))
        share = (MOST_SEARCHED if ranges[0].order == ("id",) else _MOST_LOOKED_UP) // len(ranges)
        searches = [_search(transaction, wanted, each, descending, share, limit) for each in ranges]
    positions = sorted((each for found, _ in searches for each in found), reverse=descending)
    stop = (max if descending else min)((stop for _, stop in searches if stop), default=None)
    if stop is not None:
        positions = [each for each in positions if (each >= stop if descending else each <= stop)]
    if len(positions) > count:
        return Found(positions[:count], positions[count - 1], gave_up=False)
    return Found(positions, stop, gave_up=stop is not None and len(positions) < count)


def _search(
    transaction: Transaction, wanted: TaskFilter, stretch: _Range, descending: bool, most_read: int, limit: int
) -> tuple[list[Position], Position | None]:
    """The matches in one range, and where the search stopped, unless that was the end of the range."""
    condition, parameters = _condition(transaction, wanted)
    order = ", ".join(f"{column} DESC" if descending else column for column in stretch.order)
    place = f"FROM {stretch.source} WHERE {stretch.where} ORDER BY {order}"
    key = f"{'ending' if wanted.is_by_ending else '0'} AS major, {stretch.order[-1]} AS minor"
    # Both engines pass on the rows of a subquery in its order. To ask for that again would make SQLite sort them.
    rows = transaction.rows(
        f"""SELECT major, minor, name FROM (SELECT {key}, name, {condition} AS is_wanted
            {place} LIMIT {most_read:d}) AS searched WHERE is_wanted LIMIT {limit:d}""",
        *parameters,
        *stretch.parameters,
    )
    found = [(major, minor) for major, minor, name in rows if matches_name(name, wanted.name)]
    if len(rows) < limit:
        rows = transaction.rows(f"SELECT {key} {place} LIMIT 1 OFFSET {most_read - 1:d}", *stretch.parameters)
    return found, rows[-1][:2] if rows else None


def _ranges(store: Store, wanted: TaskFilter, start: Position | None, beyond: str) -> Iterator[_Range]:
    ending, task = start or (0, 0)

    def past(columns: str, values: str) -> str:
        return f"({columns}) {beyond} ({values})" if start else "TRUE"

    def within(column: str, value: str, id_column: str = "id") -> str:
        """The rows with this value whose id is past the start, in the form that the engine finds in the index.

        With `=`, PostgreSQL may walk the primary key instead. SQLite does not seek to an id in a comparison of rows.
        """
        if not store.is_shared:
            return f"{column} = {value} AND {past(id_column, f'{task:d}')}"
        if not start:
            return f"{column} BETWEEN {value} AND {value}"
        other_end = ">=" if beyond == "<" else "<="
        return f"{column} {other_end} {value} AND ({column}, {id_column}) {beyond} ({value}, {task:d})"

    state = wanted.implied_state
    if relative := wanted.parent or wanted.child:
        known, listed = ("parent", "child") if wanted.parent else ("child", "parent")
        yield _Range(f"edges LEFT JOIN tasks ON id = {listed}", within(known, f"{relative:d}", listed), (known, listed))
    elif wanted.name and not wanted.has_glob:
        for each in [state] if state else State:
            yield _Range("tasks", f"name = ? AND {within('state', repr(each.value))}", ("state", "id"), (wanted.name,))
    elif wanted.name and _has_rare_start(store, wanted.name):
        order = ("ending + 0", "id + 0") if wanted.is_by_ending else ("id + 0",)
        values = f"{ending:d}, {task:d}" if wanted.is_by_ending else f"{task:d}"
        where = f"name BETWEEN ? AND ? AND {past(', '.join(order), values)}"
        yield _Range("tasks", where, order, name_bounds(wanted.name))
    elif state:
        if start:
            yield _Range("tasks", f"state = '{state}' AND {within('ending', f'{ending:d}')}", ("ending", "id"))
        yield _Range("tasks", f"state = '{state}' AND {past('ending', f'{ending:d}')}", ("ending", "id"))
    else:
        yield _Range("tasks", past("id", f"{task:d}"), ("id",))


def _has_rare_start(store: Store, glob: str) -> bool:
    """Whether so few names begin as `glob` does that all their tasks can be read and sorted."""
    first, last = name_bounds(glob)
    beyond = f"SELECT 1 FROM tasks WHERE name BETWEEN ? AND ? ORDER BY name LIMIT 1 OFFSET {_MOST_SORTED:d}"
    with store.snapshot() as transaction:
        return bool(first) and not transaction.rows(beyond, first, last)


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
