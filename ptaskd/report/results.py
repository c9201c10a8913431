"""The three forms of `ptaskd results`: a table, CSV and JSON Lines. In each, what a task printed stays text."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from ptaskd.model.escaping import printable
from ptaskd.model.results import Results, Value, as_number
from ptaskd.model.units import show_size
from ptaskd.report import text

_WIDEST_COLUMN = 40
_FORMULA = re.compile(r"[\t\r\n]|[\s\0]*[-+=@\uff0d\uff0b\uff1d\uff20]")
"""How a cell begins that a spreadsheet may evaluate. Some also take the full-width signs."""
_CELLS: dict[str, Callable[[Any], str]] = {
    "seconds": lambda seconds: "-" if seconds is None else f"{seconds:.3f}",
    "peak_memory": lambda size: "-" if size is None else show_size(size),
}


def json_lines(results: Results) -> Iterator[str]:
    return map(json.dumps, results.whole_rows())


class _LineMaker:
    """Has `csv.writer` return each row, without its line end. Given only LF for that, it might not quote a CR."""

    def write(self, line: str) -> str:
        return line.removesuffix("\r\n")


def csv_lines(results: Results, for_terminal: bool) -> Iterator[str]:
    writer = csv.writer(_LineMaker())
    yield writer.writerow([_csv_cell(column, for_terminal) for column in results.columns])
    for row in results.rows:
        yield writer.writerow([_csv_cell(row.get(column), for_terminal) for column in results.columns])


def _csv_cell(value: Value, for_terminal: bool) -> str:
    if not isinstance(value, str):
        return _as_text(value)
    if _FORMULA.match(value) and as_number(value) is None:
        value = f"'{value}"
    return printable(value) if for_terminal else value


def table_lines(results: Results, for_terminal: bool, colour: bool) -> Iterator[str]:
    """Long cells are cut only for a terminal. Elsewhere they push the rest of their own row to the right."""
    columns = [_table_column(results, name, for_terminal, colour) for name in results.columns]
    lines = map("  ".join, zip(*columns, strict=True))
    yield text.paint(next(lines), text.BOLD if colour else None)
    yield from lines


def _table_column(results: Results, name: str, for_terminal: bool, colour: bool) -> list[str]:
    """The title and each cell, padded. Numbers are aligned to the right."""
    values = [row.get(name) for row in results.rows]
    is_numeric = name != "name" and all(value is None or as_number(value) is not None for value in set(values))
    cells = [printable(name), *map(_CELLS.get(name, _table_cell), values)]
    shown = {cell: text.clip(cell, _WIDEST_COLUMN) if for_terminal else cell for cell in set(cells)}
    width = min(max(map(text.cells, shown.values())), _WIDEST_COLUMN)
    shades = {str(state): shade for state, shade in text.COLOURS.items()} if colour and name == "state" else {}
    padded = {cell: text.paint(text.pad(shown[cell], width, is_numeric), shades.get(cell)) for cell in shown}
    return [padded[cell] for cell in cells]


def _table_cell(value: Value) -> str:
    return printable(_as_text(value)) or "-"


def _as_text(value: Value) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    return "" if value is None else str(value)
