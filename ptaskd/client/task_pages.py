"""A page of tasks and what each waits for, in a time that grows neither with the store nor with a task's size."""

import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from ptaskd.client.obstacles import read_obstacles
from ptaskd.client.session import Session
from ptaskd.model.obstacles import NoFreeWorker
from ptaskd.model.task import Reason, State, Task
from ptaskd.report.obstacles import describe_obstacle, name_obstacle
from ptaskd.report.text import plural
from ptaskd.store import task_pages
from ptaskd.store.task_pages import Position, TaskFilter

_MOST_PARENTS = 100
_LISTED_COMMAND = 1000
_FROM_ENV_KEY = re.compile(r"""(["']env["'])\s*:.*""", re.DOTALL)


class Wait(NamedTuple):
    """One thing that a queued task waits for."""

    brief: str
    sentence: str


class ListedTask(NamedTuple):
    task: Task
    """Its command may be cut, and `after` may lack parents."""
    waits: list[Wait]


class TaskPage(NamedTuple):
    tasks: list[ListedTask]
    previous: Position | None
    next: Position | None
    gave_up: bool


def read_page(
    session: Session, wanted: TaskFilter, count: int, after: Position | None = None, before: Position | None = None
) -> TaskPage:
    """Queued tasks and relatives come oldest first, and all others newest first."""
    newest_first = not (wanted.state is State.QUEUED or wanted.parent or wanted.child)
    with session.store.snapshot():
        found = task_pages.find(session.store, wanted, count, before or after, descending=newest_first != bool(before))
        positions = found.positions[::-1] if before else found.positions
        tasks = read_listed(session, [task for _, task in positions])
    if before:
        return TaskPage(tasks, found.rest, positions[-1] if positions else before, found.gave_up)
    return TaskPage(tasks, after and (positions[0] if positions else after), found.rest, found.gave_up)


def read_excerpts(session: Session, ids: Iterable[int]) -> dict[int, Task]:
    """By id, enough of each task to name it: its command may be cut, and `after` is empty."""
    return _read(session, sorted(set(ids)), _LISTED_COMMAND, most_parents=0)


def read_listed(session: Session, ids: list[int], longest_command: int = _LISTED_COMMAND) -> list[ListedTask]:
    """Those of `ids` that exist, in the same order. Where a task has many parents, they are counted and not named."""
    with session.store.snapshot() as transaction:
        tasks = _read(session, ids, longest_command, _MOST_PARENTS + 1)
        wide = {task.id: replace(task, after=[]) for task in tasks.values() if len(task.after) > _MOST_PARENTS}
        open_parents = task_pages.count_open_parents(transaction, list(wide))
        obstacles = read_obstacles(session, (tasks | wide).values())
    now, listed = datetime.now().astimezone(), []
    for task in (tasks[each] for each in ids if each in tasks):
        own, waits = obstacles.get(task.id, []), []
        if own and open_parents.get(task.id):
            parents = plural(open_parents[task.id], "task")
            waits.append(Wait(f"after {parents}", f"it waits for {parents}"))
            own = [each for each in own if not isinstance(each, NoFreeWorker)]
        waits += [Wait(name_obstacle(each, now), describe_obstacle(each)) for each in own]
        listed.append(ListedTask(task, waits))
    return listed


def _read(session: Session, ids: list[int], longest_command: int, most_parents: int) -> dict[int, Task]:
    tasks = session.store.queries.excerpts(ids, longest_command, most_parents)
    return {task.id: _without_environment(task) for task in tasks}


def _without_environment(task: Task) -> Task:
    """The command of a rejected JSON line is the whole line. It may not parse, so all after the key is left out."""
    if task.reason is Reason.REJECTED and isinstance(task.command, str):
        return replace(task, command=_FROM_ENV_KEY.sub(r"\1…", task.command))
    return task
