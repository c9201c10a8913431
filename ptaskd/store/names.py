"""Name globs: the names that they match, and the tasks that a name stands for."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from fnmatch import translate
from typing import Literal, NamedTuple

from ptaskd.model.task import OPEN, State
from ptaskd.store import bulk
from ptaskd.store.database import Database, Row

_LAST_CHARACTER = "\U0010ffff"
_WILDCARD = re.compile(r"\[.*\]|[*?\[]", re.DOTALL)
_NAMES = """
    WITH RECURSIVE names (found) AS (
        SELECT (SELECT name FROM tasks WHERE name BETWEEN ? AND ? ORDER BY name LIMIT 1)
        UNION ALL
        SELECT (SELECT name FROM tasks WHERE name > found AND name <= ? ORDER BY name LIMIT 1)
        FROM names WHERE found IS NOT NULL)
    SELECT found FROM names WHERE found IS NOT NULL"""
"""It skips from name to name, however many tasks have had each."""
_WITH_NAME = "SELECT id, state FROM tasks WHERE name = ? AND state = '{}' ORDER BY id DESC"
_OPEN_AND_LATEST = " UNION ALL ".join(
    f"SELECT * FROM ({_WITH_NAME.format(state)} {'' if state in OPEN else 'LIMIT 1'}) AS {state}" for state in State
)


class _Piece(NamedTuple):
    """Plain text in a glob, which each name that matches must have in the same place."""

    place: Literal["start", "end", "inside"]
    text: str


class Globs:
    """Matches a name against any number of globs at about the cost of one.

    Each glob is filed under the piece that the fewest others share, and is tried only on names with that piece.
    """

    def __init__(self, globs: Iterable[str]) -> None:
        self._plain: set[str] = set()
        pieces: dict[str, list[_Piece]] = {}
        for glob in set(globs):
            if _WILDCARD.search(glob):
                pieces[glob] = _pieces(glob)
            else:
                self._plain.add(glob)
        self._patterns = {glob: re.compile(translate(glob)) for glob in pieces}
        sharers = Counter(piece for each in pieces.values() for piece in each)
        filed: dict[tuple[str, int], dict[str, list[str]]] = defaultdict(dict)
        for glob, each in pieces.items():
            place, text = min(each, key=lambda piece: (not piece.text, sharers[piece], piece.place == "inside"))
            filed[place, len(text)].setdefault(text, []).append(glob)
        self._filed = [(place, length, by_text) for (place, length), by_text in filed.items()]

    def matching(self, name: str) -> list[str]:
        """The globs that match `name`. A glob also matches the name that is spelt just like it."""
        found = [name] if name in self._plain else []
        for place, length, by_text in self._filed:
            for text in by_text.keys() & _texts(name, place, length):
                found += [glob for glob in by_text[text] if glob == name or self._patterns[glob].match(name)]
        return found

    def stored_names(self, database: Database) -> set[str]:
        """The names that are worth trying. Each is read once, however many globs could match it."""
        spans = bulk.rows_for_each(database, _NAMES, ((first, last, last) for first, last in _spans(self._patterns)))
        return self._plain | {name for rows in spans.values() for (name,) in rows}


def bounds(glob: str) -> tuple[str, str]:
    """The first and the last name that could match."""
    start = _WILDCARD.split(glob)[0]
    return start, start if start == glob else start + _LAST_CHARACTER


def open_and_latest(database: Database, names: Iterable[str]) -> Iterator[tuple[str, list[Row]]]:
    """Each name with its open tasks and its latest in each other state, as (id, state) in order."""
    found = bulk.rows_for_each(database, _OPEN_AND_LATEST, ((name,) * len(State) for name in names))
    for (name, *_), rows in found.items():
        yield name, sorted(rows)


def _pieces(glob: str) -> list[_Piece]:
    start, *inside, end = _WILDCARD.split(glob)
    return [_Piece("start", start), _Piece("end", end), *(_Piece("inside", text) for text in inside)]


def _texts(name: str, place: str, length: int) -> list[str]:
    if place == "start":
        return [name[:length]]
    if place == "end":
        return [name[len(name) - length :]]
    return [name[start : start + length] for start in range(len(name) - length + 1)]


def _spans(globs: Collection[str]) -> list[tuple[str, str]]:
    """The bounds of `globs`, without those that lie within others."""
    spans: list[tuple[str, str]] = []
    for first, last in sorted(map(bounds, globs)):
        if not spans or not first.startswith(spans[-1][0]):
            spans.append((first, last))
    return spans
