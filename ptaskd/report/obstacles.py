"""Why a queued task is not running: in a sentence for `show`, and in a word or two for `list`."""

from datetime import UTC, datetime

from ptaskd.model import obstacles
from ptaskd.model.units import show_duration, show_time
from ptaskd.report.text import brief_time

_MOST_NAMED = 8


def describe_obstacle(obstacle: obstacles.Obstacle) -> str:
    match obstacle:
        case obstacles.OpenParents([parent]):
            return f"it waits for task {parent}"
        case obstacles.OpenParents(ids):
            more = f" and {len(ids) - _MOST_NAMED} more" if len(ids) > _MOST_NAMED else ""
            return f"it waits for tasks {', '.join(map(str, ids[:_MOST_NAMED]))}{more}"
        case obstacles.Delayed(due_at, seconds_left, is_retry):
            when = f"{show_time(due_at)}, in {show_duration(seconds_left)}"
            return f"its retry is delayed until {when}" if is_retry else f"it is delayed until {when}"
        case obstacles.QueuePaused(queue):
            return f"queue {queue} is paused"
        case obstacles.QueueFull(queue, limit):
            return f"queue {queue} is at its limit of {limit} at once"
        case obstacles.RateLimited(queue, spacing):
            return f"the rate of queue {queue} allows one start every {show_duration(spacing)}"
        case obstacles.HostTooSmall(host, resource):
            return f"it needs more of the resource {resource} than host {host} has"
        case obstacles.ResourcesHeld(needs):
            return f"it waits for the resource {', '.join(f'{name}={count}' for name, count in needs.items())}"
        case obstacles.ResourceReserved(resource, task):
            return f"the resource {resource} goes to task {task} first"
        case obstacles.LoadGateClosed(explanation):
            return explanation
        case obstacles.PruningBehind():
            return "old tasks are being pruned, to stay under max_disk"
        case obstacles.PoolDown():
            return "the pool is not running"
        case obstacles.NoFreeWorker():
            return "it waits for a free worker"


def name_obstacle(obstacle: obstacles.Obstacle, now: datetime) -> str:
    match obstacle:
        case obstacles.OpenParents(ids):
            return f"after {ids[0]}" + (f" +{len(ids) - 1}" if len(ids) > 1 else "")
        case obstacles.Delayed(due_at, _, is_retry):
            return f"{'retry' if is_retry else 'at'} {brief_time(datetime.fromtimestamp(due_at, UTC), now)}"
        case obstacles.QueuePaused():
            return "paused"
        case obstacles.QueueFull():
            return "queue limit"
        case obstacles.RateLimited():
            return "queue rate"
        case obstacles.HostTooSmall(_, resource):
            return f"lacks {resource}"
        case obstacles.ResourcesHeld(needs):
            return f"needs {','.join(needs)}"
        case obstacles.ResourceReserved(resource, _):
            return f"needs {resource}"
        case obstacles.LoadGateClosed():
            return "load gate"
        case obstacles.PruningBehind():
            return "pruning"
        case obstacles.PoolDown():
            return "pool down"
        case obstacles.NoFreeWorker():
            return "workers busy"
