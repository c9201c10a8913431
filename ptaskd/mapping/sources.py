"""The inputs of `ptaskd map`: every combination of the rows of its sources, the last source varying fastest.

Memory does not grow with the number of inputs. If the first source is a pipe, it is read as its lines arrive. Every
other file is checked and copied before the first input is given, so it can be repeated, and a task may change it.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from enum import StrEnum
from itertools import chain, islice, pairwise
from math import prod
from typing import NamedTuple

from ptaskd.errors import UsageError
from ptaskd.mapping.grid import GridValues
from ptaskd.mapping.rows import LineReader, Row, Rows, copy_rows, open_file, parse_separator, split_columns
from ptaskd.model.template import MapInput

MAX_SOURCES = 100

_MARKS = (":::", ":::+", "::::", "::::+")


class SourceKind(StrEnum):
    ITEMS = ":::"
    FILE = "::::"
    GRID = "--grid"
    SHEET = "--csv"


class SourceSpec(NamedTuple):
    """A source as the command line gives it. `words` are the items of `:::`; every other kind has one word."""

    kind: SourceKind
    words: Sequence[str]
    is_paired: bool = False
    """Whether its rows pair up with those of the source before it."""

    @property
    def path(self) -> str | None:
        return self.words[0] if self.kind in (SourceKind.FILE, SourceKind.SHEET) else None


def grid(text: str) -> SourceSpec:
    return SourceSpec(SourceKind.GRID, [text])


def sheet(path: str) -> SourceSpec:
    return SourceSpec(SourceKind.SHEET, [path])


def split_arguments(words: Sequence[str]) -> tuple[list[str], list[SourceSpec]]:
    """The words of the template, and the sources that follow it."""
    bounds = [*(position for position, word in enumerate(words) if word in _MARKS), len(words)]
    specs = []
    for start, end in pairwise(bounds):
        mark, *arguments = words[start:end]
        is_paired = mark.endswith("+")
        if mark.removesuffix("+") == SourceKind.ITEMS:
            specs.append(SourceSpec(SourceKind.ITEMS, arguments, is_paired))
        elif arguments:
            specs += [SourceSpec(SourceKind.FILE, [path], is_paired) for path in arguments]
        else:
            raise UsageError(f"{mark} has no file after it; name one, or - for stdin")
    return list(words[: bounds[0]]), specs


class Inputs:
    """Iterate to wait for each input. An event loop instead polls `descriptor` and calls `take`, until `done`.

    With no `specs`, the source is stdin. `template` helps to find a sheet's header. With `most`, a pipe is read whole
    like any file, and more inputs than that raise TooManyInputs. Files stay open until `cleanup` is closed.
    """

    def __init__(
        self,
        specs: Sequence[SourceSpec],
        cleanup: ExitStack,
        *,
        template: Sequence[str] = (),
        null: bool = False,
        colsep: str | None = None,
        most: int | None = None,
    ) -> None:
        specs = specs or [SourceSpec(SourceKind.FILE, ["-"])]
        _check(specs)
        self._cleanup, self._template, self._null, self._colsep, self._most = cleanup, template, null, colsep, most
        self._separator = None if colsep is None else parse_separator(colsep)
        self.notes: list[str] = []
        """What the user should be told before the tasks start."""
        self._pipe: LineReader | None = None
        may_stream = most is None and not (len(specs) > 1 and specs[1].is_paired)
        self._sources: list[Rows] = []
        for position, spec in enumerate(specs):
            if rows := self._open(spec, may_stream=may_stream and position == 0):
                self._sources.append(_pair(self._sources.pop(), rows, spec) if spec.is_paired else rows)

        self.names = self._collect_names()
        """A name or None for each value of an input. It is None itself if their number can vary."""
        count = prod(source.count for source in self._sources)
        self.count = None if self._pipe and count else count
        """The number of inputs, or None if a pipe gives them."""
        if most is not None and count > most:
            raise TooManyInputs(most)
        self.taken = 0
        self.done = not count
        self._pending: Iterator[Row] = iter(()) if self._pipe else _combine([()], self._sources)
        self._needs_lines = self._pipe is not None

    @property
    def descriptor(self) -> int | None:
        """The pipe to wait for before the next `take`, or None if there is no need to wait."""
        return self._pipe.fileno() if self._pipe and self._needs_lines and not self.done else None

    @property
    def error(self) -> str | None:
        """Says which lines of a pipe were left out. It should make the batch fail."""
        return self._pipe.error if self._pipe else None

    def take(self, most: int = 1000) -> list[MapInput]:
        """Up to `most` inputs, or none. It blocks only if there is a `descriptor` that is not readable."""
        if self.done:
            return []
        if self._pipe and self._needs_lines:
            self._pending = _combine(self._pipe.read_rows(), self._sources)
        inputs = [MapInput(number, row) for number, row in enumerate(islice(self._pending, most), self.taken + 1)]
        self.taken += len(inputs)
        self._needs_lines = len(inputs) < most
        self.done = self._needs_lines and (self._pipe is None or self._pipe.ended)
        return inputs

    def __iter__(self) -> Iterator[MapInput]:
        while not self.done:
            yield from self.take()

    def _open(self, spec: SourceSpec, may_stream: bool) -> Rows | None:
        """Returns None for the pipe that is read as its lines arrive."""
        if spec.kind is SourceKind.ITEMS:
            return self._copy(iter([split_columns(map(os.fsencode, spec.words), self._separator)]))
        if spec.kind is SourceKind.GRID:
            values = GridValues(spec.words[0])
            return Rows([values.name], values.count, values.__iter__)
        file, label = open_file(spec.words[0], self._cleanup)
        if spec.kind is SourceKind.SHEET:
            from ptaskd.mapping.sheets import Sheet

            found = Sheet(file, label, self._template, self._colsep)
            if found.note:
                self.notes.append(found.note)
            return replace(self._copy(found.blocks()), names=found.names)
        reader = LineReader(file, label, self._null, self._separator)
        if may_stream and not file.seekable():
            self._pipe = reader
            return None
        return self._copy(reader.blocks())

    def _copy(self, blocks: Iterator[list[Row]]) -> Rows:
        rows = copy_rows(blocks, self._cleanup, self._most)
        if self._most is not None and rows.count > self._most:
            raise TooManyInputs(self._most)
        return rows if rows.count or self._separator else replace(rows, names=[None])

    def _collect_names(self) -> list[str | None] | None:
        parts = [source.names for source in self._sources]
        if self._pipe:
            parts.insert(0, None if self._separator else [None])
        names = [name for part in parts for name in part or ()]
        given = [name.lower() for name in names if name]
        if len(set(given)) < len(given):
            repeated = next(name for name in given if given.count(name) > 1)
            raise UsageError(f"two sources are named {repeated!r}; rename one of them")
        if None not in parts:
            return names
        if given and all(source.count for source in self._sources):
            raise UsageError("beside --grid or --csv, --colsep must give each line the same number of columns")
        return names if given else None


class TooManyInputs(UsageError):
    def __init__(self, most: int) -> None:
        super().__init__(
            f"there are more than {most:,} inputs, which is the most for one submission, so nothing was added; "
            "submit them in parts, or leave out --submit"
        )


def _check(specs: Sequence[SourceSpec]) -> None:
    if len(specs) > MAX_SOURCES:
        raise UsageError(
            f"there are {len(specs):,} sources, and the most is {MAX_SOURCES}; "
            "to take the lines of several files as one source, write 'cat FILE... | ptaskd map ...'"
        )
    if specs[0].is_paired:
        raise UsageError(
            f"{specs[0].kind}+ has no source before it to pair up with; write {specs[0].kind} for the first"
        )
    if sum(spec.path == "-" for spec in specs) > 1:
        raise UsageError("stdin can be only one of the sources; put the others in files")


def _pair(first: Rows, second: Rows, spec: SourceSpec) -> Rows:
    if first.count != second.count:
        raise UsageError(
            f"{spec.kind}+ pairs up sources of unequal lengths, {first.count:,} and {second.count:,}; "
            f"give both the same number of items, or write {spec.kind} for every combination"
        )
    names = None if first.names is None or second.names is None else [*first.names, *second.names]
    return Rows(names, first.count, lambda: map(tuple.__add__, first.read(), second.read()))


def _combine(rows: Sequence[Row], sources: Sequence[Rows]) -> Iterator[Row]:
    """Each of `rows`, extended by every combination of the sources. `itertools.product` would hold them in memory."""
    combined = iter(rows)
    for source in sources:
        combined = _extend(combined, source)
    return combined


def _extend(rows: Iterator[Row], source: Rows) -> Iterator[Row]:
    return chain.from_iterable(map(row.__add__, source.read()) for row in rows)
