"""The progress bar of `wait` and `run`: one line at the bottom of a terminal."""

import time
from collections import deque
from typing import NamedTuple, TextIO

from ptaskd.model.units import show_duration
from ptaskd.report import text

_WINDOW = 30.0
_FEWEST_SAMPLES = 16
_REDRAW_EVERY = 0.1


class _Sample(NamedTuple):
    at: float
    done: int


class MovingRate:
    """How fast tasks have ended over the last half minute, or over the last few if they are slow."""

    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque()

    def update(self, done: int, now: float) -> float:
        """Note that `done` tasks have ended by `now`, and return the rate in tasks per second."""
        samples = self._samples
        if not samples or samples[-1].done != done:
            samples.append(_Sample(now, done))
        while len(samples) > _FEWEST_SAMPLES and samples[1].at < now - _WINDOW:
            samples.popleft()
        then, before = samples[0]
        return (done - before) / (now - then) if now > then else 0.0


def show_rate(rate: float) -> str:
    for unit, seconds in (("s", 1), ("min", 60)):
        if rate * seconds >= 1 or not rate:
            decimals = 1 if 0 < rate * seconds < 10 else 0
            return f"{rate * seconds:,.{decimals}f}/{unit}"
    return f"{rate * 3600:.1f}/h"


def time_left(left: int, rate: float) -> str:
    return f"{show_duration(max(1, round(left / rate)))} left" if rate and left else ""


class Bar:
    """Draws nothing unless `stream` is a terminal. Call `clear` before writing anything else there."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.shown = text.is_screen(stream)
        self._colour = text.wants_colour(stream)
        self._rate = MovingRate()
        self._draw_at = time.monotonic() + 2 * _REDRAW_EVERY
        self._visible = False

    def is_due(self) -> bool:
        return self.shown and time.monotonic() >= self._draw_at

    def update(self, done: int, left: int, note: str = "", more_to_come: bool = False) -> None:
        rate = self._rate.update(done, now := time.monotonic())
        if not self.is_due():
            return
        width = (text.width_of(self._stream) or 80) - 1
        length = min(24, width // 4)
        filled = length * done // max(1, done + left)
        if more_to_come:
            fields = [f"{done:,}/{done + left:,}+", show_rate(rate), note]
        else:
            fields = [f"{done:,}/{done + left:,}", show_rate(rate), time_left(left, rate), note]
        line = text.clip("  ".join(filter(None, fields)), width - length - 1)
        bar = text.paint("━" * filled, text.GREEN if self._colour else None)
        bar += text.paint("─" * (length - filled), text.DIM if self._colour else None)
        self._write(f"\r{bar} {line}\033[K")
        self._visible, self._draw_at = True, now + _REDRAW_EVERY

    def clear(self) -> None:
        if self._visible:
            self._write("\r\033[K")
            self._visible = False

    def _write(self, content: str) -> None:
        self._stream.write(content)
        self._stream.flush()
