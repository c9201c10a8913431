"""Cutting the cells of a column to its width, so that texts that differ still look different.

A long text loses its middle. If that makes two of them equal, both keep the word in which they differ instead of
their ends, as in `python train.py --con…--seed 2…`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ptaskd.model.escaping import printable
from ptaskd.model.task import Task
from ptaskd.report.text import cells, command_of, first_cells

_MOST_DIFFERENCES = 6
"""For each text. More would not fit a column."""
_SHORTEST_START = 7
_SHORTEST_NAME = 8
_NARROWEST_WITH_END = 28
"""A narrower column has room only for the start of a text."""
_CONTEXTS = [
    (re.compile(before + r"\Z"), re.compile(".?" + after))
    for before, after in (
        ("", ""),
        (r"\w{0,4}", r"\w{0,3}"),
        (r"[^\s/,(]{0,12}", r"[^\s/,]{0,8}"),
        (r"(?:(?<!\S)-\S{1,24} )?[^\s/,(]{0,24}", r"[^\s/,]{0,24}"),
    )
]
"""What can be kept before and after a difference: from nothing, up to its whole word with the option before it."""
_LONGEST_CONTEXT = 50
_WORD_START = re.compile(r"(?<= )\S|/.")

_Span = tuple[int, int]


def shorten(texts: Iterable[str], width: int) -> dict[str, str]:
    """What to show for each of `texts`, in a column of `width`."""
    shown = {text: text for text in texts}
    differences: dict[str, list[int]] = {text: [] for text in shown if len(text) > 4 * width or cells(text) > width}
    for text in differences:
        shown[text] = _with_start(text, _last_words(text, width // 3 if width >= _NARROWEST_WITH_END else 0), width)
    for _ in range(_MOST_DIFFERENCES):
        alike = defaultdict(list)
        for text in differences:
            alike[shown[text]].append(text)
        if len(alike) == len(differences):
            break
        for group in (group for group in alike.values() if len(group) > 1):
            position = _first_difference(min(group), max(group))
            for text in group:
                differences[text].append(position)
                shown[text] = _around(text, differences[text], width) or shown[text]
    return shown


def titles_of(tasks: Sequence[Task], width: int) -> list[str]:
    """Each task's name, if it has one, and its command. If both do not fit `width`, the name is cut to a third."""
    short = shorten((printable(task.name) for task in tasks if task.name), max(_SHORTEST_NAME, width // 3))

    def title(task: Task) -> str:
        name, command = printable(task.name or ""), command_of(task)
        if not name:
            return command
        return f"{name if cells(f'{name}: {command[:width]}') <= width else short[name]}: {command}"

    return [title(task) for task in tasks]


def shorten_paths(paths: Iterable[str], width: int) -> dict[str, str]:
    """A path that is too long loses its first parts, but none that tells it from another."""
    ends = {path: _ends_of(path) for path in paths}
    sharing = Counter(end for each in ends.values() for end in each)
    kept = {}
    for path, each in ends.items():
        own = [end for end in each if sharing[end] == 1]
        fitting = (form for form in (path, *(f"…/{end}" for end in own)) if cells(form) <= width)
        kept[path] = next(fitting, own[-1] if own else path)
    shown = shorten(kept.values(), width)
    return {path: shown[end] for path, end in kept.items()}


def _first_difference(first: str, last: str) -> int:
    """Whatever sorts between the two shares their common start."""
    return next((index for index, pair in enumerate(zip(first, last, strict=False)) if pair[0] != pair[1]), len(first))


def _ends_of(path: str) -> list[str]:
    """What follows each slash, longest first."""
    return [path[slash.end() :] for slash in re.finditer("/", path)]


def _last_words(text: str, width: int) -> list[_Span]:
    end = first_cells(text[::-1], width)
    word = _WORD_START.search(text, len(text) - len(end))
    return [(word.start(), len(text))] if word else []


def _around(text: str, positions: Sequence[int], width: int) -> str | None:
    """`text` with as much around each of `positions` as fits. None if not even the characters there do."""
    start = (0, min(_SHORTEST_START, width // 3))
    spans = [_span(text, position, *_CONTEXTS[-1]) for position in positions]
    if cells(_join(text, [start, *spans])) <= width:
        return _with_start(text, spans, width)
    spans = [_span(text, position, *_CONTEXTS[0]) for position in positions]
    if cells(_join(text, spans)) > width:
        return None
    for context in _CONTEXTS[1:]:
        for index, position in reversed(list(enumerate(positions))):
            wider = [*spans[:index], _span(text, position, *context), *spans[index + 1 :]]
            if cells(_join(text, [start, *wider])) <= width:
                spans = wider
    return _with_start(text, spans, width)


def _span(text: str, position: int, before: re.Pattern[str], after: re.Pattern[str]) -> _Span:
    start, end = before.search(text, max(0, position - _LONGEST_CONTEXT), position), after.match(text, position)
    return start.start() if start else position, end.end() if end else position


def _with_start(text: str, spans: Sequence[_Span], width: int) -> str:
    """The `spans`, after as much of the start of `text` as fits."""
    length = 0
    while more := first_cells(text[length : length + width], width - cells(_join(text, [(0, length), *spans]))):
        length += len(more)
    return _join(text, [(0, length), *spans])


def _join(text: str, spans: Sequence[_Span]) -> str:
    """The spans in order, and a mark for each gap."""
    joined, reached = "", 0
    for start, end in sorted(spans):
        if end > max(start, reached):
            if start > reached:
                joined += " " if text[reached:start] == " " else "…"
            joined += text[max(start, reached) : end]
            reached = end
    return joined + "…" if reached < len(text) else joined
