"""How many tasks a host reserves ahead, and for how long. `duration` is the time that one dispatch takes."""

from math import exp

RECORD_EVERY = 0.03
"""While tasks are reserved, the journal is recorded and the ready list is filled up this often, in seconds."""
MOST_RESERVED = 2000

_RESERVE_AHEAD = 0.055
_GIVE_BACK_AFTER = 0.1
_FEWEST_RESERVED = 4
_RATE_WINDOW = 0.1
_LONGEST_DURATION = 0.5


def recent_rate(rate: float, ended: int, elapsed: float) -> float:
    """A moving average of attempts a second, after `ended` more in the `elapsed` seconds since `rate`."""
    elapsed = max(elapsed, 1e-6)
    kept = exp(-elapsed / _RATE_WINDOW)
    return kept * rate + (1 - kept) * ended / elapsed


def typical_duration(duration: float, latest: float) -> float:
    """A moving average, which one long wait for the store's lock does not throw off."""
    return 0.8 * duration + 0.2 * min(latest, 4 * duration + 0.02, _LONGEST_DURATION)


def list_length(rate: float, duration: float) -> int:
    """Enough tasks to last until the next dispatch has ended. With long tasks that is none."""
    length = int(rate * (_RESERVE_AHEAD + 2 * duration))
    return min(length, MOST_RESERVED) if length >= _FEWEST_RESERVED else 0


def has_waited_too_long(age: float, duration: float) -> bool:
    """Whether the list's first entry is so old that it should go back, because the host's tasks have turned slow."""
    return age > _GIVE_BACK_AFTER + 3 * duration
