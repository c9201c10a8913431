"""Finding what keeps a queued task from starting."""

from ptaskd.config.settings import Settings
from ptaskd.model import schedule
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


def obstacles(database: Database, settings: Settings, attempts: Attempts, task: Task) -> list[Obstacle]:
    """Everything in the store that holds `task` back. Empty if it only waits for a worker."""
    with database.read() as transaction:
        found = [_parents(transaction, task), _time(transaction, task), _queue(transaction, task)]
        if task.resources:
            found.append(_resources(transaction, settings, attempts, task))
    return [each for each in found if each]


def _parents(transaction: Transaction, task: Task) -> Obstacle | None:
    parents = dependencies.parents_of(transaction, [task.id])[task.id]
    waited = sorted(parent for parent, (state, _) in parents.items() if state in OPEN)
    return OpenParents(waited) if waited else None


def _time(transaction: Transaction, task: Task) -> Obstacle | None:
    due_at, failures = (transaction.rows("SELECT due_at, failures FROM tasks WHERE id = ?", task.id) or [(0, 0)])[0]
    if not due_at or due_at <= transaction.now:
        return None
    return Delayed(due_at, due_at - transaction.now, is_retry=bool(failures))


def _queue(transaction: Transaction, task: Task) -> Obstacle | None:
    [(paused, limit, spacing, last_start)] = transaction.rows(
        "SELECT paused, most_running, spacing, last_start FROM queues WHERE name = ?", task.queue
    )
    throttle = schedule.Throttle(bool(paused), transaction.counter(task.queue, "running"), limit, spacing, last_start)
    match throttle.obstacle(transaction.now):
        case "pause":
            return QueuePaused(task.queue)
        case "limit":
            return QueueFull(task.queue, limit)
        case "rate":
            return RateLimited(task.queue, spacing)
    return None


def _resources(transaction: Transaction, settings: Settings, attempts: Attempts, task: Task) -> Obstacle | None:
    needs, resources = task.resources, settings.resources
    if missing := schedule.beyond(needs, resources):
        return HostTooSmall(settings.host, missing[0])
    held = schedule.holdings(attempts.held(transaction))
    if short := [name for name, count in needs.items() if not schedule.grant({name: count}, resources, held)]:
        return ResourcesHeld({name: needs[name] for name in short})
    for head in attempts.lanes.heads(transaction):
        ahead = (-head.priority, head.id) < (-task.priority, task.id) and not head.throttle.obstacle(transaction.now)
        if ahead and (both := needs.keys() & head.needs.keys()) and not schedule.beyond(head.needs, resources):
            return ResourceReserved(min(both), head.id)
    return None
