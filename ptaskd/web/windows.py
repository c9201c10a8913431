"""The window of time that a page shows: how a URL names it, and the marks on its axis. Times are the server's."""

import math
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from starlette.requests import Request

from ptaskd.errors import UsageError
from ptaskd.model import units
from ptaskd.model.history import Window
from ptaskd.web.query import parse_query

SHORTEST, LONGEST = 0.01, 3650 * 86400.0
"""The seconds that a window may last."""
_YEARS = range(1990, 3000)
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_STEPS = (
    *(0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30),
    *(count * _MINUTE for count in (1, 2, 5, 10, 15, 30)),
    *(count * _HOUR for count in (1, 2, 3, 6, 12)),
    *(count * _DAY for count in (1, 2, 7, 14, 30, 90, 180, 365, 730)),
)
_MOST_TICKS = 8


class Tick(NamedTuple):
    percent: float
    label: str


def read_query(request: Request) -> dict[str, str]:
    """The query of a page that takes a window and nothing else."""
    return parse_query(request, {"range": str, "until": str})


def parse_window(query: Mapping[str, str], now: float) -> Window | None:
    """The `range` that ends at `until`: by default an hour, and now. None if the query has neither."""
    length, until = query.get("range"), query.get("until")
    if not length and not until:
        return None
    end = _parse_time(until) if until else now
    return Window(end - (_parse_length(length) if length else _HOUR), end)


def _parse_length(text: str) -> float:
    try:
        if SHORTEST <= (seconds := units.duration(text)) <= LONGEST:
            return seconds
    except ValueError:
        pass
    raise UsageError(f"range: {text!r:.80} is not a duration from 10ms to 3650d, such as 15m")


def _parse_time(text: str) -> float:
    try:
        if (moment := datetime.fromisoformat(text)).year in _YEARS:
            return moment.timestamp()
    except ValueError:
        pass
    raise UsageError(f"until: {text!r:.80} is not a time from {_YEARS[0]} to {_YEARS[-1]}, such as 2030-01-31T18:00")


def query_for(window: Window) -> dict[str, str]:
    """What `parse_window` reads back, to a millisecond."""
    seconds = min(max(window.seconds, SHORTEST), LONGEST)
    return {"range": f"{seconds:.3f}s", "until": local(window.end).isoformat(timespec="milliseconds")}


def local(time: float) -> datetime:
    return datetime.fromtimestamp(time).astimezone()


def percent(window: Window, time: float) -> float:
    """Where `time` lies across the window, from 0 to 100."""
    return min(max(100 * (time - window.start) / window.seconds, 0), 100)


def round_times(window: Window, most: int, shortest: float = 0) -> list[float]:
    """Evenly spaced times that are round on the local clock, and cover the window in about `most` steps or fewer."""
    step = next((step for step in _STEPS if step >= max(window.seconds / most - 1e-6, shortest)), _STEPS[-1])
    zone_offset = local(window.end).utcoffset()
    offset = zone_offset.total_seconds() if zone_offset else 0.0
    first, last = (math.floor((time + offset) / step) for time in window)
    return [number * step - offset for number in range(first, last + 2)]


def ticks(window: Window) -> list[Tick]:
    """Those at the very edges are left out, since their labels would not fit."""
    times = round_times(window, _MOST_TICKS)
    step = times[1] - times[0]
    return [Tick(percent(window, time), _label(time, step)) for time in times if 4 < percent(window, time) < 96]


def _label(time: float, step: float) -> str:
    moment = local(time)
    if step >= 90 * _DAY:
        return f"{moment:%b %Y}"
    if step >= _DAY:
        return f"{local(time + _HOUR):%b %-d}"  # a change to daylight saving time must not move it to the day before
    if step >= _MINUTE:
        return f"{moment:%H:%M}" if moment.hour or moment.minute else f"{moment:%b %-d}"
    return f"{moment:%H:%M:%S}" if step >= 1 else f"{moment:%M:%S.%f}"[:-3]


def describe(window: Window) -> str:
    """Such as "2030-01-31 17:00:00 to 18:00:00 CET"."""
    start, end = map(local, window)
    day = "" if start.date() == end.date() else f"{end:%Y-%m-%d} "
    return f"{start:%Y-%m-%d %H:%M:%S} to {day}{end:%H:%M:%S %Z}"


def show_step(seconds: float) -> str:
    """A step of `round_times` that is a second or more, as it reads after "per": "minute", or "5 minutes"."""
    names = {"day": _DAY, "hour": _HOUR, "minute": _MINUTE, "second": 1}
    name, length = next((name, length) for name, length in names.items() if seconds >= length)
    return name if seconds == length else f"{seconds / length:.0f} {name}s"
