"""Reading a bounded part of an attempt's output, by offset, however long the output or its lines are."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ptaskd.config.paths import Paths
from ptaskd.execution.output import Reader
from ptaskd.model.task import Output

MOST_BYTES = 64 << 10
MOST_LINES = 1000
_LONGEST_LINE_SKIPPED = 1024
_REST_OF_CHARACTER = re.compile(rb"[\x80-\xbf]{0,3}")


class Window(NamedTuple):
    """Bytes that follow each other in a stream. Offsets count all that was printed, also what was not kept."""

    data: bytes
    start: int
    end: int
    size: int
    earlier: int | None
    """Where the kept output before this window ends, if there is any."""
    later: int | None
    """Where the kept output after this window begins, if there is any."""

    @property
    def missing_before(self) -> int:
        return self.start - (self.earlier or 0)

    @property
    def missing_after(self) -> int:
        """How much of the stream's end was not kept. Only the last window says so."""
        return self.size - self.end if self.later is None else 0


class StoredStream:
    """One stream of one attempt, in the files of this host or else in the store. It needs no open session."""

    def __init__(self, paths: Paths, output: Output, stream: str) -> None:
        self._prefix = f"{paths.attempt_output(output.task, output.token or '')}/{stream}."
        self._reader = Reader(os.path.dirname(self._prefix), stream)
        self._segments = self._measure_segments()
        self._whole: bytes | None = None
        self.is_in_files = bool(self._segments)
        if not self._segments:
            stored = output.stdout if stream == "stdout" else output.stderr
            self._whole = self._reader.small() if stored is None else bytes(stored)
        self.exists = self.is_in_files or self._whole is not None

    def blocks(self) -> Iterator[bytes]:
        """All of it, as `ptaskd logs` prints it."""
        return self._reader.read() if self._whole is None else self._reader.read_from(self._whole)

    def window(self, start: int | None = None, end: int | None = None, is_growing: bool = False) -> Window:
        """The part that begins at `start`, or that ends at `end`, or else the last. It cuts no character in two."""
        runs = self._runs()
        size = max(each.stop for each in runs + self._segments)  # an empty segment marks the end of a gap
        if start is not None and (run := next((each for each in runs if each.stop > start), None)):
            start = max(start, run.start)
            data = _first_part(self._read(start, min(run.stop, start + MOST_BYTES)), start + MOST_BYTES < run.stop)
        else:
            end = size if end is None else end
            run = next((each for each in reversed(runs) if each.start < end), runs[0])
            end = max(run.start, min(end, run.stop))
            start = max(run.start, end - MOST_BYTES)
            read = self._read(start, end)
            data = _last_part(read, start > run.start)
            start += len(read) - len(data)
        end = start + len(data)
        earlier = max((min(each.stop, start) for each in runs if each.start < start), default=None)
        later = min((max(each.start, end) for each in runs if each.stop > end), default=None)
        if is_growing and later is None:
            data = _whole_characters(data)
        return Window(data, start, end, size, earlier, later)

    def _measure_segments(self) -> list[range]:
        segments = []
        for start in self._reader.segments():
            with suppress(FileNotFoundError):  # the oldest of the tail is deleted as the output grows
                segments.append(range(start, start + os.path.getsize(f"{self._prefix}{start}")))
        return segments

    def _runs(self) -> list[range]:
        """The stretches that were kept. There is at least one."""
        runs: list[range] = []
        for segment in filter(None, self._segments):
            if runs and segment.start <= runs[-1].stop:
                runs[-1] = range(runs[-1].start, max(segment.stop, runs[-1].stop))
            else:
                runs.append(segment)
        return runs or [range(len(self._whole or b""))]

    def _read(self, start: int, end: int) -> bytes:
        if self._whole is not None:
            return self._whole[start:end]
        data = b""
        for segment in self._segments:
            if (position := start + len(data)) < end and position in segment:
                with suppress(FileNotFoundError), open(f"{self._prefix}{segment.start}", "rb") as file:
                    data += os.pread(file.fileno(), end - position, position - segment.start)
        return data


def _first_part(data: bytes, is_cut: bool) -> bytes:
    """At most `MOST_LINES` from the start of `data`. It ends with a line, unless that line is long."""
    lines = data.split(b"\n", MOST_LINES)
    if len(lines) > MOST_LINES or (is_cut and len(lines[-1]) < _LONGEST_LINE_SKIPPED):
        return data[: len(data) - len(lines[-1])]
    return _whole_characters(data) if is_cut else data


def _last_part(data: bytes, is_cut: bool) -> bytes:
    """At most `MOST_LINES` from the end of `data`. It begins with a line, unless that line is long."""
    lines = data.removesuffix(b"\n").rsplit(b"\n", MOST_LINES)
    if len(lines) > MOST_LINES or (is_cut and len(lines[0]) < _LONGEST_LINE_SKIPPED):
        return data[len(lines[0]) + 1 :]
    rest = _REST_OF_CHARACTER.match(data)
    return data[rest.end() :] if is_cut and rest else data


def _whole_characters(data: bytes) -> bytes:
    _, length = codecs.utf_8_decode(data, "replace", False)
    return data[:length]
