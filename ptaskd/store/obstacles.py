"""Finding what keeps queued tasks from starting, in a few statements for any number of them."""

from collections.abc import Iterator, Mapping, Sequence

from ptaskd.config.settings import Settings
from ptaskd.model import next_task
from ptaskd.model.obstacles import (
    Delayed,
    HostTooSmall,
    Obstacle,
    OpenParents,
    QueueFull,
    QueuePaused,
    RateLimited,
    ResourceReserved,
    ResourcesHeld,
)
from ptaskd.model.task import OPEN, Task
from ptaskd.store import dependencies
from ptaskd.store.attempts import Attempts
from ptaskd.store.database import Database
from ptaskd.store.transaction import Transaction

_TIMES = "SELECT id, due_at, failures FROM tasks WHERE id IN {ids} ORDER BY id"
_THROTTLE = """SELECT paused, (SELECT value FROM counters WHERE queue = queues.name AND counters.name = 'running'),
                      most_running, spacing, last_start FROM queues WHERE name = ?"""

_Found = Iterator[tuple[int, Obstacle]]


def obstacles(database: Database, settings: Settings, attempts: Attempts, task: Task) -> list[Obstacle]:
    with database.read() as transaction:
        return find_obstacles(transaction, settings, attempts, [task])[task.id]


def find_obstacles(
    transaction: Transaction, settings: Settings, attempts: Attempts, tasks: Sequence[Task]
) -> dict[int, list[Obstacle]]:
    """By id, everything in the store that holds each of `tasks` back. Empty for one that only waits for a worker."""
    found: dict[int, list[Obstacle]] = {task.id: [] for task in tasks}
    for task, obstacle in (
        *_parents(transaction, [task.id for task in tasks if task.after]),
        *_times(transaction, list(found)),
        *_queues(transaction, tasks),
        *_resources(transaction, settings, attempts, [task for task in tasks if task.resources]),
    ):
        found[task].append(obstacle)
    return found


def _parents(transaction: Transaction, ids: Sequence[int]) -> _Found:
    for task, parents in dependencies.parents_of(transaction, ids).items():
        if waited := sorted(parent for parent, (state, _) in parents.items() if state in OPEN):
            yield task, OpenParents(waited)


def _times(transaction: Transaction, ids: Sequence[int]) -> _Found:
    for task, due_at, failures in transaction.rows_for_ids(_TIMES, ids):
        if due_at and due_at > transaction.now:
            yield task, Delayed(due_at, due_at - transaction.now, is_retry=bool(failures))


def _queues(transaction: Transaction, tasks: Sequence[Task]) -> _Found:
    throttles = transaction.rows_for_each(_THROTTLE, ((task.queue,) for task in tasks))
    for task in tasks:
        [(paused, running, limit, spacing, last_start)] = throttles[(task.queue,)]
        match next_task.Throttle(bool(paused), running or 0, limit, spacing, last_start).obstacle(transaction.now):
            case "pause":
                yield task.id, QueuePaused(task.queue)
            case "limit":
                yield task.id, QueueFull(task.queue, limit)
            case "rate":
                yield task.id, RateLimited(task.queue, spacing)


def _resources(transaction: Transaction, settings: Settings, attempts: Attempts, tasks: Sequence[Task]) -> _Found:
    if not tasks:
        return
    resources, held = settings.resources, next_task.holdings(attempts.held(transaction))
    first_in_line = _first_in_line(attempts.lanes.heads(transaction), resources, transaction.now)
    for task in tasks:
        needs = task.resources
        if missing := next_task.beyond(needs, resources):
            yield task.id, HostTooSmall(settings.host, missing[0])
        elif short := [name for name, count in needs.items() if not next_task.grant({name: count}, resources, held)]:
            yield task.id, ResourcesHeld({name: needs[name] for name in short})
        elif ahead := [name for name in needs if _place(first_in_line.get(name, task)) < _place(task)]:
            yield task.id, ResourceReserved(min(ahead), first_in_line[min(ahead)].id)


def _first_in_line(
    heads: Sequence[next_task.Head], resources: Mapping[str, next_task.Resource], now: float
) -> dict[str, next_task.Head]:
    """By resource, the task that gets it next."""
    able = [head for head in heads if not head.throttle.obstacle(now) and not next_task.beyond(head.needs, resources)]
    return {name: head for head in sorted(able, key=_place, reverse=True) for name in head.needs}


def _place(task: next_task.Head | Task) -> tuple[int, int]:
    return -task.priority, task.id
