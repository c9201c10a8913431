"""What follows when tasks end: the counts, their dependents, and the outbox of `on_finish`."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from ptaskd.model.task import Reason, State
from ptaskd.store import bulk, graph, records
from ptaskd.store.database import POOL, Database
from ptaskd.store.schema import STATE

THIS_ENDING = "coalesce((SELECT value FROM counters WHERE queue = '' AND name = 'endings'), 0) + 1"

_END_QUEUED = f"""UPDATE tasks SET state = ?, reason = ?, error = ?, finished_at = ?, ending = {THIS_ENDING},
                                  exit_code = NULL, signal = NULL, due_at = NULL
                  WHERE id = ? AND {STATE} = 'queued'"""
_DOOMED = f"needs_success = 1 AND {STATE} = 'queued'"
_QUEUE_AND_DEPENDENTS = "SELECT id, queue, has_dependents FROM tasks WHERE id IN {ids} ORDER BY id"
_POST = f"""INSERT INTO outbox (task, ending, due_at, payload) VALUES (?, {THIS_ENDING}, ?, ?)
            ON CONFLICT (task, ending) DO UPDATE SET payload = excluded.payload"""


class Ended(NamedTuple):
    id: int
    queue: str
    has_dependents: bool
    state: str
    reason: Reason | None = None
    error: str | None = None


class Completion:
    def __init__(self, database: Database, directory: str, has_hook: bool) -> None:
        self._database = database
        self._directory = directory
        self._has_hook = has_hook

    def end_queued(self, tasks: Sequence[Ended]) -> None:
        """End tasks without an attempt. All of them end before any failure passes down."""
        self.mark(tasks)
        self.follow(tasks)

    def mark(self, tasks: Sequence[Ended]) -> None:
        """Write the end of queued tasks into their rows. The transaction must go on to `follow` them."""
        database = self._database
        database.run_many(
            _END_QUEUED,
            [(task.state, task.reason and task.reason.value, task.error, database.now, task.id) for task in tasks],
        )
        for task in tasks:
            database.count(task.queue, "queued", -1)

    def follow(self, tasks: Sequence[Ended]) -> None:
        """Do all that follows from the end of `tasks`, whose own rows say so already."""
        if not tasks:
            return
        database = self._database
        database.pending[POOL, "endings"] = 1
        ended = [*tasks, *self._pass_failure_down(tasks)]
        for task in ended:
            database.count(task.queue, task.state)
            database.count(task.queue, f"ended {task.state}")
        if parents := [task.id for task in ended if task.has_dependents]:
            graph.shift_unmet(database, parents, -1)
            database.wake_worker = True
        if self._has_hook:
            self._post(sorted(task.id for task in ended))

    def _pass_failure_down(self, tasks: Sequence[Ended]) -> list[Ended]:
        """Fail the queued tasks that needed the success of one of `tasks`, directly or not, and return them."""
        states = {task.id: task.state for task in tasks if task.has_dependents and task.state != State.SUCCEEDED}
        if not states:
            return []
        parents = graph.descend(self._database, states, _DOOMED)
        doomed = []
        for task, queue, has_dependents in bulk.rows_for_ids(self._database, _QUEUE_AND_DEPENDENTS, sorted(parents)):
            error = graph.blame(parents[task], states.get(parents[task], State.FAILED))
            doomed.append(Ended(task, queue, has_dependents, State.FAILED.value, Reason.DEPENDENCY, error))
        self.mark(doomed)
        return doomed

    def _post(self, ids: Sequence[int]) -> None:
        database = self._database
        for task in records.read(database, ids, self._directory):
            database.run(_POST, task.id, database.now, json.dumps(task.to_json()))
        database.wake_supervisor = True
