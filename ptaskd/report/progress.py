"""The progress bar of `wait` and `run`: one line at the bottom of a terminal."""

import time
from collections import deque
from typing import TextIO

from ptaskd.model.units import show_duration
from ptaskd.report import text

_WINDOW = 30.0
_REDRAW_EVERY = 0.1


class Pace:
    """How fast tasks have ended over the last half minute, or over the last few if they are slow."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def rate(self, done: int, now: float) -> float:
        samples = self._samples
        if not samples or samples[-1][1] != done:
            samples.append((now, done))
        while len(samples) > 16 and samples[1][0] < now - _WINDOW:
            samples.popleft()
        then, before = samples[0]
        return (done - before) / (now - then) if now > then else 0.0


def show_rate(rate: float) -> str:
    for unit, seconds in (("s", 1), ("min", 60)):
        if rate * seconds >= 1 or not rate:
            return f"{rate * seconds:,.{int(0 < rate * seconds < 10)}f}/{unit}"
    return f"{rate * 3600:.1f}/h"


def time_left(left: int, rate: float) -> str:
    return f"{show_duration(max(1, round(left / rate)))} left" if rate and left else ""


class Bar:
    """Draws nothing unless `stream` is a terminal. Call `clear` before writing anything else there."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.shown = text.is_screen(stream)
        self._colour = text.wants_colour(stream)
        self._pace = Pace()
        self._draw_at = time.monotonic() + 2 * _REDRAW_EVERY
        self._visible = False

    def is_due(self) -> bool:
        return self.shown and time.monotonic() >= self._draw_at

    def update(self, done: int, left: int, note: str = "", more_to_come: bool = False) -> None:
        rate = self._pace.rate(done, now := time.monotonic())
        if not self.is_due():
            return
        width = (text.width_of(self._stream) or 80) - 1
        length = min(24, width // 4)
        filled = length * done // max(1, done + left)
        figures = [f"{done:,}/{done + left:,}{'+' * more_to_come}", show_rate(rate)]
        figures += ["" if more_to_come else time_left(left, rate), note]
        line = text.clip("  ".join(filter(None, figures)), width - length - 1)
        bar = text.paint("━" * filled, "32" if self._colour else None)
        bar += text.paint("─" * (length - filled), "2" if self._colour else None)
        self._write(f"\r{bar} {line}\033[K")
        self._visible, self._draw_at = True, now + _REDRAW_EVERY

    def clear(self) -> None:
        if self._visible:
            self._write("\r\033[K")
            self._visible = False

    def _write(self, content: str) -> None:
        self._stream.write(content)
        self._stream.flush()
