"""Finding the tasks that a selection stands for, and reading them as Task objects."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import lru_cache
from json import loads

from ptaskd.errors import NoSuchTask
from ptaskd.model.task import Reason, Selection, State, Task, decode_command
from ptaskd.store import bulk, names
from ptaskd.store.database import Database, Row, id_lists
from ptaskd.store.lanes import parse_needs
from ptaskd.store.schema import NAME, STATE

_COLUMNS = """id, name, queue, kind, command, options, priority, needs, state, reason, error, exit_code, signal,
              attempts, worker, host, submitted_at, started_at, finished_at"""
_FIRST_IN_RANGE = "SELECT id FROM tasks WHERE id BETWEEN ? AND ? ORDER BY id LIMIT 1"


def select(database: Database, selection: Selection, among: Sequence[int] | None = None) -> list[int]:
    """The ids that match, in order. An id that is named and unknown is an error; a range may have gaps.

    With `among`, those ids stand in for the selection's ids and ranges, and need not exist.
    """
    if among is None:
        _refuse_unknown(database, selection)
        places = [f"id IN {some}" for some in id_lists(selection.ids)]
        places += [f"id BETWEEN {first:d} AND {last:d}" for first, last in selection.ranges]
    else:
        places = [f"id IN {some}" for some in id_lists(among)]
    if selection.nothing or (among is not None and not among):
        return []
    conditions, parameters = _conditions(database, selection, by_id=bool(places))
    wheres = [f"{place}{conditions} ORDER BY id" for place in places] or [f"TRUE{conditions}"]
    rows = bulk.rows_of_all(database, (f"SELECT id, name FROM tasks WHERE {where}" for where in wheres), *parameters)
    return sorted({task for task, name in rows if selection.name is None or _matches(name, selection.name)})


def _refuse_unknown(database: Database, selection: Selection) -> None:
    known = bulk.rows_for_ids(database, "SELECT id FROM tasks WHERE id IN {ids} ORDER BY id", selection.ids)
    if unknown := set(selection.ids) - {task for (task,) in known}:
        raise NoSuchTask(f"there is no task {min(unknown)}; 'ptaskd list --all' shows the ids")
    for (first, last), rows in bulk.rows_for_each(database, _FIRST_IN_RANGE, selection.ranges).items():
        if not rows:
            raise NoSuchTask(f"there is no task from {first} to {last}; 'ptaskd list --all' shows the ids")


def _conditions(database: Database, selection: Selection, by_id: bool) -> tuple[str, list[object]]:
    """Tasks are found by id, or else by the start of their name, or else by state."""
    by_name = not by_id and bool(names.bounds(selection.name or "")[0])
    state, name = STATE if by_id or by_name else "state", "name" if by_name else NAME
    conditions: dict[str, Sequence[object]] = {}
    if selection.states:
        conditions[f"{state} IN ({', '.join(repr(State(each).value) for each in selection.states)})"] = ()
    if selection.queue is not None:
        conditions["queue = ?"] = [selection.queue]
    if selection.name is not None:
        conditions[f"{name} BETWEEN ? AND ?"] = names.bounds(selection.name)
    if selection.older_than is not None:
        conditions["finished_at <= ?"] = [database.now - selection.older_than]
    return "".join(f" AND {each}" for each in conditions), [one for each in conditions.values() for one in each]


def _matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


def read(database: Database, ids: Sequence[int], directory: str) -> Iterator[Task]:
    """Those of `ids`, which are in order, that exist. No transaction is left open between two of them."""
    for some in id_lists(ids):
        edges_query = f"SELECT child, parent FROM edges WHERE child IN {some} ORDER BY child, parent"
        with database.read():
            database.foresee(edges_query)
            rows = database.rows(f"SELECT {_COLUMNS} FROM tasks WHERE id IN {some} ORDER BY id")
            edges = database.rows(edges_query)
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
