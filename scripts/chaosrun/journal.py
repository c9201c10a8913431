"""The run's journal: one file, to which the tasks, the probes and the faults all append.

Appends to one file have one order, so no clock is needed. An attempt counts as running from its first
entry to its last. That may miss the end of one that was killed, but never makes up an overlap.
"""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_FROM_PROBES = {"taken", "claimed", "chosen", "journalled"}
_FROM_FAULTS = {"paused", "resuming", "cancelled", "retrying", "submitted", "silenced", "restored", "back-in-time"}


@dataclass
class Span:
    """One attempt as the journal shows it, from the entry numbered `first` to that numbered `last`."""

    line: int
    task: int
    attempt: int
    host: str
    token: str
    gpus: list[str]
    first: int
    last: int = 0
    events: Counter[str] = field(default_factory=Counter)
    entries_while_suspended: int = 0

    def __str__(self) -> str:
        return f"line {self.line} (task {self.task}, attempt {self.attempt}, entries {self.first}-{self.last})"


class Step(NamedTuple):
    """What a probe saw a pool do with an attempt."""

    event: str
    task: int
    attempt: int
    host: str
    token: str


class Action(NamedTuple):
    """What a fault has done through a host, or is about to do."""

    event: str
    host: str
    tasks: frozenset[int]


class Interval(NamedTuple):
    """Two times of the wall clock."""

    began: float
    ended: float


class Journal(NamedTuple):
    spans: list[Span]
    notes: list[Step | Action]
    looks: list[Interval]
    """When a supervisor read the schedule and found no time due."""
    stopped: list[str]
    """The processes that were still stopped when no task was suspended any more."""


class Progress:
    """Counts the attempts that have started. Those of the schedule do not count, or they would hide a stall."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = self._starts = 0

    def __call__(self) -> int:
        with open(self._path, "rb") as journal:
            journal.seek(self._position)
            entries, newline, _ = journal.read().rpartition(b"\n")
        self._position += len(entries + newline)
        self._starts += entries.count(b"start ") - entries.count(b"start -")
        return self._starts


def read_journal(path: Path) -> Journal:
    spans: dict[str, Span] = {}
    notes: list[Step | Action] = []
    looks, stopped, suspended = [], [], set()
    for number, entry in enumerate(path.read_text().splitlines(), 1):
        event, *words = entry.split()
        if event in _FROM_PROBES:
            task, attempt, host, token = words
            notes.append(Step(event, int(task), int(attempt), host, token))
        elif event in _FROM_FAULTS:
            host, *tasks = words
            notes.append(Action(event, host, frozenset(map(int, tasks))))
        elif event == "looked":
            looks.append(Interval(*map(float, words)))
        elif event == "stopped":
            stopped.append(" ".join(words))
        elif event in ("suspended", "waking"):
            suspended = set(words[1:])
        else:
            line, task, attempt, host, token, gpus = words
            if (span := spans.get(token)) is None:
                held = [] if gpus == "-" else gpus.split(",")
                span = spans[token] = Span(int(line), int(task), int(attempt), host, token, held, number)
            span.last = number
            span.events[event] += 1
            span.entries_while_suspended += f"{task}/{attempt}" in suspended
    return Journal(list(spans.values()), notes, looks, stopped)
