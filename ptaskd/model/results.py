"""The table of `ptaskd results`: what a task's last line says, the names of the columns, and the order of the rows."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

Value = str | int | float | bool | None
Row = dict[str, Value]

MAX_RESULT_LINE = 500 << 10
"""It is less than the end of a stream that PostgreSQL keeps for other hosts, so all hosts see the same table."""
MAX_COLUMNS = 1000
SHORT_TAIL = 4096
FIRST_COLUMNS, LAST_COLUMNS = ("id", "name", "state"), ("seconds", "peak_memory")

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_SURROGATE = re.compile("[\ud800-\udfff]")


class Results(NamedTuple):
    columns: list[str]
    rows: list[Row]
    """A row has only the columns for which its task has a value."""

    def whole_rows(self) -> Iterable[Row]:
        blank: Row = dict.fromkeys(self.columns)
        return (blank | row for row in self.rows)


def _finite(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
_TERMINAL_CODES = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
"""Colours and cursor movements, which a task on a terminal may print around its JSON."""


def last_object(read_tail: Callable[[int], bytes]) -> Row:
    """The last line that is not blank, made flat, if it is a JSON object. A ValueError says why it is too large.

    `read_tail` gives that many bytes from the end of the output, or all of it.
    """
    for size in (SHORT_TAIL, MAX_RESULT_LINE + SHORT_TAIL):
        tail = read_tail(size)
        text = _TERMINAL_CODES.sub(b"", tail).rstrip()
        if text and not text.endswith(b"}"):
            return {}
        start = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        if start or len(tail) < size:
            break
    if len(text) - start > MAX_RESULT_LINE or (text and not start and len(tail) >= size):
        raise ValueError(f"is longer than {MAX_RESULT_LINE >> 10} KiB")
    return _parse_object(text[start:].lstrip())


def _parse_object(line: bytes) -> Row:
    if not line.startswith(b"{"):
        return {}
    try:
        return flatten(_DECODER.decode(line.decode(errors="replace")))
    except json.JSONDecodeError:
        return {}
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    except ValueError:
        raise ValueError("has a whole number with too many digits") from None


def flatten(values: Mapping[str, Any]) -> Row:
    """Nested values become JSON text, and what UTF-8 cannot encode becomes the replacement character."""
    row: Row = {}
    for name, value in values.items():
        if isinstance(value, (list, dict)):
            value = json.dumps(value, ensure_ascii=False)
        row[_encodable(name)] = _encodable(value) if isinstance(value, str) else value
    return row


def _encodable(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)


def name_columns(keys: Collection[str], prefix: str, taken: Collection[str]) -> dict[str, str]:
    """The column for each key: the key itself, or if that is taken, the key with `prefix` before it."""
    used, columns = {*taken, *keys}, {}
    for key in keys:
        column = key
        if key in taken:
            while column in used:
                column = prefix + column
            used.add(column)
        columns[key] = column
    return columns


def as_number(value: Value) -> int | float | None:
    """The value if it is a number, or text that spells one."""
    if not isinstance(value, str):
        return None if isinstance(value, bool) else value
    if not _NUMBER.fullmatch(value):
        return None
    return int(value) if len(value) < 100 and value.lstrip("+-").isdigit() else float(value)


def sort_rows(rows: Iterable[Row], column: str, descending: bool) -> list[Row]:
    """In either direction, numbers come first, then text, and then the rows with no value. Ties keep their order."""
    numbers: list[tuple[float, Row]] = []
    texts: list[tuple[str, Row]] = []
    missing = []
    for row in rows:
        if (value := row.get(column)) is None or value == "":
            missing.append(row)
        elif (number := as_number(value)) is None:
            texts.append((str(value), row))
        else:
            numbers.append((number, row))
    numbers.sort(key=lambda pair: pair[0], reverse=descending)
    texts.sort(key=lambda pair: pair[0], reverse=descending)
    return [*(row for _, row in numbers), *(row for _, row in texts), *missing]
