"""The source that makes a task of each line of a file or pipe."""

import os
from collections.abc import Collection
from functools import cached_property
from io import BufferedIOBase

from ptaskd.batch.input import DEFINITION, Input
from ptaskd.batch.source import READ_AHEAD, Enqueue, Source
from ptaskd.intake import lines
from ptaskd.intake.drafts import Drafter
from ptaskd.model.task import Draft

_BLOCK_SIZE = 1 << 20


class LineSource(Source):
    def __init__(self, given: Input, drafter: Drafter, null: bool) -> None:
        self._file = file = given.file
        self._watched = _WatchedFile(file)
        self._may_be_script = given.may_be_script
        self._blocks = lines.read(drafter, self._watched, null)
        self._terminator = b"\0" if null else b"\n"
        self._start_offset = file.tell() if file.seekable() else None
        self._lines_read = 0

    def descriptors(self, queued: int) -> list[int]:
        return [] if self.done or queued >= READ_AHEAD else [self._file.fileno()]

    def read(self, readable: Collection[int], enqueue: Enqueue) -> None:
        if self.done or self._file.fileno() not in readable:
            return
        drafts = next(self._blocks)
        self.done = self._watched.has_ended
        if self._may_be_script and (definition := _find_definition(drafts)):
            self.done = True
            self.error = (
                f"line {definition.line} defines register_tasks, but the lines before line {drafts[0].line} were "
                "already taken as commands, and no others were; for a task script in a pipe, add --script"
            )
        elif drafts:
            self._lines_read = drafts[-1].line or 0
            enqueue([_reword_rejection(draft) if draft.rejection else draft for draft in drafts])

    def stop(self) -> None:
        self.done = True

    def estimate_unread(self) -> int | None:
        if self.done or self._start_offset is None:
            return super().estimate_unread()
        return max(0, self._line_count - self._lines_read)

    @cached_property
    def _line_count(self) -> int:
        descriptor = self._file.fileno()
        offsets = range(self._start_offset or 0, os.fstat(descriptor).st_size, _BLOCK_SIZE)
        return sum(os.pread(descriptor, _BLOCK_SIZE, offset).count(self._terminator) for offset in offsets)


class _WatchedFile(BufferedIOBase):
    """Remembers the end of a file, which a terminal reports only once."""

    def __init__(self, file: BufferedIOBase) -> None:
        self._file = file
        self.has_ended = False

    def read1(self, size: int = -1, /) -> bytes:
        block = self._file.read1(size)
        self.has_ended = not block
        return block


def _find_definition(drafts: list[Draft]) -> Draft | None:
    return next((draft for draft in drafts if DEFINITION.match(draft.command)), None)


def _reword_rejection(draft: Draft) -> Draft:
    """Add the line's number, and advise the batch's own way to read items that end in NUL."""
    cause = str(draft.rejection).replace("'ptaskd submit -0 --file'", "'ptaskd run -0'")
    return draft._replace(rejection=f"line {draft.line}: {cause}")
