"""The braces in a template of `ptaskd map`: which are placeholders, which are escapes, and which are only text."""

import difflib
import os
import re
from collections.abc import Sequence
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple

from ptaskd.errors import UsageError
from ptaskd.model.escaping import printable
from ptaskd.model.handler import MODIFIERS

_BRACES = re.compile(rb"\{\{([^{}]*)\}\}|\{([^{}]*)\}")
_POSITION = re.compile(rb"\d{1,9}")
_WORD = re.compile(r"\w+(?:[ .-]\w+)*")
_LIKE_A_NAME = re.compile(r"(?<![${])\{(\w[\w ./-]*)\}")
_MOST_NAMES_SHOWN = 20


class Meaning(Enum):
    EVERY_ITEM = auto()
    ONE_ITEM = auto()
    INPUT_NUMBER = auto()
    WORKER_NUMBER = auto()


class Placeholder(NamedTuple):
    text: str
    meaning: Meaning
    modifier: bytes = b""
    column: int = 0
    """For ONE_ITEM, the index of its source or column."""

    @property
    def is_item(self) -> bool:
        return self.meaning in (Meaning.EVERY_ITEM, Meaning.ONE_ITEM)


class PlaceholderParser:
    """Finds placeholders. `names` has an entry for each source or column, or is None if their number varies."""

    def __init__(self, names: Sequence[str | None] | None) -> None:
        self._width = None if names is None else len(names)
        self._columns = {name: column for column, name in enumerate(names or ()) if name}
        self._folded_columns = {name.casefold(): column for name, column in self._columns.items()}

    def parse(self, word: bytes) -> list[bytes | Placeholder]:
        """The text and the placeholders of `word`, in order. Raises UsageError."""
        parts: list[bytes | Placeholder] = []
        position = 0
        for match in _BRACES.finditer(word):
            escaped, body = match.groups()
            part: bytes | Placeholder | None
            if escaped is not None:
                part = match[0][1:-1] if self._needs_escape(escaped) else None
            elif word.endswith(b"$", 0, match.start()) and body not in (*MODIFIERS, b"%"):
                part = None  # a parameter of the shell, such as ${1}, ${#} or ${name}
            else:
                part = self._placeholder(body)
            if part is not None:
                parts += [word[position : match.start()], part]
                position = match.end()
        return [part for part in (*parts, word[position:]) if part]

    def notes(self, words: Sequence[bytes], appends_items: bool) -> list[str]:
        """A sentence about braces that stay text, if it seems that they were meant for a named input."""
        texts = [os.fsdecode(word) for word in words]
        for match in _LIKE_A_NAME.finditer(" ".join(texts) if self._columns else ""):
            is_name = match[1].rstrip("/.").casefold() in self._folded_columns
            if is_name and not any(match[0] in text for text in texts):
                cause = f"it is split over several words; put it in quotes, as in '{match[0]}'"
            elif appends_items:
                names = [f"{{{name:.80}}}" for name in self._columns]
                more = ", ..." * (len(names) > _MOST_NAMES_SHOWN)
                cause = f"no input has that name; the names are {', '.join(names[:_MOST_NAMES_SHOWN])}{more}"
            else:
                continue
            effect = ", and all items are added at the end of the command" if appends_items else ""
            return [printable(f"{match[0]:.80} stays text{effect}, because {cause}")]
        return []

    def _needs_escape(self, body: bytes) -> bool:
        """Whether `{body}` would be filled or refused. Other doubled braces, such as `{{.Id}}`, stay doubled."""
        try:
            return self._placeholder(body) is not None
        except UsageError:
            return True

    def _placeholder(self, body: bytes) -> Placeholder | None:
        text = "{" + os.fsdecode(body) + "}"
        if body in MODIFIERS:
            return Placeholder(text, Meaning.EVERY_ITEM, body)
        if body in (b"#", b"%"):
            return Placeholder(text, Meaning.INPUT_NUMBER if body == b"#" else Meaning.WORKER_NUMBER)
        readings = [(body.removesuffix(modifier), modifier) for modifier in MODIFIERS if body.endswith(modifier)]
        for key, modifier in readings:
            if (column := self._column(key, text)) is not None:
                return Placeholder(text, Meaning.ONE_ITEM, modifier, column)
        for key, modifier in readings:
            if name := self._similar_name(os.fsdecode(key)):
                raise UsageError(
                    f"the template has {text}, and no input has that name; "
                    f"write {{{name}{modifier.decode()}}} if you meant that, or {{{text}}} for the text {text}"
                )
        return None

    def _column(self, key: bytes, text: str) -> int | None:
        if not _POSITION.fullmatch(key):
            name = os.fsdecode(key)
            return self._columns.get(name, self._folded_columns.get(name.casefold()))
        if int(key) == 0:
            cause = "sources and columns are numbered from 1"
        elif self._width is not None and int(key) > self._width:
            cause = f"an input has only {self._width} {'item' if self._width == 1 else 'items'}"
        else:
            return int(key) - 1
        raise UsageError(f"the template has {text}, but {cause}; write {{{text}}} for the text {text}")

    def _similar_name(self, word: str) -> str | None:
        if not _WORD.fullmatch(word):
            return None
        word = word.casefold()
        names = {name.casefold(): name for name in self._columns}
        similar = difflib.get_close_matches(word, names, n=1, cutoff=0.8)
        similar += [name for name in names if _differ_by_one_slip(word, name)]
        return names[similar[0]] if similar else None


def _differ_by_one_slip(first: str, second: str) -> bool:
    """One letter is added, dropped or changed, or two are swapped. difflib's ratio misses that in short names."""
    if set(first).isdisjoint(second):
        return False
    for _ in ("start", "end"):
        shared = len(list(takewhile(bool, map(str.__eq__, first, second))))
        first, second = first[shared:][::-1], second[shared:][::-1]
    return max(len(first), len(second)) == 1 or (len(first) == 2 and first == second[::-1])
