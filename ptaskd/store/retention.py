"""Deleting ended tasks, for `prune`, `keep` and `max_disk`. Choosing them is only reading, so it holds up no worker.

A little is remembered of a pruned task, so that nothing runs after a failure merely because it was pruned.
It is kept in rows that the first release ignores. That release remembers nothing of the tasks that it prunes.

- An edge outlives its parent. If it needed success, `needs_success` then says how the parent ended.
- Each run of consecutive ids that were pruned without success is a row of `cursors`.
- A counter has the latest ending of a failure that the pool pruned by itself, so that the next `wait` reports it.
"""

import time
from collections.abc import Iterable, Mapping, Sequence

from ptaskd.model.task import ENDED, State, id_ranges
from ptaskd.store import dependencies, environments
from ptaskd.store.database import Database
from ptaskd.store.schema import ENDING, START_OF_CALL
from ptaskd.store.stored_options import is_call
from ptaskd.store.transaction import POOL, Transaction, id_lists

_LONGEST_REST = 0.05
_LEAST_KEEP_OF_CALL = 10.0
"""Whatever the settings say, the caller of a Python function has this many seconds to fetch the result."""
_PRUNABLE = f"""{ENDING} > 0 AND (has_dependents = 0 OR (
    SELECT 1 FROM edges WHERE parent = tasks.id AND (SELECT ending FROM tasks AS task WHERE task.id = child) = 0
    LIMIT 1) IS NULL)"""
TASKS_PER_LOOK = 1000
"""The most that `Pruning.expired` returns at once. It is more than a pool can end during one step of its supervisor."""
_OLDEST = f"""SELECT ending, id, finished_at, substr(options, 1, {len(START_OF_CALL)}) FROM tasks
              WHERE state = '{{}}' AND {_PRUNABLE} ORDER BY ending, id LIMIT {TASKS_PER_LOOK}"""
_EXPIRED_FAILURE = "ending of expired failure"
_PARENT_SUCCEEDED, _PARENT_DID_NOT = 2, 3
_MARK_EDGES = "UPDATE edges SET needs_success = {} WHERE parent IN {{ids}} AND needs_success = 1"
_RUN_ENDING_AT = "pruned to {:019d}"
_FIRST_RUN = "SELECT position FROM cursors WHERE stream >= ? AND stream < 'pruned to :' ORDER BY stream LIMIT 1"


class Pruning:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.rest = 0.0
        """How long the last step kept others from writing. Wait as long before the next: locks are not fair."""

    def prunable(self, ids: Sequence[int]) -> list[int]:
        """Those of `ids` that have ended, and that no open task depends on."""
        with self._database.read() as transaction:
            return transaction.ids_where(_PRUNABLE, ids)

    def expired(self, keep: float | None, keep_failed: float | None = None) -> tuple[list[int], float | None]:
        """The oldest prunable tasks that have been kept long enough, and the seconds until another has.

        `keep` is for those that succeeded, and `keep_failed` for the others. None keeps them for ever.
        """
        periods = {state: keep if state is State.SUCCEEDED else keep_failed for state in ENDED}
        queries = {_OLDEST.format(state.value): period for state, period in periods.items() if period is not None}
        with self._database.read() as transaction:
            for query in queries:
                transaction.prefetch(query)
            kept_until = sorted(
                (ending, task, finished_at + (max(period, _LEAST_KEEP_OF_CALL) if is_call(options) else period))
                for query, period in queries.items()
                for ending, task, finished_at, options in transaction.rows(query)
            )
            now = transaction.now
        due = [task for _, task, until in kept_until if until <= now]
        if len(due) >= TASKS_PER_LOOK:
            return due[:TASKS_PER_LOOK], 0.0
        return due, min((until - now for *_, until in kept_until if until > now), default=0.0 if due else None)

    def delete(self, ids: Sequence[int], expired: bool = False) -> list[int]:
        """Delete those of `ids` that are still prunable, in one transaction, and return them.

        They have `expired` if a setting asks for this, and not a user.
        """
        if not ids:
            return []
        with self._database.write() as transaction:
            began = time.monotonic()
            self._delete(transaction, gone := transaction.ids_where(_PRUNABLE, ids), expired)
        self.rest = min(time.monotonic() - began, _LONGEST_REST)
        return gone

    def has_failure_expired_since(self, ending: int) -> bool:
        with self._database.read() as transaction:
            return transaction.counter(POOL, _EXPIRED_FAILURE) > ending

    def deleted(self, ids: Sequence[int]) -> list[int]:
        """Those of `ids` that this store gave out, and no longer has."""
        with self._database.read() as transaction:
            stored, last = set(transaction.ids_where("TRUE", ids)), transaction.counter(POOL, "ids")
        return [task for task in ids if 0 < task <= last and task not in stored]

    def forget_output(self, ids: Sequence[int]) -> None:
        """Drop the output that the store itself holds for these tasks."""
        for some in id_lists(ids):
            with self._database.write() as transaction:
                transaction.run(f"UPDATE attempts SET stdout = NULL, stderr = NULL WHERE task IN {some}")

    def shrink(self) -> bool:
        """Give back some of the space of deleted tasks. Call it again while it returns True."""
        began = time.monotonic()
        if not (more := self._database.shrink()):
            self._database.sync(idle=True)
        self.rest = min(time.monotonic() - began, _LONGEST_REST)
        return more

    def _delete(self, transaction: Transaction, ids: Sequence[int], expired: bool) -> None:
        rows = transaction.rows_for_ids(
            "SELECT id, queue, state, environment, ending FROM tasks WHERE id IN {ids} ORDER BY id", ids
        )
        transaction.run_for_ids("DELETE FROM tasks WHERE id IN {ids}", ids)
        transaction.run_for_ids("DELETE FROM attempts WHERE task IN {ids}", ids)
        transaction.run_for_ids("DELETE FROM edges WHERE child IN {ids}", ids)
        _remember_pruned(transaction, {task: state for task, _, state, *_ in rows})
        if expired and (endings := [ending for _, _, state, _, ending in rows if state != State.SUCCEEDED]):
            known = transaction.counter(POOL, _EXPIRED_FAILURE)
            transaction.count(POOL, _EXPIRED_FAILURE, max(known, *endings) - known)
        for _, queue, state, *_ in rows:
            transaction.count(queue, state, -1)
        environments.forget_unused(transaction, {digest for _, _, _, digest, _ in rows})


def _remember_pruned(transaction: Transaction, states: Mapping[int, str]) -> None:
    """Note how the tasks that are being pruned ended."""
    succeeded = [task for task, state in states.items() if state == State.SUCCEEDED]
    others = sorted(states.keys() - succeeded)
    transaction.run_for_ids(_MARK_EDGES.format(_PARENT_SUCCEEDED), succeeded)
    transaction.run_for_ids(_MARK_EDGES.format(_PARENT_DID_NOT), others)
    transaction.run_many(
        "INSERT INTO cursors (stream, position) VALUES (?, ?)",
        [(_RUN_ENDING_AT.format(last), first) for first, last in id_ranges(others)],
    )


def first_unsuccessful(transaction: Transaction, ranges: Iterable[tuple[int, int]]) -> dict[tuple[int, int], int]:
    """For each range that has one, the first task in it that was pruned without having succeeded."""
    keys = {(first, last): (_RUN_ENDING_AT.format(first),) for first, last in ranges}
    runs = transaction.rows_for_each(_FIRST_RUN, keys.values())
    return {
        (first, last): max(first, start)
        for (first, last), key in keys.items()
        for (start,) in runs[key]
        if start <= last
    }


def why_not_after_pruned(edge: dependencies.Edge, attempts: int, error: str | None) -> str | None:
    """Why a task with so many attempts and this error must not run after a parent that is pruned."""
    if edge.needs_success in (0, _PARENT_SUCCEEDED):
        return None
    errors = [dependencies.parent_error(edge.parent, state) for state in (State.FAILED, State.CANCELLED)]
    if error in errors or edge.needs_success == _PARENT_DID_NOT:
        return f"it runs after task {edge.parent}, which did not succeed and was pruned"
    if not attempts:  # an attempt would prove that all of its parents had succeeded
        return f"it runs after task {edge.parent}, which was pruned and may not have succeeded"
    return None
