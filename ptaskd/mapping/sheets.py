"""`--csv FILE`: the rows of a sheet as a spreadsheet saves it. Cells stay text, exactly as they are.

The delimiter and the header are chosen together, from the first lines. The best evidence is a row that has the names
which the template uses. Without it, the header is the first row that is not a title.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from io import BufferedReader, FileIO, TextIOWrapper
from itertools import chain, islice
from typing import NamedTuple

from ptaskd.errors import UsageError
from ptaskd.model.task import MAX_LINE

MAX_HEAD = 100
"""The header must be among this many lines."""

_DELIMITERS = ",;\t"
_BLOCK_SIZE = 1 << 16
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_NAME_IN_TEMPLATE = re.compile(r"(?<![${])\{([^\W\d][^{}]*?)(?:\.|/|//|/\.)?\}")
_NUMBER = re.compile(r"[-+]?[0-9.]*")


class _Record(NamedTuple):
    line: int
    """The number of the line on which it begins."""
    cells: list[str]


class _Layout(NamedTuple):
    """One way to read a sheet. The fields are in the order of their weight, so the greatest layout is the likeliest."""

    names_found: int
    has_columns: bool
    has_plain_header: bool
    """Whether the header is free of the other delimiters."""
    fit: int
    """The rows that are as wide as the header, less those that are not."""
    titles_negated: int
    width: int
    delimiter: str
    header: _Record
    is_spaced: bool
    """Whether it was typed as `a, b`, with a space after the delimiter in the header and in every row."""


class Sheet:
    def __init__(self, file: FileIO, label: str, template: Sequence[str], colsep: str | None) -> None:
        csv.field_size_limit(MAX_LINE)
        self._label = label
        lines = self._read_lines(file)
        head = list(islice(lines, MAX_HEAD))
        wanted = {_normalize(name) for word in template for name in _NAME_IN_TEMPLATE.findall(word)}
        layouts = [_find_layout(head, delimiter, wanted) for delimiter in _choose_delimiters(colsep)]
        if not (layout := max(filter(None, layouts), default=None)):
            raise UsageError(f"{label} has no header; begin it with a row that names the columns")
        self._delimiter, self._is_spaced, self._header_line = layout.delimiter, layout.is_spaced, layout.header.line
        self._lines = chain(head[self._header_line - 1 :], lines)
        self.names = [_normalize(cell) or None for cell in layout.header.cells[: layout.width]]
        """The columns' names in lower case. A column whose header cell is empty has None."""
        for name, count in Counter(filter(None, self.names)).items():
            if count > 1:
                raise self._error(self._header_line, f"the column {name!r} is repeated; give each column its own name")
        self.note = None
        if layout.titles_negated and not layout.names_found:
            self.note = f"{label}: line {self._header_line} is taken as the header, and what is above it as a title"

    def blocks(self) -> Iterator[list[tuple[bytes, ...]]]:
        """The rows below the header, some at a time. A bad row raises UsageError."""
        block, size, width = [], 0, len(self.names)
        for line, cells in islice(self._read_records(), 1, None):
            if not _fits(cells, width):
                raise self._error(line, self._explain_width(cells))
            row = tuple(map(str.encode, cells[:width]))
            block.append(row)
            size += width + sum(map(len, row))
            if size > _BLOCK_SIZE:
                yield block
                block, size = [], 0
        yield block

    def _read_lines(self, file: FileIO) -> Iterator[str]:
        with TextIOWrapper(BufferedReader(file), "utf-8-sig", "surrogateescape") as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
                if _NOT_TEXT.search(line):
                    raise self._error(number, "it is not UTF-8 text, or has a NUL; save the sheet as 'CSV UTF-8'")
                if len(line.removesuffix("\n")) > MAX_LINE:
                    raise self._error(number, "it is longer than 1 MiB; put the data in a file and name the file")
                yield line

    def _read_records(self) -> Iterator[_Record]:
        reader = csv.reader(self._lines, delimiter=self._delimiter, skipinitialspace=self._is_spaced, strict=True)
        line = self._header_line
        try:
            for cells in reader:
                if _width(cells):
                    yield _Record(line, cells)
                line = self._header_line + reader.line_num
        except csv.Error:
            cause = 'a cell that begins with " does not end with one; close it, and write each " inside it as ""'
            raise self._error(line, cause) from None

    def _explain_width(self, cells: list[str]) -> str:
        header = f"the header on line {self._header_line} has {len(self.names)}"
        if len(cells) < len(self.names):
            count = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
            return f"it has {count}, but {header}; add the missing cells, which may be empty, or remove the row"
        remedy = f"name every column, and put quotes around a cell that has {self._delimiter!r} in it"
        return f"it has {_width(cells)} cells, but {header}; {remedy}"

    def _error(self, line: int, cause: str) -> UsageError:
        return UsageError(f"{self._label}, line {line}: {cause}")


def _choose_delimiters(colsep: str | None) -> str:
    if colsep is None:
        return _DELIMITERS
    delimiter = colsep.replace("\\t", "\t")
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise UsageError(f"--colsep {colsep!r} cannot separate the cells of --csv; give one character, such as ';'")
    return delimiter


def _find_layout(head: list[str], delimiter: str, wanted: set[str]) -> _Layout | None:
    """How `head` reads with this delimiter, or None if it then has no rows."""
    records = list(_skim(head, delimiter))
    if not records:
        return None
    found = [len(wanted.intersection(map(_normalize, record.cells))) for record in records]
    if any(found):
        position = max(range(len(records)), key=lambda each: (found[each], _width(records[each].cells) > 1))
    else:
        position = _count_titles(records)
    header, rows = records[position], records[position + 1 :]
    width = _width(header.cells)
    is_plain = set(_DELIMITERS).isdisjoint("".join(header.cells))
    fit = sum(1 if _fits(row.cells, width) else -1 for row in rows)
    is_spaced = all(len(cells) > 1 and cells[1].startswith(" ") for _, cells in records[position:])
    return _Layout(found[position], width > 1, is_plain, fit, -position, width, delimiter, header, is_spaced)


def _skim(lines: Iterable[str], delimiter: str) -> Iterator[_Record]:
    """The records that are not empty, as far as they can be read. Faults are reported when the sheet is read whole."""
    reader, line = csv.reader(lines, delimiter=delimiter), 1
    try:
        for cells in reader:
            if _width(cells):
                yield _Record(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        return


def _count_titles(records: list[_Record]) -> int:
    """A title fills only its first cell. If no row of names follows such rows, they are a sheet of one column."""
    for position, record in enumerate(records):
        if _width(record.cells) > 1:
            return 0 if all(map(_NUMBER.fullmatch, record.cells)) else position
    return 0


def _width(cells: list[str]) -> int:
    """The number of cells, without the blank ones at the end."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _fits(cells: list[str], width: int) -> bool:
    return _width(cells) <= width <= len(cells)


def _normalize(name: str) -> str:
    return " ".join(name.split()).lower()
