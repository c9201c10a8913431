"""Keeping an attempt's output as it comes from its pipes, with flat memory. `output.py` describes the files."""

import os
import shutil
from contextlib import suppress
from typing import BinaryIO

from ptaskd.execution.output import STREAMS, Reader, gap_note, segment_path
from ptaskd.ipc import pending_output
from ptaskd.model.task import Outcome
from ptaskd.system.files import open_private, remove, write_file

_INLINE = 1 << 14
_SMALLEST_SEGMENT = 1 << 16
_TRIES_TO_MAKE_DIRECTORY = 10


class Capture:
    """One stream of one attempt. With a `limit` it keeps the first and the last half of that many bytes.

    Without a limit it keeps everything. With a `segment_size` it splits that into segments, which a reader can free.
    """

    def __init__(self, directory: str, stream: str, limit: int | None, segment_size: int | None = None) -> None:
        self._directory = directory
        self._stream = stream
        self._limit = limit
        self._segment_size = segment_size
        self._most_inline = _INLINE if limit is None else min(_INLINE, limit // 2)
        self._small: bytes | None = b""
        """The whole stream, until it is too large for the store."""
        self._unwritten_head = b""
        """The beginning of the output. It is kept here while a full disk prevents writing any file."""
        self._size = 0
        """How many bytes have been written to files, or left out of them."""
        self._segments: list[int] = []
        self._file: int | None = None

    def write(self, data: bytes) -> None:
        if self._small is None:
            self._write_segments(data)
            return
        self._small += data
        if len(self._small) > self._most_inline:
            whole, self._small = self._small, None
            self._turn_pending_into_segment()
            self._write_segments(whole[self._size :])
        elif self._size:
            self.spill()

    def is_full(self) -> bool:
        """Whether the pipe should be left unread for now, so that the task waits for whoever reads its output."""
        return False

    def spill(self) -> None:
        """Put a small stream in its pending file, where `logs` can see it and a crash cannot take it."""
        if self._small and len(self._small) > self._size:
            with suppress(OSError):  # on a full disk it stays in memory, and the next call tries again
                if self._file is None:
                    self._file = _create(pending_output.path(self._directory, self._stream))
                self._size += os.write(self._file, self._small[self._size :])

    def _turn_pending_into_segment(self) -> None:
        if self._file is None:
            return
        pending = pending_output.path(self._directory, self._stream)
        try:
            os.rename(pending, self._path(0))
            self._segments.append(0)
        except OSError:  # the stream is still in memory, so it is written again from its start
            self._size = 0
            self._close()
            with suppress(OSError):
                remove(pending)

    def _write_segments(self, data: bytes) -> None:
        end = self._size + len(data)
        try:
            while self._size < end:
                self._size += self._append(data[len(data) - (end - self._size) :])
        except OSError:  # the disk is full: this part is left out, and the task goes on
            self._abandon_segment()
            if not self._segments:
                self._unwritten_head = (self._unwritten_head + data)[: self._most_inline]
            self._size = end

    def finish(self) -> bytes | None:
        """The whole output, unless it is in segments."""
        if self._small is not None:
            if self._file is not None:
                self._close()
            return self._small
        if not self._segments:
            missing = self._size - len(self._unwritten_head)
            return self._unwritten_head + (gap_note(missing) if missing else b"")
        with suppress(OSError):
            if self._file is None:
                self._begin_segment()  # an empty one, to mark where a last gap ends
            self._close()
            self._trim()
        return None

    def _append(self, data: bytes) -> int:
        if self._segment_size:
            room = self._segment_size - self._size % self._segment_size
            if room == self._segment_size:
                self._close()
        elif self._limit is None:
            room = len(data)
        elif self._size < (head := self._limit // 2):
            room = head - self._size
        else:
            step = max(self._limit // 8, _SMALLEST_SEGMENT)
            room = step - (self._size - head) % step
            if room == step:
                self._close()
                self._drop_old_tail()
        file = self._begin_segment() if self._file is None else self._file
        return os.write(file, data[:room])

    def _begin_segment(self) -> int:
        self._file = _create(self._path(self._size))
        self._segments.append(self._size)
        return self._file

    def _abandon_segment(self) -> None:
        """An empty segment is removed, or each write on a full disk would leave a file."""
        if self._file is not None and self._segments[-1] == self._size:
            with suppress(OSError):
                remove(self._path(self._segments.pop()))
        self._close()

    def _drop_old_tail(self) -> list[int]:
        """Delete the segments that lie wholly between the two halves. Returns those left of the tail."""
        assert self._limit is not None
        tail = [start for start in self._segments if start >= self._limit // 2]
        while len(tail) > 1 and tail[1] <= self._size - (self._limit - self._limit // 2):
            self._segments.remove(tail[0])
            remove(self._path(tail.pop(0)))
        return tail

    def _trim(self) -> None:
        """Cut the oldest segment of the tail, so that exactly the last half stays."""
        if self._limit is None or self._size <= self._limit or not (tail := self._drop_old_tail()):
            return
        if tail[0] < (start := self._size - (self._limit - self._limit // 2)):
            with (
                open(self._path(tail[0]), "rb") as old,
                open(self._path(start), "wb", opener=open_private) as new,
            ):
                old.seek(start - tail[0])
                shutil.copyfileobj(old, new)
            remove(self._path(tail[0]))

    def _path(self, start: int) -> str:
        return segment_path(self._directory, self._stream, start)

    def _close(self) -> None:
        if self._file is not None:
            descriptor, self._file = self._file, None
            with suppress(OSError), open(descriptor, "rb") as file:
                if self._segments and not os.fstat(descriptor).st_nlink and file.tell():
                    self._restore(file)

    def _restore(self, deleted: BinaryIO) -> None:
        """Someone has deleted the segment that was being written. Its content lasts while it is open."""
        with open(_create(self._path(self._segments[-1])), "wb") as copy:
            deleted.seek(0)
            shutil.copyfileobj(deleted, copy)


def save_inline(outcome: Outcome, directory: str) -> None:
    """Write the output that an outcome holds in memory to pending files, unless it is there already."""
    for stream, inline in zip(STREAMS, (outcome.stdout, outcome.stderr), strict=True):
        if inline and inline != pending_output.read(directory, stream):
            _save_pending(directory, stream, inline)


def save_value(outcome: Outcome, path: str) -> None:
    """Write a call's small result to the file that a large one would have."""
    if outcome.value is not None and not os.path.exists(path):
        with suppress(OSError):
            _make_directory(os.path.dirname(path))
            write_file(path, outcome.value)


def save_excerpts(outcome: Outcome, directory: str, limit: int) -> None:
    """Write up to `limit` bytes of each large stream to a pending file, for the store to pass on to other hosts."""
    for stream, inline in zip(STREAMS, (outcome.stdout, outcome.stderr), strict=True):
        if inline is None:
            with suppress(OSError):
                if excerpt := Reader(directory, stream).excerpt(limit):
                    _save_pending(directory, stream, excerpt)


def _save_pending(directory: str, stream: str, content: bytes) -> None:
    with suppress(OSError):
        _make_directory(directory)
        write_file(pending_output.path(directory, stream), content)


def _create(path: str) -> int:
    _make_directory(os.path.dirname(path))
    return open_private(path, os.O_RDWR | os.O_CREAT)


def _make_directory(directory: str) -> None:
    """Another process removes the parent whenever it is empty, which may be just after it was made."""
    for _ in range(_TRIES_TO_MAKE_DIRECTORY):
        with suppress(FileNotFoundError):
            os.makedirs(directory, 0o700, exist_ok=True)
            return
