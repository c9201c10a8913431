"""The times of a schedule, and which of them is due. Only a cron expression imports cronsim and zoneinfo."""

import math
from datetime import UTC, datetime, tzinfo
from functools import cache, lru_cache
from typing import NamedTuple

ON_TIME = 60.0
"""A time that no pool has handled within this many seconds was missed."""
CORRECTION = 3 * 3600.0
"""A clock that goes back further than this was wrong before, as cron(8) also assumes."""
LOCAL_ZONE_FILE = "/etc/localtime"

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Timing(NamedTuple):
    """Either `cron` with its `timezone`, or `every` in seconds."""

    cron: str | None
    every: float | None
    timezone: str | None


class Progress(NamedTuple):
    """How far a schedule has got. The columns of the table `schedules` explain the fields."""

    since: float
    handled_until: float
    last_time: float | None = None
    last_task: int | None = None

    def is_ahead_of(self, now: float) -> bool:
        """Whether it was recorded by a clock so far ahead that waiting for that time would silence the schedule."""
        return self.handled_until > now + CORRECTION


def next_time(timing: Timing, progress: Progress) -> float:
    """The first time that is not handled yet. Raises ValueError for an expression or a zone that is of no use."""
    time = _time_after(timing, progress.since, progress.handled_until)
    return _time_after(timing, progress.since, time) if time == progress.last_time else time


def due_time(timing: Timing, progress: Progress, catch_up: bool, now: float) -> float | None:
    """The time that should have a task now, if any. One task stands for all the times that have passed."""
    if not catch_up:
        progress = progress._replace(handled_until=max(progress.handled_until, now - ON_TIME))
    time = next_time(timing, progress)
    return time if time <= now else None


@cache
def load_zone(name: str) -> tzinfo:
    if name == "UTC":  # it needs no zone files, which a container may lack
        return UTC
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    try:
        if name == LOCAL_ZONE_FILE:
            with open(name, "rb") as file:
                return ZoneInfo.from_file(file)
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(
            f"timezone: this machine knows no zone {name!r:.80}; "
            'give one such as "Europe/Berlin" or "UTC", or install tzdata'
        ) from None


def _time_after(timing: Timing, since: float, after: float) -> float:
    if timing.every is None:
        assert timing.cron and timing.timezone
        return _match_after(timing.cron, timing.timezone, after)
    periods = math.floor((after - since) / timing.every)
    while (time := since + periods * timing.every) <= after:  # the division may have been rounded either way
        periods += 1
    return time


@lru_cache(maxsize=2048)
def _match_after(expression: str, zone: str, after: float) -> float:
    from cronsim import CronSim, CronSimError

    start = datetime.fromtimestamp(math.floor(after), load_zone(zone))
    try:
        matches = CronSim(_NICKNAMES.get(expression.strip().lower(), expression), start)
    except CronSimError as error:
        raise ValueError(
            f"cron: {expression!r:.80} is not valid ({str(error).lower()}); "
            'give minute, hour, day of month, month and day of week, as in "30 2 * * *"'
        ) from None
    for match in matches:
        if match.timestamp() > after:  # in an hour that is repeated, a match may lie in its first run
            return match.timestamp()
    raise ValueError(f"cron: {expression!r:.80} never matches; check that its days occur in its months")
