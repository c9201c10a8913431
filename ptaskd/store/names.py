"""Looking up the words of a selection that are no ids: exact names, and `last`."""

from collections.abc import Mapping, Sequence

from ptaskd.errors import NoSuchTask, UnknownName
from ptaskd.model.options import id_range
from ptaskd.model.task import Reason, Selection, State
from ptaskd.store import submissions
from ptaskd.store.schema import STATE
from ptaskd.store.selection import WILDCARD
from ptaskd.store.transaction import Transaction

_WITH_NAME = "SELECT id FROM tasks WHERE name = ?"
_IN_RANGE = "SELECT id FROM tasks WHERE id BETWEEN ? AND ? ORDER BY id"
_CANDIDATES = (
    "SELECT name FROM tasks ORDER BY id DESC LIMIT 1000",
    "SELECT name FROM tasks WHERE name > ? ORDER BY name LIMIT 1",
    "SELECT name FROM tasks WHERE name < ? ORDER BY name DESC LIMIT 1",
)
"""A misspelt name is compared with those of the latest tasks, and with its neighbours in the index."""
_LONGEST_COMPARED = 80
_NO_NAMES = {
    **{state.value: ["--state", state.value] for state in State},
    **{reason.value: ["--reason", reason.value] for reason in Reason},
    "all": ["--all"],
    "last": [submissions.LAST],
    "latest": [submissions.LAST],
}
"""Words that users give for something other than a name, each with the arguments for that."""


def resolve(
    transaction: Transaction, selection: Selection, submitter: str, of_several: Sequence[State] = ()
) -> Selection:
    """Replace the names of `selection` by their tasks. A name that has none is an error.

    A name with one task is as good as its id. Of a name with several, only those in the states `of_several`
    are taken, if any are given.
    """
    alone: list[int] = []
    several: list[int] = []
    for name, rows in transaction.rows_for_each(_WITH_NAME, ((name,) for name in selection.names)).items():
        ids = [task for (task,) in rows] or _without_name(transaction, *name, submitter)
        (alone if len(ids) == 1 else several).extend(ids)
    several = sorted(set(several))
    if of_several:
        several = transaction.ids_where(f"{STATE} IN ({', '.join(repr(each.value) for each in of_several)})", several)
    ids = [*selection.ids, *alone]
    nothing = not (ids or selection.ranges or several)
    return selection._replace(names=(), ids=tuple(ids), found=tuple(several), nothing=nothing)


def latest_task(transaction: Transaction) -> int:
    task: int | None = transaction.value("SELECT id FROM tasks ORDER BY id DESC LIMIT 1")
    if task is None:
        raise NoSuchTask("the pool has no tasks; add one with 'ptaskd submit'")
    return task


def _without_name(transaction: Transaction, word: str, submitter: str) -> list[int]:
    """The tasks of a word that no task has as its name."""
    if word != submissions.LAST:
        raise UnknownName(word, _probably_meant(transaction, word))
    runs = submissions.latest(transaction, submitter)
    if ids := [task for rows in transaction.rows_for_each(_IN_RANGE, runs or ()).values() for (task,) in rows]:
        return ids
    raise submissions.no_tasks(runs)


def _probably_meant(transaction: Transaction, word: str) -> list[str]:
    """The arguments that the user may have meant by `word`, if any."""
    if word in _NO_NAMES:
        return _NO_NAMES[word]
    if WILDCARD.search(word):
        return ["--name", word]
    if ids := _misspelt_ids(word):
        return ids
    return nearest(transaction, word, _NO_NAMES)


def _misspelt_ids(word: str) -> list[str]:
    """`3,5`, `'3 5'`, `3..9` and `#7` as separate ids and ranges."""
    parts = word.replace("..", "-").replace(",", " ").replace("#", " ").split()
    try:
        return parts if all(map(id_range, parts)) else []
    except ValueError:
        return []


def nearest(transaction: Transaction, word: str, others: Mapping[str, list[str]]) -> list[str]:
    """The name that is most like `word`, or else the arguments for such a word of `others`. Empty if none is near."""
    from difflib import get_close_matches

    latest, following, preceding = _CANDIDATES
    rows = transaction.rows(latest) + transaction.rows_of_all((following, preceding), word)
    known = {**others, **{name[:_LONGEST_COMPARED].lower(): [name] for (name,) in rows if name}}
    matches = get_close_matches(word[:_LONGEST_COMPARED].lower(), known, n=1)
    return known[matches[0]] if matches else []
