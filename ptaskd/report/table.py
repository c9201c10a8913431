"""The table of `list`. It is made a page at a time, so that any number of tasks can be streamed."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from ptaskd.model.escaping import printable
from ptaskd.model.obstacles import Obstacle
from ptaskd.model.task import DEFAULT_QUEUE, State, Task
from ptaskd.report import text
from ptaskd.report.obstacles import name_obstacle
from ptaskd.report.shortening import shorten, shorten_paths, titles_of

_PAGE = 1000
_GAP = "  "
_RIGHT_ALIGNED = ("ID", "TIME")
_USUAL_WIDTHS = {"STATE": 9, "STARTED": 19, "TIME": 6}
"""For a long table in a pipe, whose first page decides the widths of all."""
_WIDTH_RANGES = {"REASON": (12, 24), "QUEUE": (8, 16), "NAME": (10, 32), "DIR": (10, 48)}
"""The columns that a terminal's table cuts, besides the command, with their least and greatest widths."""
_LEAST_COMMAND, _CRAMPED_COMMAND, _COMFORTABLE_COMMAND = 16, 28, 60
"""Below the first width whole columns give way to the command, and below the second the layout is packed.
Past the third, the other columns grow too."""

FindObstacles = Callable[[Sequence[Task]], Mapping[int, Sequence[Obstacle]]]
_Columns = dict[str, list[str]]


class _Layout(NamedTuple):
    columns: _Columns
    widths: dict[str, int]
    gap: str


def table(
    tasks: Iterable[Task], last_id: int, find_obstacles: FindObstacles, width: int | None, colour: bool
) -> Iterator[str]:
    """The lines, cut to `width` if that is given. Columns that would tell nothing are left out."""
    rest, widths, gap = iter(tasks), dict[str, int](), _GAP
    while page := list(islice(rest, _PAGE)):
        columns, before = _cells(page, find_obstacles(page), is_brief=width is not None), (widths, gap)
        if width is not None:
            columns, widths, gap = _fit(page, _telling(columns), last_id, width)
        elif not widths:
            is_long = len(page) == _PAGE
            widths = _widths(columns if is_long else _telling(columns), last_id) | (_USUAL_WIDTHS if is_long else {})
        if (widths, gap) != before:
            titles = [text.pad(title, each, title in _RIGHT_ALIGNED) for title, each in widths.items()]
            yield text.paint(gap.join([*titles, "COMMAND"]), text.BOLD if colour else None)
        for index, task in enumerate(page):
            shades = _shades(task) if colour else {}
            row = [
                text.paint(text.pad(columns[title][index] or "-", each, title in _RIGHT_ALIGNED), shades.get(title))
                for title, each in widths.items()
            ]
            yield gap.join([*row, columns["COMMAND"][index]])


def _cells(tasks: Sequence[Task], obstacles: Mapping[int, Sequence[Obstacle]], is_brief: bool) -> _Columns:
    now = datetime.now().astimezone()
    starts = [None if task.state is State.QUEUED else task.started_at for task in tasks]
    directories = {path: printable(_from_home(path) if is_brief else path) for path in {task.cwd for task in tasks}}
    return {
        "ID": [str(task.id) for task in tasks],
        "STATE": [task.state for task in tasks],
        "REASON": [_reason(task, obstacles.get(task.id), now) for task in tasks],
        "QUEUE": [task.queue for task in tasks],
        "NAME": [printable(task.name or "") for task in tasks],
        "STARTED": ["" if at is None else text.brief_time(at, now) if is_brief else text.local(at) for at in starts],
        "TIME": [text.run_time(task) for task in tasks],
        "DIR": [directories[task.cwd] for task in tasks],
        "COMMAND": [text.command_of(task) for task in tasks],
    }


def _reason(task: Task, obstacles: Sequence[Obstacle] | None, now: datetime) -> str:
    """Why a task waits, stands still or has failed."""
    if obstacles:
        return name_obstacle(obstacles[0], now)
    return "suspended" if task.suspended else text.result_of(task)


def _shades(task: Task) -> dict[str, str | None]:
    if task.suspended:
        return {"STATE": text.YELLOW, "REASON": text.YELLOW}
    return {"STATE": text.COLOURS.get(task.state), "REASON": text.DIM if task.state is State.QUEUED else None}


def _from_home(path: str) -> str:
    home = os.path.expanduser("~").rstrip("/")
    return "~" + path.removeprefix(home) if home and f"{path}/".startswith(f"{home}/") else path


def _telling(columns: _Columns) -> _Columns:
    """Without the columns that are empty, the queue if it is the default, and the directory if all have the same."""
    dull = {"QUEUE": DEFAULT_QUEUE, "DIR": columns["DIR"][0], "COMMAND": None}
    return {title: cells for title, cells in columns.items() if set(cells) != {dull.get(title, "")}}


def _widths(columns: _Columns, last_id: int) -> dict[str, int]:
    """Of each column but the command, which is last and needs no padding."""
    widths = {title: max(map(text.cells, {title, *cells})) for title, cells in columns.items() if title != "COMMAND"}
    return widths | {"ID": max(2, len(str(last_id)))}


def _fit(tasks: Sequence[Task], columns: _Columns, last_id: int, width: int) -> _Layout:
    """Cut the cells for a terminal. A packed layout has no queue, the name before the command, and narrow gaps."""
    wanted, gap = _widths(columns, last_id), _GAP
    widths = {title: min(each, _WIDTH_RANGES.get(title, (each,))[0]) for title, each in wanted.items()}
    longest = max(text.cells(command[:width]) for command in set(columns["COMMAND"]))

    def room() -> int:
        return width - sum(each + len(gap) for each in widths.values())

    if room() < min(longest, _CRAMPED_COMMAND):
        widths.pop("QUEUE", None)
    if room() < min(longest, _CRAMPED_COMMAND) and "NAME" in widths:
        del widths["NAME"]
        columns = columns | {"COMMAND": titles_of(tasks, room())}
        longest = max(text.cells(command[:width]) for command in columns["COMMAND"])
    if room() < min(longest, _CRAMPED_COMMAND):
        gap = " "
    for title in ("DIR", "STARTED", "TIME"):
        if room() < min(longest, _LEAST_COMMAND):
            widths.pop(title, None)
    most = {title: min(wanted[title], _WIDTH_RANGES[title][1]) for title in widths if title in _WIDTH_RANGES}
    while room() > min(longest, max(_COMFORTABLE_COMMAND, width * 2 // 5)):
        if not (cut := [title for title in most if widths[title] < most[title]]):
            break
        widths[min(cut, key=widths.__getitem__)] += 1
    rooms = {title: widths[title] for title in most} | {"COMMAND": max(room(), 10)}
    return _Layout(columns | {title: _cut(title, columns[title], each) for title, each in rooms.items()}, widths, gap)


def _cut(title: str, cells: list[str], width: int) -> list[str]:
    if title == "REASON":
        return [text.clip(cell, width) for cell in cells]
    shown = shorten_paths(cells, width) if title == "DIR" else shorten(cells, width)
    return [shown[cell] for cell in cells]
