"""The table of `list`. The first rows decide the widths, so that the rest can be streamed."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from ptaskd.model.escaping import printable
from ptaskd.model.task import DEFAULT_QUEUE, Task
from ptaskd.report import text

_SAMPLE = 1000
_WIDEST_NAME = 20
_COLUMNS: dict[str, Callable[[Task], str]] = {
    "ID": lambda task: str(task.id),
    "STATE": lambda task: task.state,
    "REASON": text.result_of,
    "QUEUE": lambda task: task.queue,
    "NAME": lambda task: printable(task.name or ""),
    "TIME": text.run_time,
}
_RIGHT_ALIGNED = ("ID", "TIME")


def table(tasks: Iterable[Task], last_id: int, width: int | None, colour: bool) -> Iterator[str]:
    """The lines, cut to `width` if that is given. A short table leaves out the columns that would be empty."""
    rest = iter(tasks)
    first = list(islice(rest, _SAMPLE))
    widths = {}
    for title, cell in _COLUMNS.items():
        values = {cell(task) for task in first}
        if len(first) == _SAMPLE or values - {"", DEFAULT_QUEUE if title == "QUEUE" else ""}:
            widths[title] = max(map(text.cells, [title, *values]))
    widths["ID"] = max(2, len(str(last_id)))
    if len(first) == _SAMPLE:
        widths["STATE"], widths["TIME"] = 9, 6
    if width and "NAME" in widths:
        widths["NAME"] = min(widths["NAME"], _WIDEST_NAME)
    room = max(width - sum(each + 2 for each in widths.values()), 10) if width else None
    titles = [text.pad(title, each, title in _RIGHT_ALIGNED) for title, each in widths.items()]
    yield text.paint("  ".join([*titles, "COMMAND"]), text.BOLD if colour else None)
    for task in chain(first, rest):
        row = []
        for title, each in widths.items():
            value = text.clip(_COLUMNS[title](task) or "-", each if width and title == "NAME" else None)
            shade = text.COLOURS.get(task.state) if colour and title == "STATE" else None
            row.append(text.paint(text.pad(value, each, title in _RIGHT_ALIGNED), shade))
        yield "  ".join([*row, text.clip(text.command_of(task), room)])
