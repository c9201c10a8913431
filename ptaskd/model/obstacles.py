"""What can keep a queued task from starting. The store finds these facts, and `report` words them."""

from typing import NamedTuple


class OpenParents(NamedTuple):
    ids: list[int]


class Delayed(NamedTuple):
    due_at: float
    seconds_left: float
    is_retry: bool


class QueuePaused(NamedTuple):
    queue: str


class QueueFull(NamedTuple):
    queue: str
    limit: int


class RateLimited(NamedTuple):
    queue: str
    spacing: float


class HostTooSmall(NamedTuple):
    host: str
    resource: str


class ResourcesHeld(NamedTuple):
    needs: dict[str, int]


class ResourceReserved(NamedTuple):
    resource: str
    task: int


Obstacle = (
    OpenParents | Delayed | QueuePaused | QueueFull | RateLimited | HostTooSmall | ResourcesHeld | ResourceReserved
)
