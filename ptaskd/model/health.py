"""Whether a pool can do its work, and the facts from which `report.health` decides that."""

from enum import StrEnum
from math import inf
from typing import Any, NamedTuple


class Check(StrEnum):
    """The kinds of problem. They are public, as `check` in JSON and as a label of a metric."""

    SUPERVISOR = "supervisor"
    WORKERS = "workers"
    DISPATCH = "dispatch"
    STORE = "store"
    DISK = "disk"
    INTAKE = "intake"
    HOOKS = "hooks"


class Problem(NamedTuple):
    """`message` is a sentence with the cause and the remedy. It may name paths and PIDs, but has no task's text."""

    check: Check
    message: str


class Health(NamedTuple):
    """A pool that is not `running` has a problem that says so."""

    running: bool
    problems: list[Problem]

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def state(self) -> str:
        return "ok" if self.ok else "failing" if self.running else "down"

    def to_json(self) -> dict[str, Any]:
        """The object that `health --json` prints."""
        problems = [{"check": str(check), "message": message} for check, message in self.problems]
        return {"ok": self.ok, "state": self.state, "problems": problems}


class Activity(NamedTuple):
    """A process as the kernel shows it. Two equal readings mean that it has not run in between."""

    pid: int
    name: str
    state: str
    """The letter that `ps` shows."""
    cpu_ticks: int
    switches: int

    @property
    def is_suspended(self) -> bool:
        return self.state == "T"

    @property
    def is_working(self) -> bool:
        """It runs, or waits for a CPU or a disk."""
        return self.state in "RD"


class WorkerFacts(NamedTuple):
    slot: int
    process: Activity | None
    """None if it is in another PID namespace."""
    is_idle: bool
    """It has neither an attempt nor an order to leave."""


class Startable(NamedTuple):
    """The task that a free worker of this host would start now, and the time since which it could have started."""

    task: int
    since: float


class Backlog(NamedTuple):
    """A spool that has whole lines from `position` on that are not tasks yet."""

    queue: str
    stream: str
    position: int
    written_at: float


class HookFacts(NamedTuple):
    """The oldest events that are due: when that was, for the pool's hook and for the tasks' own."""

    pool_due_at: float | None = None
    task_due_at: float | None = None
    most_failures: int = 0
    """How often the pool's hook has failed for one task that it has yet to get."""


class StoreFacts(NamedTuple):
    """Its times are by the store's clock, which stood at `now`."""

    now: float
    has_live_host: bool = False
    """Read only where no pool runs."""
    startable: Startable | None = None
    backlogs: tuple[Backlog, ...] = ()
    hooks: HookFacts = HookFacts()
    idle_lock_holder: tuple[int, float] | None = None
    """A session of PostgreSQL that holds the store's lock and does nothing: its backend's PID, and since when."""


class Facts(NamedTuple):
    """One look at a pool. It takes no lock and asks no process, so nothing that is frozen can hold it up."""

    directory: str
    store: StoreFacts | str
    """The error, if the store cannot be read."""
    has_supervisor: bool = False
    is_observer: bool = False
    """The store is shared, and no pool has ever started in this directory."""
    is_batch: bool = False
    """The directory is the record of a batch or of an Executor."""
    supervisor: Activity | None = None
    has_unread_wakeups: bool = False
    trouble: str | None = None
    """The error that the supervisor keeps running into."""
    over_max_disk: str | None = None
    """Why pruning cannot bring the pool under `max_disk`."""
    is_changing: bool = False
    """The pool is starting or stopping, or is a batch. It may then lack workers, and start no task."""
    workers: tuple[WorkerFacts, ...] = ()
    workers_wanted: int = 0
    has_gates: bool = False
    is_gate_closed: bool = False
    seconds_since_dispatch: float = inf
    """Since any process of this host last tried a dispatch."""
    seconds_since_commit: float = inf
    """Since one last succeeded."""
    lock_holders: tuple[tuple[str, Activity], ...] = ()
    """Each lock that is held, by its path."""
    free_bytes: float = inf
    free_files: float = inf
    lost_fifos: tuple[str, ...] = ()
