"""Turning the ids and filters that a user gives into a Selection."""

from collections.abc import Iterable
from enum import StrEnum
from functools import partial
from typing import TypedDict

from ptaskd.errors import UsageError, suggestion
from ptaskd.model import options, units
from ptaskd.model.task import Reason, Selection, State, Task

Which = int | str | range | Task | Iterable[int | str | Task]
"""An id, text such as `3-9`, a range, a Task, or several of these."""


class Filters(TypedDict, total=False):
    """These narrow a selection. `all=True` selects every task."""

    state: State | str | Iterable[State | str] | None
    reason: Reason | str | Iterable[Reason | str] | None
    queue: str | None
    name: str | None
    all: bool


def parse_selection(which: Iterable[Which], filters: Filters, older_than: object = None) -> Selection | None:
    """Returns None if the user gave neither ids nor filters."""
    parsers: dict[str, options.Parser] = {
        "state": partial(_members, State),
        "reason": partial(_members, Reason),
        "queue": options.word,
        "name": options.label,
        "all": options.switch,
        "older_than": units.duration,
    }
    given = options.parse_keys({**filters, "older_than": older_than}, parsers)
    named, spans = False, list[tuple[int, int]]()
    for each in which:
        named = True
        spans += [_span(each)] if isinstance(each, str) or not isinstance(each, Iterable) else map(_span, each)
    if not (named or any(given.values()) or "older_than" in given):
        return None
    return Selection(
        ids=tuple(first for first, last in spans if first == last),
        ranges=tuple((first, last) for first, last in spans if first < last),
        states=given.get("state", ()),
        reasons=given.get("reason", ()),
        queue=given.get("queue"),
        name=given.get("name"),
        older_than=given.get("older_than"),
        nothing=named and not spans,
    )


def require_selection(chosen: Selection | None, verb: str) -> Selection:
    if chosen is None:
        raise UsageError(
            f"say which tasks to {verb}: ids such as 7 or 3-9, --state, --reason, --queue, --name, or --all"
        )
    return chosen


def parse_id(which: int | str | Task) -> int:
    first, last = _span(which, "'ptaskd list' shows the ids, and selects with --name or --queue")
    if first != last:
        raise UsageError(f"{which} is a range; give one id")
    return first


def _span(which: object, advice: str = "to select by name or by queue, use --name or --queue") -> tuple[int, int]:
    try:
        span = options.id_range(which.id if isinstance(which, Task) else which)
    except ValueError as error:
        raise UsageError(str(error)[:200]) from None
    if span is None:
        if which in list(State):
            advice = f"'ptaskd list --state {which}' shows such tasks, and other commands take --state too"
        raise UsageError(f"{which!r:.80} is not an id or a range such as 3-9; {advice}")
    return span


def _members(kind: type[StrEnum], value: object) -> tuple[StrEnum, ...]:
    """The states or the reasons that one or several words name. A word may list some, with commas."""
    words = (
        [str(each) for each in value] if isinstance(value, Iterable) and not isinstance(value, str) else [str(value)]
    )
    names = [name for word in words for name in word.split(",")]
    for name in names:
        if name not in list(kind):
            raise ValueError(f"{name!r:.80} is not a {kind.__name__.lower()}; {suggestion(name[:80], map(str, kind))}")
    return tuple(map(kind, names))
