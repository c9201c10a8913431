"""Why a queued task is not running, in words."""

from datetime import datetime

from ptaskd.config.settings import Settings
from ptaskd.model import schedule
from ptaskd.model.task import OPEN, Task
from ptaskd.model.units import show_duration
from ptaskd.store import dependencies
from ptaskd.store.attempts import Attempts
from ptaskd.store.database import Database
from ptaskd.store.transaction import Transaction

_MOST_NAMED = 8


def obstacles(database: Database, settings: Settings, attempts: Attempts, task: Task) -> list[str]:
    """Everything in the store that holds `task` back. Empty if it only waits for a worker."""
    with database.read() as transaction:
        found = [_parents(transaction, task), _time(transaction, task), _queue(transaction, task)]
        if task.resources:
            found.append(_resources(transaction, settings, attempts, task))
    return [each for each in found if each]


def _parents(transaction: Transaction, task: Task) -> str | None:
    parents = dependencies.parents_of(transaction, [task.id])[task.id]
    waited = sorted(parent for parent, (state, _) in parents.items() if state in OPEN)
    if not waited:
        return None
    more = f" and {len(waited) - _MOST_NAMED} more" if len(waited) > _MOST_NAMED else ""
    return f"it waits for task{'s' * (len(waited) > 1)} {', '.join(map(str, waited[:_MOST_NAMED]))}{more}"


def _time(transaction: Transaction, task: Task) -> str | None:
    due_at, failures = (transaction.rows("SELECT due_at, failures FROM tasks WHERE id = ?", task.id) or [(0, 0)])[0]
    if not due_at or due_at <= transaction.now:
        return None
    when = f"{datetime.fromtimestamp(due_at):%Y-%m-%d %H:%M:%S}, in {show_duration(due_at - transaction.now)}"
    return f"its retry is delayed until {when}" if failures else f"it is delayed until {when}"


def _queue(transaction: Transaction, task: Task) -> str | None:
    [(paused, limit, spacing, last_start)] = transaction.rows(
        "SELECT paused, most_running, spacing, last_start FROM queues WHERE name = ?", task.queue
    )
    throttle = schedule.Throttle(bool(paused), transaction.counter(task.queue, "running"), limit, spacing, last_start)
    match throttle.obstacle(transaction.now):
        case "pause":
            return f"queue {task.queue} is paused"
        case "limit":
            return f"queue {task.queue} is at its limit of {limit} at once"
        case "rate":
            return f"the rate of queue {task.queue} allows one start every {show_duration(spacing)}"
    return None


def _resources(transaction: Transaction, settings: Settings, attempts: Attempts, task: Task) -> str | None:
    needs, resources = task.resources, settings.resources
    if missing := schedule.beyond(needs, resources):
        return f"it needs more of the resource {missing[0]} than host {settings.host} has"
    held = schedule.holdings(attempts.held(transaction))
    if short := [name for name, count in needs.items() if not schedule.grant({name: count}, resources, held)]:
        return f"it waits for the resource {', '.join(f'{name}={needs[name]}' for name in short)}"
    for head in attempts.lanes.heads(transaction):
        ahead = (-head.priority, head.id) < (-task.priority, task.id) and not head.throttle.obstacle(transaction.now)
        if ahead and (both := needs.keys() & head.needs.keys()) and not schedule.beyond(head.needs, resources):
            return f"the resource {min(both)} goes to task {head.id} first"
    return None
