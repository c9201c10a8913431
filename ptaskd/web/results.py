"""The results of a sweep as a table that sorts by any column. Its rows are those of `ptaskd results`."""

import json
import math
import shlex
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ptaskd.client.results import read_sorted_results
from ptaskd.client.session import Session
from ptaskd.model import options
from ptaskd.model.escaping import printable
from ptaskd.model.results import LAST_COLUMNS, Row, Value, as_number
from ptaskd.model.task import State
from ptaskd.model.units import show_size
from ptaskd.report.text import clip
from ptaskd.store import sweeps, task_pages
from ptaskd.web.pages import render, with_session
from ptaskd.web.task_filter import as_query, parse_filter

MOST_ROWS = 2000
MOST_COLUMNS = 50
PAGE_SIZE = 100
_LONGEST_CELL = 40
_LONGEST_FLOAT = 8
_LONGEST_TOOLTIP = 200


class Column(NamedTuple):
    name: str
    is_numeric: bool


class Cell(NamedTuple):
    text: str
    tooltip: str | None = None
    """The value, if `text` rounds or cuts it."""


def _parse_order(value: object) -> str:
    if value not in ("ascending", "descending"):
        raise ValueError(f"{value!r:.80} is neither ascending nor descending")
    return str(value)


@with_session
def show_results(request: Request, session: Session) -> Response:
    wanted, given = parse_filter(request, session, {"sort": str, "order": _parse_order, "page": options.whole(1)})
    sort, order, query = given.get("sort", "id"), given.get("order", "ascending"), as_query(wanted)
    notes: list[str] = []
    with session.store.snapshot() as transaction:
        names = sweeps.find_sweeps(transaction)
        found = task_pages.find(session.store, wanted, MOST_ROWS, None, descending=True)
        ids = sorted(task for _, task in found.positions)
        columns, rows = read_sorted_results(session, ids, [(sort, order == "descending")], notes.append)
    pages = max(1, math.ceil(len(rows) / PAGE_SIZE))
    page = min(given.get("page", 1), pages)
    shown = rows[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]
    flags = [word for key in ("state", "reason", "queue", "name") if key in query for word in (f"--{key}", query[key])]
    context = {
        "wanted": wanted,
        "query": query,
        "sweeps": names,
        "most_counted": sweeps.MOST_COUNTED,
        "queues": sorted(set(session.queue_names())),
        "states": list(State),
        "columns": [Column(name, _is_numeric(shown, name)) for name in _fitting(columns, wanted)],
        "hidden_columns": max(0, len(columns) - MOST_COLUMNS),
        "rows": shown,
        "cell": _cell,
        "count": len(rows),
        "is_cut": found.rest is not None,
        "gave_up": found.gave_up,
        "command": shlex.join(["ptaskd", "results", *flags]),
        "notes": notes,
        "sort": sort,
        "order": order,
        "page": page,
        "pages": pages,
    }
    return render(request, "results.html", context)


def _fitting(columns: list[str], wanted: task_pages.TaskFilter) -> list[str]:
    """The name of a sweep is the page's title, and so needs no column."""
    kept = [*columns[: -len(LAST_COLUMNS)][: MOST_COLUMNS - len(LAST_COLUMNS)], *LAST_COLUMNS]
    return [name for name in kept if name != "name" or not wanted.name or wanted.has_glob]


def _is_numeric(rows: list[Row], column: str) -> bool:
    values = (row.get(column) for row in rows)
    return column not in ("id", "name") and all(value is None or as_number(value) is not None for value in values)


def _cell(column: str, value: Value) -> Cell:
    if value is None:
        return Cell("")
    if column in LAST_COLUMNS:
        return Cell(f"{value:.3f}" if column == "seconds" else show_size(float(value)))
    text = value if isinstance(value, str) else json.dumps(value)
    whole = printable(text[:_LONGEST_TOOLTIP]) + ("…" if len(text) > _LONGEST_TOOLTIP else "")
    short = f"{value:.6g}" if isinstance(value, float) and len(text) > _LONGEST_FLOAT else clip(whole, _LONGEST_CELL)
    return Cell(short, None if short == whole else whole)


routes = [Route("/results", show_results)]
