"""Where a batch's tasks come from, and the source that reads lines."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cached_property

from ptaskd.batch.advice import reword_rejection
from ptaskd.batch.input import DEFINITION, Input
from ptaskd.intake import lines
from ptaskd.intake.drafts import Drafter
from ptaskd.model.task import Draft

Admit = Callable[[list[Draft]], Sequence[int]]
"""Makes tasks of drafts, leaving out those that are to be skipped. Returns the new ids."""

READ_AHEAD = 10_000


class Source(ABC):
    """The front waits for its `descriptors`, for `timeout` seconds at most, and then lets it `attend`."""

    done = False
    """It will offer nothing more."""
    complaint: str | None = None
    timeout: float | None = None
    groups: Collection[int] = ()
    """The process groups that `terminate` reaches."""

    @abstractmethod
    def descriptors(self, queued: int) -> list[int]:
        """What to wait for, while so many tasks are queued."""

    @abstractmethod
    def attend(self, readable: Collection[int], admit: Admit) -> None: ...

    @abstractmethod
    def stop(self) -> None:
        """Offer no more tasks."""

    def unread(self) -> int | None:
        """About how many tasks are still to come, if that is known."""
        return 0 if self.done else None

    def ended(self, ids: Sequence[int]) -> None:  # noqa: B027
        """These tasks have ended, and all about them is printed."""

    def terminate(self) -> None:  # noqa: B027
        """Ask its processes to end, where there is no keeper to do so."""

    def close(self) -> None:  # noqa: B027
        """No task runs any more."""


class Lines(Source):
    """Reads only as far ahead as the workers need, so an input of any length takes the same memory."""

    def __init__(self, given: Input, drafter: Drafter, null: bool) -> None:
        self._file = file = given.file
        self._is_guess = given.is_guess
        self._blocks = lines.read(drafter, file, null)
        self._terminator = b"\0" if null else b"\n"
        self._start = file.tell() if file.seekable() else None
        self._line = 0

    def descriptors(self, queued: int) -> list[int]:
        return [] if self.done or queued >= READ_AHEAD else [self._file.fileno()]

    def attend(self, readable: Collection[int], admit: Admit) -> None:
        if self.done or self._file.fileno() not in readable:
            return
        if (drafts := next(self._blocks, None)) is None:
            self.done = True
        elif self._is_guess and (late := next((each for each in drafts if DEFINITION.match(each.command)), None)):
            self.done = True
            self.complaint = (
                f"line {late.line} defines register_tasks, but the lines before line {drafts[0].line} were already "
                "taken as commands, and no others were; for a task script in a pipe, add --script"
            )
        elif drafts:
            self._line = drafts[-1].line or 0
            admit([reword_rejection(draft) if draft.rejection else draft for draft in drafts])

    def stop(self) -> None:
        self.done = True

    def unread(self) -> int | None:
        return super().unread() if self.done or self._start is None else max(0, self._length - self._line)

    @cached_property
    def _length(self) -> int:
        descriptor = self._file.fileno()
        offsets = range(self._start or 0, os.fstat(descriptor).st_size, 1 << 20)
        return sum(os.pread(descriptor, 1 << 20, offset).count(self._terminator) for offset in offsets)
