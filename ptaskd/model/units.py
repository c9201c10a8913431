"""Durations, sizes, rates and times, as users write them. Each parser raises ValueError."""

import re
from datetime import datetime, time, timedelta

LONGEST = 100 * 365 * 86400
LARGEST = 1 << 60
_LATEST = 253_402_128_000
"""The Unix time of 9999-12-30, which has a date in every time zone. A later time counts as this one."""
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_PART = _NUMBER + "(ms|s|m|h|d)"


def duration(value: object) -> float:
    """Seconds, from a number, a timedelta or text such as `200ms` and `1h30m`."""
    seconds = -1.0
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = min(value, LONGEST + 1)
    elif isinstance(value, str) and re.fullmatch(_NUMBER, value):
        seconds = float(value)
    elif isinstance(value, str) and re.fullmatch(f"(?:{_PART})+", value):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, value))
    if not 0 <= seconds <= LONGEST:
        raise ValueError(f"{value!r:.80} is not a duration up to 100 years, such as 90, 0.5, 200ms, 1h30m or 7d")
    return float(seconds)


def size(value: object) -> int:
    """Bytes, from a number or text such as `64M`. The units are powers of 1024."""
    match = re.fullmatch(_NUMBER + r" ?(?:([KMGT])(?:i?B)?|B)?", str(value), re.IGNORECASE)
    if not match or len(match[1]) > 18:
        raise ValueError(f"{value!r:.80} is not a size, such as 4096, 512K, 64M or 2G")
    count = int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))
    if count > LARGEST:
        raise ValueError(f"{value!r:.80} is more than the largest size, which is 1048576T")
    return count


def spacing(value: object) -> float:
    """The seconds between two starts, from a rate such as `10/s`."""
    match = re.fullmatch(_NUMBER + "/([smh])", str(value))
    if not match or not float(match[1]):
        raise ValueError(f"{value!r:.80} is not a rate above zero, such as 10/s, 30/m or 100/h")
    seconds = _SECONDS[match[2]] / float(match[1])
    if not 1e-9 <= seconds <= LONGEST:
        raise ValueError(f"{value!r:.80} is not a rate from one in 100 years to 1000000000/s")
    return seconds


def moment(value: object) -> float:
    """A Unix time, from a datetime, ISO 8601 text (local without an offset) or `HH:MM`."""
    try:
        if isinstance(value, datetime):
            return min(value.timestamp(), _LATEST)
        if isinstance(value, str) and re.fullmatch(r"\d?\d:\d\d(:\d\d)?", value):
            hour, _, rest = value.partition(":")
            return _next_time_of_day(time.fromisoformat(f"{hour:0>2}:{rest}"), datetime.now())
        if isinstance(value, str):
            return min(datetime.fromisoformat(value).timestamp(), _LATEST)
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{value!r:.80} is not a time, such as 14:30, 2027-01-31T09:00 or 2027-01-31T09:00Z")


def _next_time_of_day(wanted: time, now: datetime) -> float:
    today = datetime.combine(now.date(), wanted)
    return (today if today > now else today + timedelta(days=1)).timestamp()


def show_time(unix_time: float) -> str:
    """The local date and time, to the second."""
    return f"{datetime.fromtimestamp(unix_time):%Y-%m-%d %H:%M:%S}"


def show_duration(seconds: float) -> str:
    """`seconds`, rounded for a reader, in a form that `duration` reads back."""
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s"


def show_size(count: float) -> str:
    """`count` bytes, rounded for a reader."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.1f}".removesuffix(".0") + f" {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
