"""Dependencies. Whatever a task's state, its `unmet` is the number of its parents that are open."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ptaskd.errors import NoSuchTask, UsageError
from ptaskd.store import records
from ptaskd.store.database import Database, Row, id_lists
from ptaskd.task import OPEN, UNSUCCESSFUL, State

Parents = dict[int, tuple[str, bool]]
"""By id: the parent's state, and whether it must succeed."""

PARENTS = "SELECT parent, (SELECT state FROM tasks WHERE id = parent), needs_success FROM edges WHERE child = ?"


def resolve(database: Database, options: Mapping[str, Any]) -> Parents:
    """The tasks that `after` and `after_any` stand for now."""
    parents: Parents = {}
    for key in ("after_any", "after"):
        for wanted in options.get(key, ()):
            parents |= {task: (state, key == "after") for task, state in _find(database, key, wanted)}
    return parents


def _find(database: Database, key: str, wanted: str | tuple[int, int]) -> list[Row]:
    if isinstance(wanted, str):
        found, what = records.named(database, wanted), f"named {wanted!r}"
    else:
        found = database.rows("SELECT id, state FROM tasks WHERE id BETWEEN ? AND ? ORDER BY id", *wanted)
        what = "-".join(map(str, sorted(set(wanted))))
    if not found:
        raise NoSuchTask(f"{key}: there is no task {what}; a task can only follow one that came before it")
    return found


def parents_of(database: Database, child: int) -> Parents:
    rows = database.rows(PARENTS, child)
    return {parent: (state, bool(needs_success)) for parent, state, needs_success in rows if state}


def unmet(parents: Parents) -> int:
    return sum(state in OPEN for state, _ in parents.values())


def fatal(parents: Parents) -> str | None:
    """Why a task with these parents cannot run, if it cannot."""
    for parent, (state, needs_success) in parents.items():
        if needs_success and state in UNSUCCESSFUL:
            return blame(parent, state)
    return None


def blame(parent: int, state: str) -> str:
    return f"it runs after task {parent}, which {'failed' if state == State.FAILED else 'was cancelled'}"


def link(database: Database, child: int, parents: Parents) -> None:
    edges = [(parent, child, int(needs_success)) for parent, (_, needs_success) in parents.items()]
    database.run_many("INSERT INTO edges (parent, child, needs_success) VALUES (?, ?, ?)", edges)
    database.run_many(
        "UPDATE tasks SET has_dependents = 1 WHERE id = ? AND has_dependents = 0", [(parent,) for parent in parents]
    )


def below(database: Database, tasks: Sequence[int]) -> dict[int, int]:
    """`tasks` and all that run after them, each with one of `tasks` that it is or follows."""
    found, unvisited = {task: task for task in tasks}, list(tasks)
    while unvisited:
        parent = unvisited.pop()
        for (child,) in database.rows("SELECT child FROM edges WHERE parent = ?", parent):
            if child not in found:
                found[child] = found[parent]
                unvisited.append(child)
    return found


def refuse_circles(database: Database, children: Sequence[int], parents: Parents) -> None:
    """Raise if one of `children` would wait for itself with these parents."""
    followers = below(database, children) if parents else {}
    if circle := followers.keys() & parents.keys():
        parent = min(circle)
        raise UsageError(f"task {followers[parent]} cannot run after task {parent}: it would wait for itself")


def relink(database: Database, child: int, parents: Parents) -> None:
    """Give a task other parents."""
    database.run("DELETE FROM edges WHERE child = ?", child)
    link(database, child, parents)


def shift_unmet(database: Database, parents: Sequence[int], change: int) -> None:
    """Tell the children that their parents have ended (-1) or are open again (+1).

    Each child is written once: a server would walk through all earlier versions of its row every time.
    """
    shift = "UPDATE tasks SET unmet = unmet + ?, ready_at = ? WHERE id"
    if len(parents) == 1:
        database.run(f"{shift} IN (SELECT child FROM edges WHERE parent = ?)", change, database.now, *parents)
    elif parents:
        statements = (f"SELECT child FROM edges WHERE parent IN {some}" for some in id_lists(parents))
        children = Counter(child for statement in statements for (child,) in database.rows(statement))
        database.run_many(f"{shift} = ?", [(change * times, database.now, child) for child, times in children.items()])
