"""A pool as a whole, in the records that `status`, `top` and `metrics` show."""

from datetime import datetime
from typing import Any, NamedTuple

from ptaskd.model.health import Check, Health, Problem
from ptaskd.model.task import State, Task

BUCKETS = (0.001, 0.01, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 86400)
"""The upper bounds, in seconds, of the histograms of wait and run time. Stored counts depend on them."""


class Histogram(NamedTuple):
    """How many observations fell in each of BUCKETS and beyond the last, and their sum in seconds."""

    counts: list[int]
    total: float


class QueueStats(NamedTuple):
    """`counts` covers the tasks that are stored now. `ended` includes pruned and retried ones, so it never falls."""

    name: str
    paused: bool
    limit: int | None
    spacing: float | None
    counts: dict[State, int]
    ended: dict[State, int]
    oldest_ready: float
    wait: Histogram
    run: Histogram


class Host(NamedTuple):
    name: str
    alive: bool
    workers: int
    running: int


class WorkerStatus(NamedTuple):
    slot: int
    pid: int | None
    task: Task | None


class Holder(NamedTuple):
    """A running task's part of a resource: an `amount`, and for a resource of named items, which."""

    task: int
    amount: int
    items: list[str]


class ResourceStatus(NamedTuple):
    """A resource of this host. `capacity` is its amount, or its `items` times the tasks that may share each."""

    name: str
    capacity: int
    items: list[str]
    holders: list[Holder]

    @property
    def used(self) -> int:
        return sum(holder.amount for holder in self.holders)

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"used": self.used, "holders": [holder._asdict() for holder in self.holders]}


class Status(NamedTuple):
    """What comes from the store is None when that cannot be read: tasks, counts, pauses, hosts and resources."""

    supervisor_pid: int | None
    workers: list[WorkerStatus]
    workers_wanted: int | None
    fifo: str | None
    counts: dict[State, int] | None
    paused: list[str] | None
    hosts: list[Host] | None
    warnings: list[str]
    """The messages of the problems of `health`, and notes that are no problem."""
    health: Health
    out_of_reach: bool = False
    """The supervisor runs in another PID namespace or on another machine, so the PIDs are None."""
    resources: list[ResourceStatus] | None = None
    suspended: list[int] | None = None
    """The running tasks of all hosts that are suspended."""
    cgroup: list[str] | None = None
    """The controllers of the pool's delegated cgroup. None if it has none, and finds processes by the process tree."""

    @classmethod
    def without_pool(cls, warning: str) -> "Status":
        """The status of a directory that has no pool."""
        return cls(
            supervisor_pid=None,
            workers=[],
            workers_wanted=None,
            fifo=None,
            counts=None,
            paused=None,
            hosts=None,
            warnings=[warning],
            health=Health(False, [Problem(Check.SUPERVISOR, warning)]),
        )

    @property
    def running(self) -> bool:
        return self.supervisor_pid is not None or self.out_of_reach

    def to_json(self) -> dict[str, Any]:
        """The object that `status --json` prints."""
        workers = [
            {"index": slot, "pid": pid, "task_id": task.id if task else None} for slot, pid, task in self.workers
        ]
        hosts = None if self.hosts is None else [host._asdict() for host in self.hosts]
        counts = self.counts or dict.fromkeys(State)
        fields = {name: value for name, value in self._asdict().items() if name != "out_of_reach"}
        fields["resources"] = None if self.resources is None else [each.to_json() for each in self.resources]
        fields["health"] = self.health.to_json()
        return {"running": self.running, **fields, "workers": workers, "counts": counts, "hosts": hosts}


class Usage(NamedTuple):
    """What a worker's task takes now: `cpu` in cores, and resident `memory` in bytes."""

    cpu: float
    memory: int


class Snapshot(NamedTuple):
    """The data for one frame of `top`. `usage` is keyed by slot.

    `rates` has the tasks per second of each frame so far, with the newest last. `average_rate` is their recent average.
    """

    at: datetime
    directory: str
    status: Status
    usage: dict[int, Usage]
    queues: list[QueueStats]
    failures: list[Task]
    rates: list[float]
    average_rate: float
