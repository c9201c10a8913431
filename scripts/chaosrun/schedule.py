"""The schedule that every host has, and the verdict on its times.

The period of a time lasts until the next time. One task stands for all the times that passed while no supervisor could
look at the schedule, so a period may be without a task. It may never have two.
"""

import json
import shlex
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import ptaskd
from chaosrun.checker import Violation
from chaosrun.journal import Interval

NAME = "tick"
EVERY = 0.25
_LONGEST_SILENCE = 5
"""The seconds for which the schedule may give no task, apart from those during which a fault is under way."""


def settings(root: Path) -> str:
    """The number of a scheduled line is the negative of its task's id."""
    command = f". {shlex.quote(str(root / 'task.sh'))} -$PTASKD_TASK_ID quick"
    return f"\n[schedules.{NAME}]\nevery = {EVERY}\noverlap = true\ncommand = {json.dumps(command)}\n"


class Times(NamedTuple):
    """`first` is one of the schedule's times, and it was in force from then until `end`."""

    first: float
    end: float

    def period(self, moment: float) -> int:
        return int((moment - self.first) // EVERY)


def check(
    times: Times, tasks: list[ptaskd.Task], looks: Iterable[Interval], faults: list[Interval]
) -> Iterator[Violation]:
    """In each of `looks`, a supervisor read the schedule and found no time due."""
    added = sorted((task.submitted_at.timestamp(), task.id) for task in tasks)
    for (earlier, one), (later, other) in pairwise(added):
        if times.period(earlier) == times.period(later):
            yield Violation("repeated", f"time {times.period(later)} of the schedule gave the tasks {one} and {other}")
    moments = [moment for moment, _ in added]
    for look in (each for each in looks if times.first <= each.began and each.ended < times.end):
        index = bisect_left(moments, period := times.period(look.began), key=times.period)
        if index == len(moments) or moments[index] > look.ended:
            yield Violation("missed", f"time {period} of the schedule counted as handled, and had given no task")
    for began, ended in pairwise(
        [times.first, *(each for each in moments if times.first < each < times.end), times.end]
    ):
        if ended - began > _LONGEST_SILENCE + _overlap(Interval(began, ended), faults):
            yield Violation("missed", f"no task came for {ended - began:.1f} s after time {times.period(began)}")


def _overlap(gap: Interval, faults: list[Interval]) -> float:
    return sum(max(0.0, min(gap.ended, fault.ended) - max(gap.began, fault.began)) for fault in faults)
