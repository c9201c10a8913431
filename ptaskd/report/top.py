"""A frame of `top`. Every cell is a `Text`, so nothing in it is read as markup."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ptaskd.model.escaping import printable
from ptaskd.model.status import ResourceStatus, Snapshot, Usage
from ptaskd.model.task import OPEN, State, Task
from ptaskd.model.units import show_duration, show_size
from ptaskd.report import text
from ptaskd.report.progress import show_rate, time_left
from ptaskd.report.shortening import shorten, titles_of
from ptaskd.report.status import is_well
from ptaskd.report.status import summary as status_summary

_BARS = "▁▂▃▄▅▆▇"
_STYLES = {State.RUNNING: "cyan", State.SUCCEEDED: "green", State.FAILED: "red", State.CANCELLED: "yellow"}
_LEFT_ALIGNED = {"HOST", "QUEUE", "REASON", "AT", "COMMAND", "NOTE", "RESOURCE", "HOLDS", "HELD BY"}
_NARROWEST = {"CPU": 4, "MEMORY": 9, "TIME": 6, "OLDEST": 6}
"""These widths fit the usual values, so that columns stay in place from frame to frame."""
_WIDEST_NAME = 16
_MOST_WARNINGS = 2
_WIDE_SCREEN = 100
"""From this width on, each worker's row also says what its task holds."""
_HEADER = "bold bright_white on grey27"


class Section(NamedTuple):
    """The last column takes the room that is left. With `tasks`, it shows those, and the first rows lack that cell."""

    titles: Sequence[str]
    rows: Sequence[Sequence[Text]]
    tasks: Sequence[Task] = ()


def frame(snapshot: Snapshot, width: int, height: int | None) -> RenderableType:
    """Long sections are cut so that all fit in `height` lines. If `height` is None, nothing is cut."""
    head = [_line(each) for each in (_title(snapshot, width), _counts(snapshot), _throughput(snapshot, width))]
    head += [_line(Text(printable(warning), "yellow")) for warning in snapshot.status.warnings[:_MOST_WARNINGS]]
    parts = [
        _workers(snapshot, width),
        _resources(snapshot, width),
        _hosts(snapshot),
        _queues(snapshot),
        _failures(snapshot),
    ]
    sections = [part for part in parts if part.rows]
    wanted = [len(each.rows) for each in sections]
    allowed = wanted if height is None else _share(wanted, height - len(head) - 2 * len(sections))
    return Group(*head, *(part for each in zip(sections, allowed, strict=True) for part in _draw(*each, width)))


def _share(wanted: Sequence[int], room: int) -> list[int]:
    """Each section gets an equal part of the room, and what a short one leaves goes to the others."""
    allowed = [0] * len(wanted)
    for done, index in enumerate(sorted(range(len(wanted)), key=lambda index: wanted[index])):
        allowed[index] = max(1, min(wanted[index], room // (len(wanted) - done)))
        room -= allowed[index]
    return allowed


def _draw(section: Section, most: int, width: int) -> Iterator[RenderableType]:
    rows = section.rows if len(section.rows) <= most else section.rows[: most - 1]
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, width=width, header_style=_HEADER)
    for title in section.titles[:-1]:
        table.add_column(
            title, justify="left" if title in _LEFT_ALIGNED else "right", no_wrap=True, min_width=_NARROWEST.get(title)
        )
    table.add_column(section.titles[-1], no_wrap=True, ratio=1)
    commands = _commands(section, len(rows), width)
    for *cells, last in [*([*row, each] for row, each in zip(rows, commands, strict=False)), *rows[len(commands) :]]:
        table.add_row(*cells, last[: 2 * width])
    yield from (Text(), table)
    if hidden := len(section.rows) - len(rows):
        yield Text(f"… and {hidden:,} more", "dim")


def _commands(section: Section, count: int, width: int) -> list[Text]:
    """The last cell of those of the first `count` rows that show a task, cut to the room that the others leave."""
    room = _room_for_last(section.titles, section.rows[:count], width)
    titles = titles_of(section.tasks[:count], room)
    shown = shorten(titles, room)
    return [Text(shown[title]) for title in titles]


def _room_for_last(titles: Sequence[str], rows: Sequence[Sequence[Text]], width: int) -> int:
    for index, title in enumerate(titles[:-1]):
        width -= 2 + max(len(title), _NARROWEST.get(title, 0), *(row[index].cell_len for row in rows))
    return max(width, 10)


def _line(content: Text) -> Text:
    content.no_wrap, content.overflow = True, "ellipsis"
    return content


def _title(snapshot: Snapshot, width: int) -> Text:
    status = snapshot.status
    busy = sum(worker.task is not None for worker in status.workers) if status.counts else "?"
    summary = (status_summary(status), "green" if is_well(status) else "red")
    name = text.clip(printable(os.path.basename(snapshot.directory)), 2 * _WIDEST_NAME)
    left = Text.assemble((" ptaskd ", "bold reverse cyan"), (f" {name}  ", "bold"), summary, f"  {busy} busy")
    if status.counts and status.suspended:
        left.append(f"  {len(status.suspended):,} suspended", "yellow")
    clock = f"{snapshot.at.astimezone():%H:%M:%S}"
    return Text.assemble(left, " " * max(2, width - left.cell_len - len(clock)), (clock, "dim"))


def _counts(snapshot: Snapshot) -> Text:
    if snapshot.status.counts is None:
        return Text.assemble(("Tasks  ", "bold"), ("unknown", "yellow"))
    counts = snapshot.status.counts.items()
    parts = (Text(f"{count:,} {state}", _style(state, count)) for state, count in counts)
    return Text.assemble(("Tasks  ", "bold"), Text("  ").join(parts))


def _throughput(snapshot: Snapshot, width: int) -> Text:
    """The bars grow from the right, so that the numbers after them keep their place."""
    room = max(1, width - 31)
    rates = snapshot.rates[-room:]
    highest = max(rates, default=0) or 1
    line = Text.assemble(("Rate   ", "bold"), (_BARS[0] * (room - len(rates)), "dim"))
    for rate in rates:
        line.append(_BARS[math.ceil(rate / highest * (len(_BARS) - 1))], "green" if rate else "dim")
    if rates and snapshot.status.counts:
        left = sum(snapshot.status.counts[state] for state in OPEN)
        line.append(f"  {show_rate(snapshot.average_rate)}  {time_left(left, snapshot.average_rate)}")
    return line


def _workers(snapshot: Snapshot, width: int) -> Section:
    """Busy workers come first, so that they are the last to be cut."""
    workers = sorted(snapshot.status.workers, key=lambda worker: worker.task is None)
    tasks = [worker.task for worker in workers if worker.task]
    titles = ["WORKER", "PID", "TASK", "CPU", "MEMORY", "TIME"]
    if width >= _WIDE_SCREEN and any(task.grants for task in tasks):
        titles.append("HOLDS")
    rows, no_task = [], "idle" if snapshot.status.counts else "unknown"
    for slot, pid, task in workers:
        cells = [str(slot), str(pid or "?")]
        if task:
            cpu, memory = snapshot.usage.get(slot, Usage(0, 0))
            cells += [str(task.id), "suspended" if task.suspended else f"{cpu:.0%}", show_size(memory)]
            cells += [text.run_time(task), text.clip(text.show_grants(task.grants), 2 * _WIDEST_NAME) or "-"]
            rows.append([Text(cell, "yellow" if task.suspended else "") for cell in cells[: len(titles)]])
        else:
            rows.append([Text(cell, "dim") for cell in (*cells, *["-"] * (len(titles) - len(cells)), no_task)])
    return Section((*titles, "COMMAND"), rows, tasks)


def _resources(snapshot: Snapshot, width: int) -> Section:
    """The holders of a resource go on in further rows, so that all eight GPUs of a machine are in sight."""
    resources = sorted(snapshot.status.resources or (), key=lambda each: not each.holders)
    starts = [
        [Text(text.clip(each.name, _WIDEST_NAME)), Text(f"{each.used:,}/{each.capacity:,}")] for each in resources
    ]
    titles = ("RESOURCE", "USED", "HELD BY")
    room, rows = _room_for_last(titles, starts, width), []
    for resource, start in zip(resources, starts, strict=True):
        first, *others = _holders(resource) or [Text("-", "dim")]
        rows.append([*start, first])
        for part in others:
            if (line := rows[-1][-1]).cell_len + 2 + part.cell_len <= room:
                line.append("  ").append(part)
            else:
                rows.append([Text(), Text(), part])
    return Section(titles, rows)


def _holders(resource: ResourceStatus) -> list[Text]:
    """Each task with its part: "task 7 [0,1]" for named items, and "task 7 (16)" for an amount."""
    parts = [
        Text(printable(f"task {task} [{','.join(items)}]" if items else f"task {task} ({amount:,})"))
        for task, amount, items in resource.holders
    ]
    held = {item for holder in resource.holders for item in holder.items}
    if free := [item for item in resource.items if item not in held]:
        parts.append(Text(printable(f"free [{','.join(free)}]"), "dim"))
    return parts


def _hosts(snapshot: Snapshot) -> Section:
    rows = [
        [
            Text(text.clip(printable(host.name), 2 * _WIDEST_NAME)),
            Text(str(host.workers)),
            Text(str(host.running)),
            Text("up", "green") if host.alive else Text("down", "red"),
        ]
        for host in snapshot.status.hosts or ()
    ]
    return Section(("HOST", "WORKERS", "BUSY", "NOTE"), rows)


def _queues(snapshot: Snapshot) -> Section:
    states = (State.QUEUED, State.RUNNING, State.SUCCEEDED, State.FAILED)
    rows = []
    for queue in sorted(snapshot.queues, key=lambda queue: not any(queue.counts[state] for state in OPEN)):
        notes = [
            "paused" if queue.paused else "",
            f"limit {queue.limit}" if queue.limit else "",
            show_rate(1 / queue.spacing) if queue.spacing else "",
        ]
        counts = [Text(f"{queue.counts[state]:,}", _style(state, queue.counts[state])) for state in states]
        oldest = Text(show_duration(queue.oldest_ready) if queue.oldest_ready else "-")
        note = Text(", ".join(filter(None, notes)), "yellow" if queue.paused else "")
        rows.append([Text(text.clip(queue.name, _WIDEST_NAME)), *counts, oldest, note])
    return Section(("QUEUE", *(state.upper() for state in states), "OLDEST", "NOTE"), rows)


def _failures(snapshot: Snapshot) -> Section:
    ended = sorted(((task.finished_at, task.id, task) for task in snapshot.failures if task.finished_at), reverse=True)
    rows = [
        [Text(str(task.id)), Text(f"{at.astimezone():%m-%d %H:%M:%S}"), Text(text.result_of(task), "red")]
        for at, _, task in ended
    ]
    return Section(("FAILED", "AT", "REASON", "COMMAND"), rows, [task for _, _, task in ended])


def _style(state: State, count: int) -> str:
    return _STYLES.get(state, "") if count else "dim"
