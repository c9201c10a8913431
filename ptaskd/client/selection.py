"""Turning the ids, names and filters that a user gives into a Selection."""

from collections.abc import Iterable
from enum import StrEnum
from functools import partial
from typing import TypedDict

from ptaskd.errors import UsageError, suggestion
from ptaskd.model import options, units
from ptaskd.model.task import Reason, Selection, State, Task

Which = int | str | range | Task | Iterable[int | str | Task]
"""An id, text such as `3-9`, a name, `last`, a range, a Task, or several of these."""


class Filters(TypedDict, total=False):
    """These narrow a selection. `all=True` selects every task."""

    state: State | str | Iterable[State | str] | None
    reason: Reason | str | Iterable[Reason | str] | None
    queue: str | None
    name: str | None
    all: bool


def parse_selection(
    which: Iterable[Which], filters: Filters, older_than: object = None, since: object = None
) -> Selection | None:
    """Returns None if the user gave no ids, names or filters."""
    parsers: dict[str, options.Parser] = {
        "state": partial(parse_members, State),
        "reason": partial(parse_members, Reason),
        "queue": options.word,
        "name": options.label,
        "all": options.switch,
        "older_than": units.duration,
        "since": units.duration,
    }
    given = options.parse_keys({**filters, "older_than": older_than, "since": since}, parsers)
    named, parts = False, list[tuple[int, int] | str]()
    for each in which:
        named = True
        parts += [_part(each)] if isinstance(each, str) or not isinstance(each, Iterable) else map(_part, each)
    if not (named or any(given.values()) or "older_than" in given or "since" in given):
        return None
    spans = [part for part in parts if not isinstance(part, str)]
    return Selection(
        ids=tuple(first for first, last in spans if first == last),
        ranges=tuple((first, last) for first, last in spans if first < last),
        names=tuple(part for part in parts if isinstance(part, str)),
        states=given.get("state", ()),
        reasons=given.get("reason", ()),
        queue=given.get("queue"),
        name=given.get("name"),
        older_than=given.get("older_than"),
        since=given.get("since"),
        nothing=named and not parts,
    )


def require_selection(chosen: Selection | None, verb: str) -> Selection:
    if chosen is None:
        raise UsageError(
            f"say which tasks to {verb}: ids such as 7 or 3-9, names, last, "
            "--state, --reason, --queue, --name, or --all"
        )
    return chosen


def parse_one(which: int | str | Task) -> int | str:
    """An id, or a name."""
    if isinstance(part := _part(which), str):
        return part
    first, last = part
    if first != last:
        raise UsageError(f"{which} is a range; give one id")
    return first


def parse_id(which: int | str | Task) -> int:
    if isinstance(task := parse_one(which), str):
        raise UsageError(f"{which!r:.80} is not an id; 'ptaskd list' shows the ids")
    return task


def _part(which: object) -> tuple[int, int] | str:
    """The first and the last id of a range, or a name."""
    try:
        if span := options.id_range(which.id if isinstance(which, Task) else which):
            return span
    except ValueError as error:
        raise UsageError(str(error)[:200]) from None
    try:
        if which and isinstance(which, str):
            return options.label(which)
    except ValueError as error:
        raise UsageError(f"{which!r:.80} is not an id, and a name {error}") from None
    raise UsageError(f"{which!r:.80} is not an id, a range such as 3-9, or a name")


def parse_members(kind: type[StrEnum], value: object) -> tuple[StrEnum, ...]:
    """The states or the reasons that one or several words name. A word may list some, with commas."""
    words = (
        [str(each) for each in value] if isinstance(value, Iterable) and not isinstance(value, str) else [str(value)]
    )
    names = [name for word in words for name in word.split(",")]
    for name in names:
        if name not in list(kind):
            raise ValueError(f"{name!r:.80} is not a {kind.__name__.lower()}; {suggestion(name[:80], map(str, kind))}")
    return tuple(map(kind, names))
