"""The foreground's stdout and stderr, shared by output, announcements and the progress bar."""

import os
import select
import sys
from typing import BinaryIO

from ptaskd.execution.output import STREAMS
from ptaskd.report.progress import Bar
from ptaskd.report.tags import LineTagger
from ptaskd.system.descriptors import redirect_to_null

_MOST_TAG_BYTES = 4 << 20
"""Output is tagged in parts so small that their tags take at most this much memory."""


class Console:
    """Writes come out in the order in which they were made. A failure is kept in `write_error`, not raised."""

    def __init__(self) -> None:
        self.bar = Bar(sys.stderr)
        self.write_error: OSError | None = None
        self._files: dict[str, BinaryIO] = {stream: getattr(sys, stream).buffer for stream in STREAMS}
        merged = os.path.sameopenfile(1, 2)
        self._destinations = {"stdout": "stdout", "stderr": "stdout" if merged else "stderr"}
        self._open_line_authors: dict[str, object] = {}
        """For each destination whose last line still lacks its newline, the author of that line."""
        self._after_cr: set[tuple[str, object]] = set()
        """The streams and authors whose last write ended in CR, so that an LF may be still to come."""
        self._last_stream = "stdout"

    def write(self, stream: str, data: bytes, author: object = None, tag: bytes = b"") -> None:
        """A write that has an `author` never continues a line that another author began.

        Each line that it begins gets the `tag`.
        """
        destination = self._destinations[stream]
        if data and (stream, author) in self._after_cr:
            self._after_cr.remove((stream, author))
            if self._open_line_authors.get(destination) != author:
                data = data.removeprefix(b"\n")  # the line got its LF when another author came between
        if not data:
            return
        if author is not None and data.endswith(b"\r"):
            self._after_cr.add((stream, author))
        if author is not None and self._open_line_authors.get(destination, author) != author:
            self._put(stream, b"\n")
        if not tag:
            self._put(stream, data, author)
            return
        step = _MOST_TAG_BYTES // len(tag)
        for start in range(0, len(data), step):
            tagged = LineTagger(tag).add(data[start : start + step])
            self._put(stream, tagged.removeprefix(tag) if destination in self._open_line_authors else tagged, author)

    def end_output(self, stream: str, author: object, end_line: bool) -> None:
        """Called when `author` will write no more to this stream. `end_line` adds a line end if that is missing."""
        self._after_cr.discard((stream, author))
        if end_line and self._open_line_authors.get(self._destinations[stream]) == author:
            self._put(stream, b"\n")

    def flush(self) -> None:
        try:
            self._files[self._last_stream].flush()
        except OSError as error:
            self._handle_write_error(self._last_stream, error)

    @property
    def can_draw(self) -> bool:
        """The bar begins with a carriage return, so it must not be drawn over an unfinished line."""
        return self.bar.shown and self._destinations["stderr"] not in self._open_line_authors

    def unblock(self) -> None:
        """Discard the streams whose readers have stalled, so that they cannot keep an interrupted batch from ending."""
        for stream, file in self._files.items():
            _, writable, _ = select.select([], [file], [], 0)
            if not writable and not file.isatty():
                self._discard(stream)

    def close(self) -> None:
        self.bar.clear()
        if self.bar.shown and not self.can_draw:
            self.write("stderr", b"\n")
        self.flush()

    def _put(self, stream: str, data: bytes, author: object = None) -> None:
        destination = self._destinations[stream]
        self._open_line_authors[destination] = author
        if data.endswith(b"\n"):
            del self._open_line_authors[destination]
        if stream != self._last_stream:
            self.flush()
            self._last_stream = stream
        self.bar.clear()
        try:
            self._files[stream].write(data)
        except OSError as error:
            self._handle_write_error(stream, error)

    def _handle_write_error(self, stream: str, error: OSError) -> None:
        self.write_error = self.write_error or OSError(error.errno, error.strerror, stream)
        self._discard(stream)

    def _discard(self, stream: str) -> None:
        redirect_to_null(self._files[stream].fileno())
