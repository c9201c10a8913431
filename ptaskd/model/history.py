"""What a pool has done over time, in the records that the dashboard draws. Times are by the store's clock."""

from typing import NamedTuple


class Window(NamedTuple):
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


class Throughput(NamedTuple):
    """How many of the stored tasks ended in `window`."""

    window: Window
    succeeded: int
    failed: int


class Cause(NamedTuple):
    """The failed tasks that share a reason, and an exit code or a signal."""

    reason: str
    exit_code: int | None
    signal: int | None
    tasks: int
    latest_task: int
    latest_at: float


class Span(NamedTuple):
    """One attempt, or several short ones that a worker made in a row. `task` is the lowest id among them.

    `outcome` is `running`, `succeeded` or `failed`. `busy` is the seconds that the attempts themselves took.
    """

    host: str
    worker: int
    outcome: str
    start: float
    end: float
    attempts: int
    busy: float
    task: int

    @property
    def share(self) -> float:
        """The part of its time that the attempts took."""
        return self.busy / (self.end - self.start) if self.end > self.start else 1.0


class Activity(NamedTuple):
    """The attempts in a window. Where the store has too many tasks to read at once, this says what was left out."""

    spans: list[Span]
    joined_below: float
    """Attempts of fewer seconds may share a span."""
    unread_before: float | None
    """The attempts that ended before this time are missing."""
    unread_after: float | None
    """The attempts that began in the window, and were still running at this later time, are missing."""
