"""The front's stdout and stderr, shared by output, announcements and the progress bar."""

import os
import select
import sys
from contextlib import suppress
from typing import BinaryIO

from ptaskd.execution.output import STREAMS
from ptaskd.model.task import printable
from ptaskd.report.progress import Bar


def say(message: str) -> None:
    """A note for the user, before any task has printed."""
    with suppress(OSError):
        print(f"ptaskd: {printable(message)}", file=sys.stderr, flush=True)


class Console:
    """Writes come out in the order in which they were made. One that fails is kept in `failure`, not raised."""

    def __init__(self) -> None:
        self.bar = Bar(sys.stderr)
        self.failure: OSError | None = None
        self._files: dict[str, BinaryIO] = {stream: getattr(sys, stream).buffer for stream in STREAMS}
        merged = os.path.sameopenfile(1, 2)
        self._places = {"stdout": "stdout", "stderr": "stdout" if merged else "stderr"}
        self._unfinished: dict[str, object] = {}
        """By place, who wrote the line that still lacks its newline."""
        self._after_cr: set[tuple[str, object]] = set()
        """The streams and authors whose last write ended in CR, so that an LF may be still to come."""
        self._latest = "stdout"

    def write(self, stream: str, data: bytes, author: object = None) -> None:
        """A write that has an `author` never goes on with the line of another."""
        place = self._places[stream]
        if data and (stream, author) in self._after_cr:
            self._after_cr.remove((stream, author))
            if self._unfinished.get(place) != author:
                data = data.removeprefix(b"\n")  # the line has had its LF, since another came between
        if not data:
            return
        if author is not None and data.endswith(b"\r"):
            self._after_cr.add((stream, author))
        if author is not None and self._unfinished.get(place, author) != author:
            data = b"\n" + data
        self._unfinished[place] = author
        if data.endswith(b"\n"):
            del self._unfinished[place]
        if stream != self._latest:
            self.flush()
            self._latest = stream
        self.bar.clear()
        try:
            self._files[stream].write(data)
        except OSError as error:
            self._give_up(stream, error)

    def forget(self, stream: str, author: object) -> None:
        """The author will write no more to this stream."""
        self._after_cr.discard((stream, author))

    def flush(self) -> None:
        try:
            self._files[self._latest].flush()
        except OSError as error:
            self._give_up(self._latest, error)

    @property
    def can_draw(self) -> bool:
        """The bar begins with a carriage return, which would wipe out half a line."""
        return self.bar.shown and self._places["stderr"] not in self._unfinished

    def unblock(self) -> None:
        """For a signal handler: a reader that has stalled must not keep the batch from ending."""
        for stream, file in self._files.items():
            if not file.isatty() and not select.select([], [file], [], 0)[1]:
                self._discard(stream)

    def close(self) -> None:
        self.bar.clear()
        if self.bar.shown and not self.can_draw:
            self.write("stderr", b"\n")
        self.flush()

    def _give_up(self, stream: str, error: OSError) -> None:
        self.failure = self.failure or OSError(error.errno, error.strerror, stream)
        self._discard(stream)

    def _discard(self, stream: str) -> None:
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), self._files[stream].fileno())
