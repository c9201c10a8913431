"""A filter of tasks and a place in their list, as the query of a URL writes them."""

import re
from collections.abc import Mapping
from enum import StrEnum
from functools import partial
from typing import Any

from starlette.requests import Request

from ptaskd.client.selection import parse_members
from ptaskd.client.session import Session
from ptaskd.errors import UsageError
from ptaskd.model import options
from ptaskd.model.task import Reason, Selection, State
from ptaskd.store.task_pages import Position, TaskFilter
from ptaskd.web.query import parse_id, parse_query


def _member(kind: type[StrEnum], value: object) -> StrEnum:
    member, *others = parse_members(kind, value)
    if others:
        raise ValueError(f"{value!r:.80} is a list; give one {kind.__name__.lower()}")
    return member


_FILTER: dict[str, options.Parser] = {
    "state": partial(_member, State),
    "queue": options.word,
    "name": options.label,
    "reason": partial(_member, Reason),
    "exit_code": options.whole(0),
    "signal": options.whole(1),
    "host": options.label,
    "parent": parse_id,
    "child": parse_id,
}


def parse_filter(
    request: Request, session: Session, others: Mapping[str, options.Parser]
) -> tuple[TaskFilter, dict[str, Any]]:
    """The filter, and the values of the keys in `others`."""
    given = parse_query(request, {**_FILTER, **others})
    for one, other in (("parent", "child"), ("after", "before")):
        if one in given and other in given:
            raise UsageError(f"the address has both {one!r} and {other!r}; give one")
    wanted = TaskFilter(**{key: given.pop(key) for key in _FILTER if key in given})
    session.resolve(Selection(queue=wanted.queue))
    return wanted, given


def as_query(wanted: TaskFilter) -> dict[str, Any]:
    return {key: value for key, value in wanted._asdict().items() if value is not None}


def parse_position(value: object) -> Position:
    match = re.fullmatch(r"(?:([0-9]{1,18})\.)?([0-9]{1,18})", str(value))
    if not match:
        raise ValueError(f"{value!r:.80} is not a place in the list; give a task's id, or leave it out")
    return int(match[1] or 0), int(match[2])


def show_position(position: Position | None) -> str | None:
    return position and "{}.{}".format(*position).removeprefix("0.")
