"""Queueing ended tasks again. Everything that matters is read at once, and the decisions are made in memory."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ptaskd.errors import UsageError
from ptaskd.model.task import UNSUCCESSFUL, Reason
from ptaskd.store import dependencies, enqueue, retention
from ptaskd.store.transaction import POOL, Transaction

COMMAND_GIVEN = "it was rejected, and has a new command since; retry it"
"""The error of a rejected task that may be retried."""

_FAILED_AS_DEPENDENT = f"reason = '{Reason.DEPENDENCY}'"
_CANDIDATES = "SELECT id, queue, state, reason, error, unique_key, attempts FROM tasks WHERE id IN {ids} ORDER BY id"
_REOPEN = """UPDATE tasks SET state = 'queued', ending = 0, failures = 0, crashes = 0, cancel_requested = 0,
                 reason = NULL, error = NULL, exit_code = NULL, signal = NULL, finished_at = NULL, ready_at = ?
             WHERE id = ?"""


class _Candidate(NamedTuple):
    id: int
    queue: str
    state: str
    reason: str | None
    error: str | None
    unique_key: str | None
    attempts: int


def retry(transaction: Transaction, wanted: Sequence[int], named: Collection[int]) -> list[int]:
    """Queue the ended tasks `wanted` again, with those that failed for depending on them, and return them all.

    A task that cannot be retried is passed over, unless it is one of `named` or nothing else is retried.
    """
    plan = _Plan(transaction, wanted)
    reopened = plan.reopenable(wanted)
    passed_over = set(wanted) - {task.id for task in reopened}
    if refused := passed_over.intersection(named) if reopened else passed_over:
        raise UsageError(f"cannot retry task {min(refused)}: {plan.refusal(min(refused))}")
    transaction.run_many(_REOPEN, [(transaction.now, task.id) for task in reopened])
    for task in reopened:
        transaction.count(task.queue, task.state, -1)
        transaction.count(task.queue, "queued")
        if task.state in UNSUCCESSFUL:
            transaction.count(POOL, "retried unsuccessful")
    ids = [task.id for task in reopened]
    dependencies.shift_unmet(transaction, ids, +1)
    return ids


class _Plan:
    def __init__(self, transaction: Transaction, wanted: Sequence[int]) -> None:
        ids = sorted([*wanted, *dependencies.descend(transaction, wanted, _FAILED_AS_DEPENDENT)])
        self._tasks = {task.id: task for task in map(_Candidate._make, transaction.rows_for_ids(_CANDIDATES, ids))}
        self._holders = enqueue.holders_of_keys(transaction, (task.unique_key for task in self._tasks.values()))
        self._children: dict[int, list[int]] = defaultdict(list)
        self._unsuccessful_parents: dict[int, dict[int, str]] = defaultdict(dict)
        self._objections: dict[int, str] = {}
        """By child, why a pruned parent keeps it from running."""
        for edge in dependencies.edges_to(transaction, ids):
            self._children[edge.parent].append(edge.child)
            child = self._tasks[edge.child]
            if edge.parent_state is None:
                if objection := retention.why_not_after_pruned(edge, child.attempts, child.error):
                    self._objections.setdefault(child.id, objection)
            elif edge.needs_success and edge.parent_state in UNSUCCESSFUL:
                self._unsuccessful_parents[child.id][edge.parent] = edge.parent_state

    def reopenable(self, wanted: Sequence[int]) -> list[_Candidate]:
        """The tasks to queue again. The lowest id goes first, and a child is tried again after each parent."""
        waiting = sorted(wanted)
        reopened: dict[int, _Candidate] = {}
        while waiting:
            task = self._tasks[heapq.heappop(waiting)]
            if task.id in reopened or self._unsuccessful_parents.get(task.id) or self.refusal(task.id):
                continue
            reopened[task.id] = task
            if task.unique_key is not None:
                self._holders[task.unique_key] = task.id
            for child in self._children[task.id]:
                self._unsuccessful_parents[child].pop(task.id, None)
                heapq.heappush(waiting, child)
        return list(reopened.values())

    def refusal(self, task_id: int) -> str | None:
        task = self._tasks[task_id]
        if task.reason == Reason.REJECTED and task.error != COMMAND_GIVEN:
            return f"it was rejected; give it a command first, with 'ptaskd edit {task.id} --command ...'"
        if objection := self._objections.get(task.id):
            return f"{objection}; change its dependencies first, with 'ptaskd edit {task.id} --no-after' for none"
        if parents := self._unsuccessful_parents.get(task.id):
            return f"{dependencies.parent_error(*min(parents.items()))}; retry that one"
        if task.unique_key in self._holders:
            return f"task {self._holders[task.unique_key]} is open and has its unique key; wait for that one"
        return None
