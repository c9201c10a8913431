"""A spool: the bytes of one FIFO, on disk until the store has made tasks of them.

The bytes form a stream whose positions never repeat. The file's header names the stream and the
position of its first byte; the store holds the position up to which lines have become tasks. So a
kill at any point neither loses nor repeats a line, and half a line belongs to no process.

Whatever reads or changes the content needs the queue lock.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

from ptaskd.errors import StoreError
from ptaskd.intake.lines import CUT, EXCERPT, LONGEST, OVERLONG, REST, UNFINISHED
from ptaskd.system.files import open_private, remove_half_written, write_file

Positions = Callable[[str], int]
"""Given a stream, the position that the store has committed."""

_HEADER_SIZE = 34
_SPLICE = 1 << 20
_SPLICES_IN_A_ROW = 8
_BLOCK = 1 << 13
"""One transaction makes tasks of this many bytes. That bounds how long it holds the store, and a worker's memory."""


class FifoState(Enum):
    """What `Spool.fill` last saw of the FIFO."""

    NOT_EMPTY = auto()
    WRITER_ATTACHED = auto()
    NO_WRITER = auto()


class Filled(NamedTuple):
    grew: bool
    fifo: FifoState


class Lines(NamedTuple):
    """Whole lines of a stream, which end at `position`. With `more`, others may follow."""

    stream: str
    position: int
    lines: list[bytes]
    more: bool


class _Header(NamedTuple):
    stream: str
    base: int
    """The position in the stream of the first byte after the header."""


class Spool:
    def __init__(self, path: str) -> None:
        self.path = path

    def create(self) -> None:
        """Begin a new stream, unless the file is there."""
        remove_half_written(self.path)
        if not os.path.exists(self.path):
            self._replace(os.urandom(8).hex(), 0, b"")

    def fill(self, fifo: int, require_newline: bool) -> Filled:
        """Move the FIFO's bytes to the spool. `splice` leaves them in the FIFO if the disk is full."""
        with self._open() as file:
            grew = False
            for _ in range(_SPLICES_IN_A_ROW):
                size = os.lseek(file, 0, os.SEEK_END)
                try:
                    moved = os.splice(fifo, file, _SPLICE, offset_dst=size, flags=os.SPLICE_F_NONBLOCK)
                except BlockingIOError:
                    return Filled(grew, FifoState.WRITER_ATTACHED)
                if not moved:
                    return Filled(self._end_line(file, size, require_newline) or grew, FifoState.NO_WRITER)
                grew = True
                self._shorten_overlong(file, size + moved)
            return Filled(grew, FifoState.NOT_EMPTY)

    def reject_partial_line(self, writer_may_go_on: bool) -> None:
        """Mark a half-written last line as rejected. If its writer may still send the rest, mark that too."""
        with self._open() as file:
            size = os.lseek(file, 0, os.SEEK_END)
            start = _line_start(file, size)
            if start < size and not _is_only_rest(file, start, size):
                os.write(file, CUT + b"\n" + REST)
                start = size + len(CUT) + 1
            if not writer_may_go_on:
                os.ftruncate(file, start)

    def stream(self) -> str:
        """The name of the stream. It does not change while the pool runs, so this needs no lock."""
        with self._open() as file:
            return self._header(file).stream

    def read(self, committed: int) -> Lines | None:
        """The next whole lines that are not tasks yet."""
        with self._open() as file:
            size = os.lseek(file, 0, os.SEEK_END)
            stream, base = self._header(file)
            position = max(base, committed)
            offset, blocks = _HEADER_SIZE + position - base, []
            while block := os.pread(file, _BLOCK, offset):
                blocks.append(block)
                offset += len(block)
                if b"\n" in block:
                    break
        whole, newline, _ = b"".join(blocks).rpartition(b"\n")
        if not newline:
            return None
        return Lines(stream, position + len(whole) + 1, whole.split(b"\n"), offset < size)

    def reclaimable(self, committed: int) -> tuple[str, int] | None:
        """The stream and its committed position, if `reclaim` would free enough to be worth a copy."""
        with self._open() as file:
            stream, base = self._header(file)
            done, size = committed - base, os.lseek(file, 0, os.SEEK_END) - _HEADER_SIZE
        return (stream, base + done) if done > 0 and size - done <= min(done, 2 * LONGEST) else None

    def reclaim(self, stream: str, position: int) -> None:
        """Drop the bytes before `position`, which the store must have synced.

        After a power cut the position may lie beyond the end; the stream then goes on from there.
        If another process has reclaimed as much already, nothing changes.
        """
        with self._open() as file:
            offset = _HEADER_SIZE + position - self._header(file).base
            rest = os.lseek(file, 0, os.SEEK_END) - offset
            if offset > _HEADER_SIZE and rest <= 4 * LONGEST:
                self._replace(stream, position, os.pread(file, max(rest, 0), offset))

    def start_new_stream(self, committed: int) -> None:
        """Make the bytes from `committed` on a new stream. The store must have synced that position."""
        with self._open() as file:
            offset = _HEADER_SIZE + max(0, committed - self._header(file).base)
            rest = os.pread(file, max(0, os.lseek(file, 0, os.SEEK_END) - offset), offset)
        self._replace(os.urandom(8).hex(), 0, rest)

    def has_content(self) -> bool:
        try:
            return os.stat(self.path).st_size > _HEADER_SIZE
        except FileNotFoundError:
            return False

    def _end_line(self, file: int, size: int, require_newline: bool) -> bool:
        """Every writer has left, so a last line without a newline is as whole as it will be."""
        start = _line_start(file, size)
        if start == size:
            return False
        if _is_only_rest(file, start, size):
            os.ftruncate(file, start)
            return False
        os.pwrite(file, UNFINISHED + b"\n" if require_newline else b"\n", size)
        return True

    def _shorten_overlong(self, file: int, size: int) -> None:
        if size > LONGEST and size - (start := _line_start(file, size)) > LONGEST:
            os.pwrite(file, OVERLONG, start + EXCERPT)
            os.ftruncate(file, start + EXCERPT + len(OVERLONG))

    def _header(self, file: int) -> _Header:
        try:
            stream, base = os.pread(file, _HEADER_SIZE, 0).decode().split()
            return _Header(stream, int(base, 16))
        except ValueError:
            raise StoreError(f"{self.path} is damaged; copy out any lines that you need, then delete it") from None

    def _replace(self, stream: str, base: int, content: bytes) -> None:
        write_file(self.path, f"{stream} {base:016x}\n".encode() + content, durable=True)

    @contextmanager
    def _open(self) -> Iterator[int]:
        file = open_private(self.path, os.O_RDWR)
        try:
            yield file
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None
        finally:
            os.close(file)


def size_of_whole_lines(file: int) -> int:
    """How much of an open spool's file will never change again, even if `reclaim` replaces it."""
    return _line_start(file, os.fstat(file).st_size)


def _line_start(file: int, size: int) -> int:
    """Where the last line begins. That is `size` if the file ends in a newline, as the header does."""
    end, step = size, 256
    while end > _HEADER_SIZE:
        start = max(_HEADER_SIZE, end - step)
        if (found := os.pread(file, end - start, start).rfind(b"\n")) >= 0:
            return start + found + 1
        end, step = start, _BLOCK
    return _HEADER_SIZE


def _is_only_rest(file: int, start: int, size: int) -> bool:
    return size - start == len(REST) and os.pread(file, len(REST), start) == REST
