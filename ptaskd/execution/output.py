"""The files of an attempt's output: reading and deleting them. `capture.py` writes them.

A small stream goes to the store with the result. If its attempt runs on, it is meanwhile in a pending file too.
A large stream is kept in segments: files named for their stream and the offset of their first byte. When output
passes the limit, its head is kept and the oldest segments of its tail are deleted. A reader marks each gap,
whether the limit or a full disk made it.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import FileIO
from itertools import groupby, pairwise

from ptaskd.config.paths import Paths
from ptaskd.ipc import pending_output, pruned_files
from ptaskd.system.files import remove

STREAMS = ("stdout", "stderr")
_BLOCK = 1 << 16


class Reader:
    """One stream of one attempt, read from its files. Each `read` goes on where the last ended."""

    def __init__(self, directory: str, stream: str) -> None:
        self._directory = directory
        self._stream = stream
        self.position = 0

    def segments(self) -> list[int]:
        with suppress(FileNotFoundError):
            names = (name.partition(".") for name in os.listdir(self._directory))
            return sorted(int(start) for stream, _, start in names if stream == self._stream)
        return []

    def small(self) -> bytes | None:
        """The stream so far, if it is in a pending file. Beside segments, that file is only an excerpt."""
        pending = pending_output.read(self._directory, self._stream)
        return None if pending is None or self.segments() else pending

    def has_files(self) -> bool:
        return self.small() is not None or bool(self.segments())

    def read_from(self, whole: bytes) -> Iterator[bytes]:
        """Go on in a copy of the stream, such as the store's."""
        if rest := whole[self.position :]:
            self.position = len(whole)
            yield rest

    def read(self) -> Iterator[bytes]:
        if (small := self.small()) is not None:
            yield from self.read_from(small)
            return
        for start in (segments := self.segments()):
            if start > self.position and self.position not in segments and os.path.exists(self._path(self.position)):
                yield from self.read()  # a listing may miss a file that is made meanwhile, and yet show a later one
                return
            with suppress(FileNotFoundError), self._open(start) as file:
                if start > self.position:
                    yield gap_note(start - self.position)
                    self.position = start
                file.seek(self.position - start)
                while block := file.read(_BLOCK):
                    self.position += len(block)
                    yield block

    def free(self, spared: int) -> None:
        """Delete the segments that have been read, except those with the first or the last `spared` bytes."""
        for start, end in pairwise(self.segments()):
            if start >= spared and end <= self.position - spared:
                remove(self._path(start))

    def skip_to_last_lines(self, count: int) -> None:
        """Go forward to where the last `count` lines begin, reading only those."""
        newlines, at_end = 0, True
        for offset, block in self._backwards():
            end = len(block)
            if at_end and block.endswith(b"\n"):
                end -= 1
            if at_end and not count:
                self.position = offset + len(block)
                return
            at_end = False
            while (end := block.rfind(b"\n", 0, end)) >= 0:
                if (newlines := newlines + 1) == count:
                    self.position = offset + end + 1
                    return

    def excerpt(self, limit: int) -> bytes:
        """The stream if it fits in `limit` bytes, or else its first and last halves of that."""
        head, tail, size = bytearray(), bytearray(), 0
        for block in self.read():
            size += len(block)
            room = limit // 2 - len(head)
            head += block[:room]
            tail += block[room:]
            del tail[: -(limit // 2)]
        return bytes(head + (gap_note(max(size, self.position) - limit) if size > limit else b"") + tail)

    def tail(self, size: int) -> bytes:
        """The last `size` bytes. If they reach a part that was not kept, a mark stands for all before them."""
        if not (segments := self.segments()):
            return (self.small() or b"")[-size:]
        tail, end = b"", None
        with suppress(FileNotFoundError):
            for start in reversed(segments):
                with self._open(start) as file:
                    length = file.seek(0, os.SEEK_END)
                    if end not in (None, start + length):
                        break
                    wanted = min(length, size - len(tail))
                    tail, end = os.pread(file.fileno(), wanted, length - wanted) + tail, start
                if len(tail) == size or start == 0:
                    return tail
        return b"[gap]" + tail

    def _backwards(self) -> Iterator[tuple[int, bytes]]:
        for start in reversed(self.segments()):
            with suppress(FileNotFoundError), self._open(start) as file:
                for offset in reversed(range(0, file.seek(0, os.SEEK_END), _BLOCK)):
                    yield start + offset, os.pread(file.fileno(), _BLOCK, offset)

    def _open(self, start: int) -> FileIO:
        return FileIO(self._path(start))

    def _path(self, start: int) -> str:
        return segment_path(self._directory, self._stream, start)


def segment_path(directory: str, stream: str, start: int) -> str:
    return f"{directory}/{stream}.{start}"


def gap_note(count: int) -> bytes:
    return b"\n[ptaskd: %d bytes of output were not kept here]\n" % count


def delete(paths: Paths, tasks: Sequence[int]) -> None:
    """Remove the files of every attempt of `tasks`."""
    for thousand, some in groupby(tasks, key=lambda task: task // 1000):
        directory, wanted = f"{paths.output}/{thousand}", {str(task) for task in some}
        with suppress(OSError):
            for name in os.listdir(directory):
                if name.partition("-")[0] in wanted and not pruned_files.set_aside(paths, f"{directory}/{name}"):
                    shutil.rmtree(f"{directory}/{name}", ignore_errors=True)
            os.rmdir(directory)
