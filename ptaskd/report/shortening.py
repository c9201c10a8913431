"""Cutting the cells of a column to its width, so that texts that differ still look different.

A long text loses its middle. If that makes two of them equal, both keep the word in which they differ instead of
their ends, as in `python train.py --con…--seed 2…`.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ptaskd.model.escaping import printable
from ptaskd.model.task import Task
from ptaskd.report.text import cells, command_of, first_cells

_MOST_DIFFERENCES = 6
"""For each text. More would not fit a column."""
_SHORTEST_START = 7
_SHORTEST_NAME = 8
_BEFORE = (r"(?:(?<!\S)-\S{1,24} )?[^\s/,(]{0,24}\Z", r"[^\s/,(]{0,12}\Z", r"\w{0,4}\Z", r"\Z")
_AFTER = (r".?[^\s/,]{0,24}", r".?[^\s/,]{0,8}", r".?\w{0,3}", r".?")
"""What is kept around a difference, from its whole word with the option before it, down to one character."""
_REACH = 50

_Span = tuple[int, int]


def shorten(texts: Iterable[str], width: int, end_share: float = 1 / 3) -> dict[str, str]:
    """What to show for each of `texts`. Its end gets `end_share` of the width, unless a difference needs that room."""
    shown = {text: text for text in texts}
    differences: dict[str, list[int]] = {text: [] for text in shown if len(text) > 4 * width or cells(text) > width}
    for text in differences:
        end = first_cells(text[-width:][::-1], int((width - 1) * end_share))
        shown[text] = _with_start(text, [(len(text) - len(end), len(text))], width)
    for _ in range(_MOST_DIFFERENCES):
        alike = defaultdict(list)
        for text in differences:
            alike[shown[text]].append(text)
        for group in (group for group in alike.values() if len(group) > 1):
            position = len(os.path.commonprefix(group))  # noqa: RUF071 (these are not paths)
            for text in group:
                differences[text].append(position)
                shown[text] = _around(text, differences[text], width) or shown[text]
    return shown


def titles_of(tasks: Sequence[Task], width: int) -> list[str]:
    """Each task's name, if it has one, and its command. For a column of `width`, a long name is cut to a third."""
    names = shorten((printable(task.name) for task in tasks if task.name), max(_SHORTEST_NAME, width // 3))
    return [f"{names[printable(task.name)]}: {command_of(task)}" if task.name else command_of(task) for task in tasks]


def _around(text: str, positions: Sequence[int], width: int) -> str | None:
    """`text` with as much around each of `positions` as fits. None if not even the characters there do."""
    for before, after in zip(_BEFORE, _AFTER, strict=True):
        spans = [_span(text, position, before, after) for position in positions]
        spare = min(_SHORTEST_START, width // 3) if before != _BEFORE[-1] else 0
        if cells(_join(text, spans)) + spare <= width:
            return _with_start(text, spans, width)
    return None


def _span(text: str, position: int, before: str, after: str) -> _Span:
    start = re.compile(before).search(text, max(0, position - _REACH), position)
    end = re.compile(after).match(text, position)
    return start.start() if start else position, end.end() if end else position


def _with_start(text: str, spans: Sequence[_Span], width: int) -> str:
    """The `spans`, after as much of the start of `text` as fits."""
    length = 0
    while more := first_cells(text[length : length + width], width - cells(_join(text, [(0, length), *spans]))):
        length += len(more)
    return _join(text, [(0, length), *spans])


def _join(text: str, spans: Sequence[_Span]) -> str:
    return "".join(_pieces(text, spans))


def _pieces(text: str, spans: Sequence[_Span]) -> Iterator[str]:
    """The spans in order, and a mark for each gap."""
    reached = 0
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        if start > reached:
            yield "…"
        yield text[max(start, reached) : end]
        reached = max(reached, end)
    if reached < len(text):
        yield "…"
