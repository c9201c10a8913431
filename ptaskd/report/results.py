"""The three forms of `ptaskd results`: a table, CSV and JSON Lines. In each, what a task printed stays text."""

import csv
import json
import re
from collections.abc import Iterator

from ptaskd.model.escaping import printable
from ptaskd.model.results import Results, Value, as_number
from ptaskd.model.task import State
from ptaskd.model.units import show_size
from ptaskd.report import text

_WIDEST_COLUMN = 40
_FORMULA = re.compile(r"[\t\r\n]|[\s\0]*[-+=@\uff0d\uff0b\uff1d\uff20]")
"""How a cell begins that a spreadsheet may evaluate. Some also take the full-width signs."""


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


def _table_column(results: Results, name: str, for_terminal: bool, colour: bool) -> Iterator[str]:
    """The title and each cell, padded. Numbers are aligned to the right."""
    values = [row.get(name) for row in results.rows]
    is_numeric = name != "name" and all(value is None or as_number(value) is not None for value in values)
    cells = [printable(name), *(_table_cell(name, value) for value in values)]
    if for_terminal:
        cells = [text.clip(cell, _WIDEST_COLUMN) for cell in cells]
    width = min(max(map(text.cells, cells)), _WIDEST_COLUMN)
    yield text.pad(cells[0], width, is_numeric)
    for cell in cells[1:]:
        shade = text.COLOURS.get(State(cell)) if colour and name == "state" else None
        yield text.paint(text.pad(cell, width, is_numeric), shade)


def _table_cell(column: str, value: Value) -> str:
    if column == "peak_memory" and isinstance(value, int):
        return show_size(value)
    if column == "seconds" and isinstance(value, float):
        return f"{value:.3f}"
    return printable(_as_text(value)) or "-"


def _as_text(value: Value) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    return "" if value is None else str(value)
