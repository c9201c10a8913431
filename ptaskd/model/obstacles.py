"""What can keep a queued task from starting. `client.obstacles` finds these facts, and `report` words them."""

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


class LoadGateClosed(NamedTuple):
    """This host's load is too high, or its free memory too low."""

    explanation: str


class PruningBehind(NamedTuple):
    """Tasks have written faster than this host deletes old ones for `max_disk`."""


class PoolDown(NamedTuple):
    pass


class NoFreeWorker(NamedTuple):
    pass


Obstacle = (
    OpenParents | Delayed | QueuePaused | QueueFull | RateLimited | HostTooSmall | ResourcesHeld | ResourceReserved
    | LoadGateClosed | PruningBehind | PoolDown | NoFreeWorker
)  # fmt: skip
