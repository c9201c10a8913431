"""Timing work, interleaving the contestants, and refusing a result whose work was not done."""

import subprocess
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

Trial = Callable[[], float]
"""Does some work once, checks it, and returns the seconds that the work took."""

WAIT_LIMIT = 900.0


class NotDone(Exception):
    """The work under the clock was not all done, so its time means nothing."""


def expect(found: object, wanted: object, what: str) -> None:
    if found != wanted:
        raise NotDone(f"{what}: expected {wanted!r:.200}, found {found!r:.200}")


def until(condition: Callable[[], object], what: str, pause: float = 0.01) -> None:
    deadline = time.monotonic() + WAIT_LIMIT
    while not condition():
        if time.monotonic() > deadline:
            raise NotDone(f"gave up waiting for {what}")
        time.sleep(pause)


def run(argv: Sequence[str], input: bytes | None = b"", **options: Any) -> bytes:
    """The stdout of a program that must succeed."""
    done = subprocess.run(argv, input=input, capture_output=True, **options)
    if done.returncode:
        raise NotDone(f"{' '.join(argv):.200} exited with {done.returncode}: {done.stderr.decode(errors='replace')}")
    return done.stdout


def clock(work: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that `work` takes, and its result."""
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def medians(rounds: int, *trials: Trial) -> list[float]:
    """The median of each trial. Every round runs all of them, and begins with the next one."""
    seconds: list[list[float]] = [[] for _ in trials]
    for first in range(rounds):
        for offset in range(len(trials)):
            index = (first + offset) % len(trials)
            seconds[index].append(trials[index]())
    return [median(each) for each in seconds]
