"""What follows when tasks end: the counts, their dependents, and the outbox of `on_finish`."""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ptaskd.store import graph, records
from ptaskd.store.database import POOL, Database
from ptaskd.store.schema import STATE
from ptaskd.task import Reason

THIS_ENDING = "coalesce((SELECT value FROM counters WHERE queue = '' AND name = 'endings'), 0) + 1"

_END_QUEUED = f"""UPDATE tasks SET state = ?, reason = ?, error = ?, finished_at = ?, ending = {THIS_ENDING},
                                  exit_code = NULL, signal = NULL, due_at = NULL
                  WHERE id = ? AND {STATE} = 'queued'"""
_DOOMED_CHILDREN = """
    SELECT child, (SELECT queue FROM tasks WHERE id = child), (SELECT has_dependents FROM tasks WHERE id = child)
    FROM edges WHERE parent = ? AND needs_success = 1 AND (SELECT state FROM tasks WHERE id = child) = 'queued'"""


class Ended(NamedTuple):
    id: int
    queue: str
    has_dependents: bool
    state: str


class Endings:
    def __init__(self, database: Database, directory: str, has_hook: bool) -> None:
        self._database = database
        self._directory = directory
        self._has_hook = has_hook

    def end_queued(self, tasks: Sequence[Ended], reason: Reason | None, error: str | None) -> None:
        """End tasks without an attempt. All of them end before any failure passes down."""
        self._mark(tasks, reason, error)
        self.follow(tasks)

    def follow(self, tasks: Iterable[Ended]) -> None:
        """Do all that follows from the end of `tasks`, whose own rows say so already."""
        database = self._database
        database.pending[POOL, "endings"] = 1
        ended = list(tasks)
        for task in ended:  # the list grows as failure passes down the graph
            database.count(task.queue, task.state)
            database.count(task.queue, f"ended {task.state}")
            if task.has_dependents and task.state != "succeeded":
                doomed = [Ended._make((*row, "failed")) for row in database.rows(_DOOMED_CHILDREN, task.id)]
                self._mark(doomed, Reason.DEPENDENCY, graph.blame(task.id, task.state))
                ended += doomed
        if parents := [task.id for task in ended if task.has_dependents]:
            graph.shift_unmet(database, parents, -1)
            database.wake_worker = True
        if self._has_hook:
            self._post(sorted(task.id for task in ended))

    def _mark(self, tasks: Sequence[Ended], reason: Reason | None, error: str | None) -> None:
        now = self._database.now
        self._database.run_many(
            _END_QUEUED, [(task.state, reason and reason.value, error, now, task.id) for task in tasks]
        )
        for task in tasks:
            self._database.count(task.queue, "queued", -1)

    def _post(self, ids: Sequence[int]) -> None:
        database = self._database
        for task in records.read(database, ids, self._directory):
            database.run(
                f"""INSERT INTO outbox (task, ending, due_at, payload) VALUES (?, {THIS_ENDING}, ?, ?)
                    ON CONFLICT (task, ending) DO UPDATE SET payload = excluded.payload""",
                task.id,
                database.now,
                json.dumps(task.to_json()),
            )
            database.wake_supervisor = True
