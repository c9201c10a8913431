"""Finding the tasks that a selection or a name stands for, and reading them as Task objects."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import lru_cache
from json import loads

from ptaskd.errors import NoSuchTask
from ptaskd.store.database import Database, Row, id_lists
from ptaskd.store.lanes import parse_needs
from ptaskd.store.schema import NAME, STATE
from ptaskd.task import OPEN, Reason, Selection, State, Task, decode_command

_COLUMNS = """id, name, queue, kind, command, options, priority, needs, state, reason, error, exit_code, signal,
              attempts, worker, host, submitted_at, started_at, finished_at"""
_NAMES = """
    WITH RECURSIVE names (found) AS (
        SELECT (SELECT name FROM tasks WHERE name BETWEEN ? AND ? ORDER BY name LIMIT 1)
        UNION ALL
        SELECT (SELECT name FROM tasks WHERE name > found AND name <= ? ORDER BY name LIMIT 1)
        FROM names WHERE found IS NOT NULL)
    SELECT found FROM names WHERE found IS NOT NULL"""
"""It skips from name to name, however many tasks have had each."""
_WITH_NAME = "SELECT id, state FROM tasks WHERE name = ? AND state = ? ORDER BY id DESC"
_BEARERS = {state.value: _WITH_NAME if state in OPEN else f"{_WITH_NAME} LIMIT 1" for state in State}
_LAST_CHARACTER = "\U0010ffff"


def select(database: Database, selection: Selection) -> list[int]:
    """The ids that match, in order. An id that is named and unknown is an error; a range may have gaps."""
    if selection.nothing:
        return []
    places = [f"id IN {some}" for some in id_lists(selection.ids)]
    known = {task for place in places for (task,) in database.rows(f"SELECT id FROM tasks WHERE {place} ORDER BY id")}
    if unknown := sorted(set(selection.ids) - known):
        raise NoSuchTask(f"there is no task {unknown[0]}; 'ptaskd list --all' shows the ids")
    for first, last in selection.ranges:
        places.append(f"id BETWEEN {first:d} AND {last:d}")
        if not database.rows(f"SELECT id FROM tasks WHERE {places[-1]} ORDER BY id LIMIT 1"):
            raise NoSuchTask(f"there is no task from {first} to {last}; 'ptaskd list --all' shows the ids")
    conditions, parameters = _conditions(database, selection)
    found = {
        task
        for where in [f"{place}{conditions} ORDER BY id" for place in places] or [f"TRUE{conditions}"]
        for task, name in database.rows(f"SELECT id, name FROM tasks WHERE {where}", *parameters)
        if selection.name is None or _matches(name, selection.name)
    }
    return sorted(found)


def _conditions(database: Database, selection: Selection) -> tuple[str, list[object]]:
    """Tasks are found by id, or else by the start of their name, or else by state."""
    by_id = bool(selection.ids or selection.ranges)
    by_name = not by_id and bool(_name_bounds(selection.name or "")[0])
    state, name = STATE if by_id or by_name else "state", "name" if by_name else NAME
    conditions: dict[str, Sequence[object]] = {}
    if selection.states:
        conditions[f"{state} IN ({', '.join(repr(State(each).value) for each in selection.states)})"] = ()
    if selection.queue is not None:
        conditions["queue = ?"] = [selection.queue]
    if selection.name is not None:
        conditions[f"{name} BETWEEN ? AND ?"] = _name_bounds(selection.name)
    if selection.older_than is not None:
        conditions["finished_at <= ?"] = [database.now - selection.older_than]
    return "".join(f" AND {each}" for each in conditions), [one for each in conditions.values() for one in each]


def named(database: Database, glob: str) -> list[Row]:
    """For each name that matches, its open tasks or, if none, its latest, as (id, state)."""
    found, (first, last) = [], _name_bounds(glob)
    names = [glob] if first == glob else [name for (name,) in database.rows(_NAMES, first, last, last)]
    for name in (name for name in names if _matches(name, glob)):
        for state, statement in _BEARERS.items():
            database.foresee(statement, name, state)
        bearers = [row for state, statement in _BEARERS.items() for row in database.rows(statement, name, state)]
        found += [row for row in bearers if row[1] in OPEN] or sorted(bearers)[-1:]
    return found


def _name_bounds(glob: str) -> tuple[str, str]:
    literal = re.split(r"[*?\[]", glob)[0]
    return literal, literal if literal == glob else literal + _LAST_CHARACTER


def _matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


def read(database: Database, ids: Sequence[int], directory: str) -> Iterator[Task]:
    """Those of `ids`, which are in order, that exist. No transaction is left open between two of them."""
    for some in id_lists(ids):
        with database.read():
            rows = database.rows(f"SELECT {_COLUMNS} FROM tasks WHERE id IN {some} ORDER BY id")
            edges = database.rows(f"SELECT child, parent FROM edges WHERE child IN {some} ORDER BY child, parent")
        parents = defaultdict(list)
        for child, parent in edges:
            parents[child].append(parent)
        yield from (_task(row, parents[row[0]], directory) for row in rows)


def _task(row: Row, parents: list[int], directory: str) -> Task:
    task, name, queue, kind, command, options, priority, needs, state, reason, error, *rest = row
    exit_code, signal, attempts, worker, host, submitted_at, started_at, finished_at = rest
    return Task(
        id=task,
        name=name,
        queue=queue,
        command=decode_command(kind, command),
        cwd=_cwd(options, directory),
        priority=priority,
        after=parents,
        resources=parse_needs(needs),
        state=State(state),
        reason=Reason(reason) if reason else None,
        error=error,
        exit_code=exit_code,
        signal=signal,
        attempts=attempts,
        worker=worker,
        host=host,
        submitted_at=datetime.fromtimestamp(submitted_at, UTC),
        started_at=moment(started_at),
        finished_at=moment(finished_at),
    )


@lru_cache(maxsize=1)
def _cwd(options: str, directory: str) -> str:
    cwd = loads(options).get("cwd")
    return os.path.join(directory, cwd) if cwd else directory


def moment(unix_time: float | None) -> datetime | None:
    return None if unix_time is None else datetime.fromtimestamp(unix_time, UTC)
