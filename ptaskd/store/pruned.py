"""What is remembered of pruned tasks, so that nothing runs after a failure merely because it was pruned.

It is kept in rows that earlier releases pass over. They remember nothing of the tasks that they prune.

- An edge outlives its parent. If it needed success, `needs_success` then says how the parent ended.
- Each run of consecutive ids that were pruned without success is a row of `cursors`.
"""

from collections.abc import Iterable, Mapping
from itertools import groupby

from ptaskd.model.task import State
from ptaskd.store import bulk, graph
from ptaskd.store.database import Database

_PARENT_SUCCEEDED, _PARENT_DID_NOT = 2, 3
_MARK_EDGES = "UPDATE edges SET needs_success = {} WHERE parent IN {{ids}} AND needs_success = 1"
_RUN_ENDING_AT = "pruned to {:019d}"
_FIRST_RUN = "SELECT position FROM cursors WHERE stream >= ? AND stream < 'pruned to :' ORDER BY stream LIMIT 1"


def remember(database: Database, states: Mapping[int, str]) -> None:
    """Note how the tasks that are being pruned ended."""
    succeeded = [task for task, state in states.items() if state == State.SUCCEEDED]
    others = sorted(states.keys() - succeeded)
    bulk.run_for_ids(database, _MARK_EDGES.format(_PARENT_SUCCEEDED), succeeded)
    bulk.run_for_ids(database, _MARK_EDGES.format(_PARENT_DID_NOT), others)
    runs = [[task for _, task in run] for _, run in groupby(enumerate(others), lambda pair: pair[1] - pair[0])]
    database.run_many(
        "INSERT INTO cursors (stream, position) VALUES (?, ?)",
        [(_RUN_ENDING_AT.format(run[-1]), run[0]) for run in runs],
    )


def first_unsuccessful(database: Database, ranges: Iterable[tuple[int, int]]) -> dict[tuple[int, int], int]:
    """For each range that has one, the first task in it that was pruned without having succeeded."""
    keys = {(first, last): (_RUN_ENDING_AT.format(first),) for first, last in ranges}
    runs = bulk.rows_for_each(database, _FIRST_RUN, keys.values())
    return {
        (first, last): max(first, start)
        for (first, last), key in keys.items()
        for (start,) in runs[key]
        if start <= last
    }


def objection(edge: graph.Edge, attempts: int, error: str | None) -> str | None:
    """Why a task with so many attempts and this error must not run after a parent that is pruned."""
    if edge.needs_success in (0, _PARENT_SUCCEEDED):
        return None
    blamed = error in (graph.blame(edge.parent, State.FAILED), graph.blame(edge.parent, State.CANCELLED))
    if blamed or edge.needs_success == _PARENT_DID_NOT:
        return f"it runs after task {edge.parent}, which did not succeed and was pruned"
    if not attempts:  # an attempt would prove that all of its parents had succeeded
        return f"it runs after task {edge.parent}, which was pruned and may not have succeeded"
    return None
