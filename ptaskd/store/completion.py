"""What follows when tasks end: the counts, their dependents, fail-fast, and the outbox of `on_finish`."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from ptaskd.model.task import Reason, State
from ptaskd.store import dependencies
from ptaskd.store.queries import read_tasks
from ptaskd.store.schema import STATE
from ptaskd.store.transaction import POOL, Bookkeeping, Transaction, id_lists

THIS_ENDING = "coalesce((SELECT value FROM counters WHERE queue = '' AND name = 'endings'), 0) + 1"

_END_QUEUED = f"""UPDATE tasks SET state = ?, reason = ?, error = ?, finished_at = ?, ending = {THIS_ENDING},
                                  exit_code = NULL, signal = NULL, due_at = NULL
                  WHERE id = ? AND {STATE} = 'queued'"""
_ADD_HOOK_EVENT = Bookkeeping(f"""INSERT INTO outbox (task, ending, due_at, payload) VALUES (?, {THIS_ENDING}, ?, ?)
            ON CONFLICT (task, ending) DO UPDATE SET payload = excluded.payload""")


class Ended(NamedTuple):
    id: int
    queue: str
    has_dependents: bool
    state: str
    reason: Reason | None = None
    error: str | None = None


class Completion:
    def __init__(self, directory: str, has_hook: bool, fail_fast: bool) -> None:
        self._directory = directory
        self._has_hook = has_hook
        self._fail_fast = fail_fast

    def end_queued(self, transaction: Transaction, tasks: Sequence[Ended]) -> None:
        """End tasks without an attempt. All of them end before any failure passes down."""
        self.write_endings(transaction, tasks)
        self.propagate(transaction, tasks)

    def write_endings(self, transaction: Transaction, tasks: Sequence[Ended]) -> None:
        """Write the end of queued tasks into their rows. The transaction must go on to `propagate` them."""
        transaction.run_many(
            _END_QUEUED,
            [
                (task.state, task.reason.value if task.reason else None, task.error, transaction.now, task.id)
                for task in tasks
            ],
        )
        transaction.wake_callers |= bool(tasks)
        for task in tasks:
            transaction.count(task.queue, "queued", -1)

    def propagate(self, transaction: Transaction, tasks: Sequence[Ended]) -> None:
        """Count `tasks`, whose rows already say that they have ended, and update their dependents and the outbox."""
        if not tasks:
            return
        transaction.counter_changes[POOL, "endings"] = 1
        ended = [*tasks, *self._fail_dependents(transaction, tasks)]
        for task in ended:
            transaction.count(task.queue, task.state)
            transaction.count(task.queue, f"ended {task.state}")
        if parents := [task.id for task in ended if task.has_dependents]:
            dependencies.shift_unmet(transaction, parents, -1)
            transaction.wake_worker = True
        if self._fail_fast and any(task.state != State.SUCCEEDED for task in ended):
            transaction.run("UPDATE queues SET paused = 1")
        if self._has_hook:
            self._add_hook_events(transaction, sorted(task.id for task in ended))

    def _fail_dependents(self, transaction: Transaction, tasks: Sequence[Ended]) -> list[Ended]:
        """Fail the queued tasks that needed the success of one of `tasks`, directly or not, and return them."""
        states = {task.id: task.state for task in tasks if task.has_dependents and task.state != State.SUCCEEDED}
        if not states:
            return []
        failing = [
            Ended(child.id, child.queue, child.has_dependents, State.FAILED.value, Reason.DEPENDENCY, child.error)
            for child in dependencies.children_to_fail(transaction, states)
        ]
        self.write_endings(transaction, failing)
        return failing

    def _add_hook_events(self, transaction: Transaction, ids: Sequence[int]) -> None:
        for task in (task for some in id_lists(ids) for task in read_tasks(transaction, some, self._directory)):
            transaction.run(_ADD_HOOK_EVENT, task.id, transaction.now, json.dumps(task.to_json()))
        transaction.wake_supervisor = True
