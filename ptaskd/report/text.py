"""Small pieces that all reports share: a task in a few words, columns, and colour."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import TextIO
from unicodedata import combining, east_asian_width

from ptaskd.model.escaping import printable
from ptaskd.model.task import Grants, State, Task, failure_cause
from ptaskd.model.units import show_duration, show_time

BOLD, DIM, RED, GREEN, YELLOW, CYAN = "1", "2", "31", "32", "33", "36"
COLOURS = {State.RUNNING: CYAN, State.SUCCEEDED: GREEN, State.FAILED: RED, State.CANCELLED: YELLOW}
MOST_NAMED = 20
"""How many failed tasks a summary names."""
_MOST_CAUSES = 8


def is_screen(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def wants_colour(stream: TextIO) -> bool:
    return is_screen(stream) and not os.environ.get("NO_COLOR")


def width_of(stream: TextIO) -> int | None:
    """The columns of a terminal. None for a pipe or a file, where nothing is cut."""
    return (os.get_terminal_size(stream.fileno()).columns or 80) if stream.isatty() else None


def paint(text: str, code: str | None) -> str:
    return f"\033[{code}m{text}\033[0m" if code else text


def show_command(command: str | Sequence[str]) -> str:
    return printable(command if isinstance(command, str) else shlex.join(command))


def command_of(task: Task) -> str:
    return show_command(task.command)


def label_of(task: Task) -> str:
    return printable(task.name) if task.name else command_of(task)


def show_grants(grants: Grants) -> str:
    """Named items in brackets, and amounts as `--needs` takes them: "gpu[0,1] ram=8"."""
    parts = (
        f"{name}={held}" if isinstance(held, int) else f"{name}[{','.join(held)}]" for name, held in grants.items()
    )
    return printable(" ".join(parts))


def result_of(task: Task) -> str:
    """Why a task failed, in a word or two."""
    return cause_of(task) if task.reason else ""


def cause_of(task: Task) -> str:
    """Why a task failed, or that it was cancelled."""
    return failure_cause(task.reason, task.exit_code, task.signal)


def group_by_cause(causes: Counter[str]) -> str:
    """Counts of `cause_of`, with the most frequent first: "12 exit 1, 1 timeout"."""
    ordered = sorted(causes, key=lambda cause: (-causes[cause], cause.lower()))
    groups = [f"{causes[cause]:,} {cause}" for cause in ordered[:_MOST_CAUSES]]
    if others := sum(causes[cause] for cause in ordered[_MOST_CAUSES:]):
        groups.append(f"{others:,} other")
    return ", ".join(groups)


def name_failures(first: Sequence[Task], count: int) -> Iterator[str]:
    """Of `count` tasks that did not succeed, give a line to each of the `first`, and one line to the rest."""
    for task in first:
        how = f"failed: {task.error}" if task.error else "was cancelled"
        yield f"task {task.id} ({clip(label_of(task), 40)}) {how}"
    if count > len(first):
        yield f"and {count - len(first):,} more did not succeed"


def run_time(task: Task) -> str:
    if task.started_at is None or task.state is State.QUEUED:
        return ""
    return show_duration(((task.finished_at or datetime.now(UTC)) - task.started_at).total_seconds())


def local(moment: datetime) -> str:
    return show_time(moment.timestamp())


def brief_time(moment: datetime, now: datetime) -> str:
    """The local time of day, with the weekday unless it is today. For a moment a week or more away, the date."""
    local_time = moment.astimezone()
    if (days := abs((local_time.date() - now.date()).days)) >= 7:
        return f"{local_time:%Y-%m-%d}"
    return f"{local_time:%a %H:%M}" if days else f"{local_time:%H:%M}"


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def cells(text: str) -> int:
    """How many columns `text` takes up on a terminal."""
    if text.isascii():
        return len(text)
    return sum(2 if east_asian_width(each) in "WF" else 1 for each in text if not combining(each))


def clip(text: str, width: int | None) -> str:
    if width is None or (len(text) <= 4 * width and cells(text) <= width):
        return text
    return first_cells(text, width - 1) + "…"


def first_cells(text: str, width: int) -> str:
    """The longest start of `text` that fits in `width` columns."""
    text = text[: max(width, 0)]
    while (excess := cells(text) - max(width, 0)) > 0:
        text = text[: -((excess + 1) // 2)]
    return text


def pad(text: str, width: int, right: bool = False) -> str:
    room = " " * (width - cells(text))
    return room + text if right else text + room
