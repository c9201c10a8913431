"""The interface of a source of a batch's tasks. lines.py, script.py and map_source.py implement it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from ptaskd.batch.console import Console
from ptaskd.batch.record import Record
from ptaskd.batch.resume import ResumeFilter
from ptaskd.errors import UsageError
from ptaskd.intake.drafts import Drafter
from ptaskd.model.task import DEFAULT_QUEUE, Draft

Enqueue = Callable[[list[Draft]], Sequence[int]]
"""Makes tasks of drafts, except those that `--resume` skips. Returns the ids of the new tasks."""

READ_AHEAD = 10_000
"""A source stops reading while this many tasks are queued, so an input of any length takes the same memory."""


class Source(ABC):
    """The foreground waits until one of `descriptors` is readable or `timeout` has passed, and then calls `read`."""

    done = False
    """Whether the source has given its last task."""
    error: str | None = None
    """What went wrong with the source itself. It makes the batch fail."""
    any_task_failed = False
    """The foreground sets this before it calls `tasks_ended`."""
    timeout: float | None = None
    process_groups: Collection[int] = ()
    """The process groups that `terminate` signals."""

    @abstractmethod
    def descriptors(self, queued: int) -> list[int]:
        """The descriptors to wait for, given the number of queued tasks."""

    @abstractmethod
    def read(self, readable: Collection[int], enqueue: Enqueue) -> None:
        """Pass on the tasks that have arrived, without blocking."""

    @abstractmethod
    def stop(self) -> None:
        """Give no more tasks."""

    def estimate_unread(self) -> int | None:
        """About how many tasks are still to come, or None if that is not known."""
        return 0 if self.done else None

    def tasks_ended(self, ids: Sequence[int]) -> None:  # noqa: B027
        """Called when tasks have ended and their output has been printed."""

    def terminate(self) -> None:  # noqa: B027
        """Send TERM to the source's processes. This is for when there is no supervisor to do so."""

    def close(self) -> None:  # noqa: B027
        """Called once no task runs any more."""


class SourceContext(NamedTuple):
    """What a batch gives its source. The source's processes must carry `token`, by which the supervisor ends them."""

    drafter: Drafter
    record: Record
    console: Console
    resume: ResumeFilter
    token: str


class OpenedInput(NamedTuple):
    """An input that is known to be readable. If `announce` is set, each attempt gets a START and an END line."""

    start_source: Callable[[SourceContext], Source]
    announce: bool = False


OpenInput = Callable[[ExitStack], OpenedInput]
"""Opens the input of a command, before anything is created. The batch closes it through the given stack."""

StartSource = Callable[[ResumeFilter, str], Source]
"""Starts the source, given the last two fields of its context."""


class BatchDrafter(Drafter):
    """Refuses queues and resources. A pool would advise a change of settings, but a batch reads none."""

    def draft(self, command: object, own: Mapping[str, Any] | None = None, line: int | None = None) -> Draft:
        if own and own.get("queue", DEFAULT_QUEUE) != DEFAULT_QUEUE:
            raise UsageError('a batch has no queues; remove "queue", or submit the line to a pool')
        if own and own.get("needs"):
            raise UsageError(
                'a batch has no resources; remove "needs" and limit it with -n, or submit the line to a pool'
            )
        return super().draft(command, own, line)
