"""The sentences that say why a queued task is not running."""

from datetime import datetime

from ptaskd.model import obstacles
from ptaskd.model.units import show_duration

_MOST_NAMED = 8


def describe_obstacle(obstacle: obstacles.Obstacle) -> str:
    match obstacle:
        case obstacles.OpenParents([parent]):
            return f"it waits for task {parent}"
        case obstacles.OpenParents(ids):
            more = f" and {len(ids) - _MOST_NAMED} more" if len(ids) > _MOST_NAMED else ""
            return f"it waits for tasks {', '.join(map(str, ids[:_MOST_NAMED]))}{more}"
        case obstacles.Delayed(due_at, seconds_left, is_retry):
            when = f"{datetime.fromtimestamp(due_at):%Y-%m-%d %H:%M:%S}, in {show_duration(seconds_left)}"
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
