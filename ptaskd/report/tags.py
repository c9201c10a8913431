"""`--tag`: a task's label and a tab before each line of its output."""

import os

from ptaskd.model.escaping import printable
from ptaskd.model.task import Task


def tag_of(task: Task) -> bytes:
    """The task's inputs, or else its name, or else its id, and a tab. No label can break a line or a column."""
    label = task.inputs if task.inputs is not None else task.name or str(task.id)
    return os.fsencode(printable(label)) + b"\t"


class LineTagger:
    """Tags one stream of one attempt, which may come in blocks that end anywhere.

    On a terminal, a progress bar would write over the tag. So there the tag also follows each carriage return.
    """

    def __init__(self, tag: bytes, for_terminal: bool = False) -> None:
        self._tag = tag
        self._for_terminal = for_terminal
        self._is_in_line = False

    def add(self, block: bytes) -> bytes:
        if not block:
            return block
        start = b"" if self._is_in_line else self._tag
        self._is_in_line = not block.endswith(b"\n")
        tagged = start + block[:-1].replace(b"\n", b"\n" + self._tag) + block[-1:]
        return tagged.replace(b"\r", b"\r" + self._tag) if self._for_terminal else tagged

    def end_line(self) -> bytes:
        """The line end that is missing, if any, so that the next tag begins a line."""
        was_in_line, self._is_in_line = self._is_in_line, False
        return b"\n" if was_in_line else b""
