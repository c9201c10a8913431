"""Resolving `--after` and `--after-any`: the tasks that their ids, ranges, name globs and `last` stand for.

The store is asked once, for all the new tasks of a transaction.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import translate
from typing import Any, Literal, NamedTuple

from ptaskd.errors import NoSuchTask
from ptaskd.model.task import OPEN, State
from ptaskd.store import names, retention, submissions
from ptaskd.store.dependencies import Parents
from ptaskd.store.selection import WILDCARD, name_bounds
from ptaskd.store.transaction import Row, Transaction

_KEYS = ("after_any", "after")
"""A parent that both name must succeed, so `after` comes last."""

_IN_RANGE = "SELECT id, state FROM tasks WHERE id BETWEEN ? AND ? ORDER BY id"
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


Range = tuple[int, int]


class ParentFinder:
    """Create it before taking the lock. Under the lock, call `read`, and then `add` each new task.

    Without a `submitter`, as for the lines of a FIFO, `last` is a name like any other.
    """

    def __init__(self, all_options: Iterable[Mapping[str, Any]], submitter: str | None = None) -> None:
        wanted = {each for options in all_options for key in _KEYS for each in options.get(key, ())}
        self._ranges = [each for each in wanted if not isinstance(each, str)]
        self._globs = Globs(each for each in wanted if isinstance(each, str))
        self._is_needed = bool(wanted)
        self._submitter = submitter if submissions.LAST in wanted else None
        self._may_guess = submitter is not None
        self._transaction: Transaction | None = None
        self._submitted: submissions.Runs | None = None
        self._stored: dict[Range, list[Row]] = {}
        self._pruned_failures: dict[Range, int] = {}
        self._added: list[Row] = []
        self._names_of_glob: dict[str, list[str]] = defaultdict(list)
        self._tasks_of_name: dict[str, list[Row]] = {}

    def read(self, transaction: Transaction, last_id: int) -> None:
        if not self._is_needed:
            return
        self._transaction = transaction
        if self._submitter:
            self._submitted = submissions.latest(transaction, self._submitter)
            self._ranges += self._submitted or ()
        self._stored = transaction.rows_for_each(
            _IN_RANGE, ((first, last) for first, last in self._ranges if first <= last_id)
        )
        with_gaps = [
            (first, last) for (first, last), rows in self._stored.items() if len(rows) <= min(last, last_id) - first
        ]
        self._pruned_failures = retention.first_unsuccessful(transaction, with_gaps)
        matched = filter(self._globs.matching, self._globs.stored_names(transaction))
        for name, rows in _open_and_latest(transaction, matched):
            for row in rows:
                self._add_to_name(name, row)

    def add(self, task: int, name: str | None, state: str) -> None:
        """Tasks are added in the order of their ids, with no gap."""
        if self._is_needed:
            self._added.append((task, state))
            if name is not None:
                self._add_to_name(name, (task, state))

    def find(self, options: Mapping[str, Any]) -> Parents:
        parents: Parents = {}
        for key in _KEYS:
            for wanted in options.get(key, ()):
                found = self._named(key, wanted) if isinstance(wanted, str) else self._in_range(key, wanted)
                parents |= {task: (state, key == "after") for task, state in found}
        return parents

    def _add_to_name(self, name: str, row: Row) -> None:
        """A name stands for its open tasks or, if there are none, for its latest."""
        if (tasks := self._tasks_of_name.get(name)) is None:
            for glob in self._globs.matching(name):
                self._names_of_glob[glob].append(name)
                self._tasks_of_name[name] = [row]
            return
        (_, earlier_state), (_, state) = tasks[-1], row
        if earlier_state not in OPEN:
            self._tasks_of_name[name] = [row]
        elif state in OPEN:
            tasks.append(row)

    def _named(self, key: str, glob: str) -> list[Row]:
        if glob not in self._names_of_glob:
            if glob == submissions.LAST and self._submitter:
                return self._latest_submission(key)
            raise _missing(key, f"named {glob!r}", self._guess(glob))
        return sorted(row for name in self._names_of_glob[glob] for row in self._tasks_of_name[name])

    def _guess(self, word: str) -> str | None:
        """A guess takes long under the store's lock. So a FIFO gets none, since it may bring a million wrong lines."""
        if not (self._may_guess and self._transaction) or WILDCARD.search(word):
            return None
        return next(iter(names.nearest(self._transaction, word, {submissions.LAST: [submissions.LAST]})), None)

    def _latest_submission(self, key: str) -> list[Row]:
        runs = self._submitted or []
        if key == "after" and (pruned := [self._pruned_failures[run] for run in runs if run in self._pruned_failures]):
            raise NoSuchTask(
                f"after: task {pruned[0]} of your latest submit did not succeed and was pruned; "
                "name the others by id, or use --after-any"
            )
        if found := [row for run in runs for row in self._stored[run]]:
            return found
        raise submissions.no_tasks(self._submitted, f"{key}: ")

    def _in_range(self, key: str, wanted: Range) -> list[Row]:
        first, last = wanted
        found = self._stored.get(wanted, [])
        if self._added:
            first_added, _ = self._added[0]
            found = found + self._added[max(0, first - first_added) : max(0, last - first_added + 1)]
        ids = str(first) if first == last else f"{first}-{last}"
        if not found and first > 0 and wanted in self._stored:
            raise NoSuchTask(f"{key}: there is no task {ids} any more, since it was pruned; leave it out")
        if not found:
            raise _missing(key, ids)
        if key == "after" and wanted in self._pruned_failures:
            raise NoSuchTask(
                f"after: task {self._pruned_failures[wanted]} did not succeed and was pruned; "
                f"leave it out of the range {first}-{last}"
            )
        return found


def _missing(key: str, what: str, guess: str | None = None) -> NoSuchTask:
    advice = f"did you mean {guess!r}?" if guess else "a task can only follow one that came before it"
    return NoSuchTask(f"{key}: there is no task {what}; {advice}")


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
            if WILDCARD.search(glob):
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

    def stored_names(self, transaction: Transaction) -> set[str]:
        """The names that are worth trying. Each is read once, however many globs could match it."""
        spans = transaction.rows_for_each(_NAMES, ((first, last, last) for first, last in _spans(self._patterns)))
        return self._plain | {name for rows in spans.values() for (name,) in rows}


def _open_and_latest(transaction: Transaction, names: Iterable[str]) -> Iterator[tuple[str, list[Row]]]:
    """Each name with its open tasks and its latest in each other state, as (id, state) in order."""
    found = transaction.rows_for_each(_OPEN_AND_LATEST, ((name,) * len(State) for name in names))
    for (name, *_), rows in found.items():
        yield name, sorted(rows)


def _pieces(glob: str) -> list[_Piece]:
    start, *inside, end = WILDCARD.split(glob)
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
    latest_start = None
    for first, last in sorted(map(name_bounds, globs)):
        if latest_start is None or not first.startswith(latest_start):
            latest_start = first
            spans.append((first, last))
    return spans
