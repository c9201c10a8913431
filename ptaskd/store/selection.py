"""Finding the tasks that a selection stands for: by ids, ranges, state, reason, queue, name or age."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from ptaskd.errors import NoSuchTask
from ptaskd.model.task import MAX_ID, OPEN, Reason, Selection, State
from ptaskd.store import reasons
from ptaskd.store.schema import ENDING, NAME, STATE
from ptaskd.store.transaction import POOL, Transaction, id_lists

_LAST_CHARACTER = "\U0010ffff"
WILDCARD = re.compile(r"\[.*\]|[*?\[]", re.DOTALL)
_FIRST_IN_RANGE = "SELECT id FROM tasks WHERE id BETWEEN ? AND ? ORDER BY id LIMIT 1"
_ENDED_BEFORE = """SELECT min(ending), max(finished_at) FROM (
    SELECT ending, finished_at FROM tasks WHERE state = ? AND ending < ? ORDER BY ending DESC LIMIT 5000) AS page"""


def select_ids(transaction: Transaction, selection: Selection, among: Sequence[int] | None = None) -> list[int]:
    """The ids that match, in order. An id that is named and unknown is an error; a range may have gaps.

    With `among`, those ids stand in for the selection's ids and ranges, and need not exist.
    """
    assert not selection.names, "without `names.resolve`, they would select every task"
    if among is None:
        _refuse_unknown(transaction, selection)
        places = [f"id IN {some}" for some in id_lists(selection.ids + selection.found)]
        places += [f"id BETWEEN {first:d} AND {last:d}" for first, last in selection.ranges]
    else:
        places = [f"id IN {some}" for some in id_lists(among)]
    if selection.nothing or (among is not None and not among):
        return []
    order = " ORDER BY id" if places else ""
    if not places and selection.since is not None and not name_bounds(selection.name or "")[0]:
        places = _open_or_lately_ended(transaction, selection.states or list(State), selection.since)
    conditions, parameters = _conditions(transaction, selection, is_placed=bool(places))
    wheres = [f"{place}{conditions}{order}" for place in places or ["TRUE"]]
    rows = transaction.rows_of_all((f"SELECT id, name FROM tasks WHERE {where}" for where in wheres), *parameters)
    return sorted({task for task, name in rows if matches_name(name, selection.name)})


def _refuse_unknown(transaction: Transaction, selection: Selection) -> None:
    known = transaction.rows_for_ids("SELECT id FROM tasks WHERE id IN {ids} ORDER BY id", selection.ids)
    if unknown := set(selection.ids) - {task for (task,) in known}:
        raise missing(transaction, min(unknown), min(unknown))
    for (first, last), rows in transaction.rows_for_each(_FIRST_IN_RANGE, selection.ranges).items():
        if not rows:
            raise missing(transaction, first, last)


def missing(transaction: Transaction, first: int, last: int) -> NoSuchTask:
    """The error for a range of ids that has no task. Ids are given out in order, and only pruning deletes a task."""
    last_given = min(last, transaction.counter(POOL, "ids"))
    if 0 < first <= last_given:
        cause = f"task {first} was pruned" if first == last_given else f"tasks {first} to {last_given} were pruned"
        return NoSuchTask(f"{cause}; 'ptaskd list --all' shows the tasks that are left")
    wanted = first if first == last else f"from {first} to {last}"
    return NoSuchTask(f"there is no task {wanted}; 'ptaskd list --all' shows the ids")


def _open_or_lately_ended(transaction: Transaction, states: Sequence[State], seconds: float) -> list[str]:
    """The parts of the index `by_state` in which to look for tasks that are open, or ended in the last `seconds`.

    An index of times would slow down every task. This one has the order in which endings were recorded, which is
    nearly the same. So it is read backwards, until a whole page of tasks is too old.
    """
    places = []
    for state in states:
        earliest = 0 if state in OPEN else MAX_ID
        while earliest:
            [(ending, finished_at)] = transaction.rows(_ENDED_BEFORE, str(state), earliest)
            if finished_at is None or finished_at < transaction.now - seconds:
                break
            earliest = ending
        places.append(f"state = {State(state).value!r} AND ending >= {earliest:d}")
    return places


def _conditions(transaction: Transaction, selection: Selection, is_placed: bool) -> tuple[str, list[object]]:
    """Tasks are found in a place that the caller names, or else by the start of their name, or else by state."""
    name_start, _ = name_bounds(selection.name or "")
    by_name = not is_placed and bool(name_start)
    state, name = STATE if is_placed or by_name else "state", "name" if by_name else NAME
    conditions: dict[str, Sequence[object]] = {}
    if states := selection.states or ([State.FAILED] if selection.reasons else []):  # only a failed task has a reason
        conditions[f"{state} IN ({', '.join(repr(State(each).value) for each in states)})"] = ()
    if selection.reasons:
        wanted = ", ".join(repr(Reason(each).value) for each in selection.reasons)
        conditions[f"{reasons.of_task(transaction)} IN ({wanted})"] = ()
    if selection.queue is not None:
        conditions["queue = ?"] = [selection.queue]
    if selection.name is not None:
        conditions[f"{name} BETWEEN ? AND ?"] = name_bounds(selection.name)
    if selection.older_than is not None:
        conditions["finished_at <= ?"] = [transaction.now - selection.older_than]
    if selection.since is not None:
        conditions[f"({ENDING} = 0 OR finished_at >= ?)"] = [transaction.now - selection.since]
    return "".join(f" AND {each}" for each in conditions), [one for each in conditions.values() for one in each]


def matches_name(name: str, glob: str | None) -> bool:
    return glob is None or name == glob or fnmatchcase(name, glob)


def name_bounds(glob: str) -> tuple[str, str]:
    """The first and the last name that could match."""
    start = WILDCARD.split(glob)[0]
    return start, start if start == glob else start + _LAST_CHARACTER
