"""Deleting ended tasks. Choosing them is only reading, so it holds up no worker."""

import time
from collections.abc import Sequence

from ptaskd.store import bulk, pruned
from ptaskd.store.changes import forget_environments
from ptaskd.store.database import POOL, Database, id_lists
from ptaskd.store.schema import ENDING

_LONGEST_REST = 0.05
_DISPENSABLE = f"""{ENDING} > 0 AND (has_dependents = 0 OR (
    SELECT 1 FROM edges WHERE parent = tasks.id AND (SELECT ending FROM tasks AS task WHERE task.id = child) = 0
    LIMIT 1) IS NULL)"""
_OLDEST_SUCCEEDED = f"""SELECT id, finished_at FROM tasks WHERE state = 'succeeded' AND {_DISPENSABLE}
                        ORDER BY ending, id LIMIT 250"""


class Pruning:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.rest = 0.0
        """How long the last step kept others from writing. Wait as long before the next: locks are not fair."""

    def dispensable(self, ids: Sequence[int]) -> list[int]:
        """Those of `ids` that have ended, and that no open task depends on."""
        with self._database.read():
            return self._among(ids, _DISPENSABLE)

    def expired(self, keep: float) -> tuple[list[int], float | None]:
        """Some dispensable tasks that succeeded over `keep` seconds ago, and the seconds until the next has."""
        with self._database.read():
            rows, cutoff = self._database.rows(_OLDEST_SUCCEEDED), self._database.now - keep
        due = [task for task, finished_at in rows if finished_at <= cutoff]
        waits = [finished_at - cutoff for _, finished_at in rows if finished_at > cutoff]
        return due, min(waits, default=0.0 if due else None)

    def delete(self, ids: Sequence[int]) -> list[int]:
        """Delete those of `ids` that are still dispensable, in one transaction, and return them."""
        if not ids:
            return []
        with self._database.write():
            began = time.monotonic()
            self._delete(gone := self._among(ids, _DISPENSABLE))
        self.rest = min(time.monotonic() - began, _LONGEST_REST)
        return gone

    def deleted(self, ids: Sequence[int]) -> list[int]:
        """Those of `ids` that this store gave out, and no longer has."""
        with self._database.read():
            stored, last = set(self._among(ids, "TRUE")), self._database.counter(POOL, "ids")
        return [task for task in ids if 0 < task <= last and task not in stored]

    def forget_output(self, ids: Sequence[int]) -> None:
        """Drop the output that the store itself holds for these tasks."""
        for some in id_lists(ids):
            with self._database.write():
                self._database.run(f"UPDATE attempts SET stdout = NULL, stderr = NULL WHERE task IN {some}")

    def shrink(self) -> bool:
        """Give back some of the space of deleted tasks. Call it again while it returns True."""
        began = time.monotonic()
        if not (more := self._database.shrink()):
            self._database.sync(idle=True)
        self.rest = min(time.monotonic() - began, _LONGEST_REST)
        return more

    def _among(self, ids: Sequence[int], condition: str) -> list[int]:
        statement = f"SELECT id FROM tasks WHERE id IN {{ids}} AND {condition} ORDER BY id"
        return sorted(task for (task,) in bulk.rows_for_ids(self._database, statement, ids))

    def _delete(self, ids: Sequence[int]) -> None:
        database = self._database
        rows = bulk.rows_for_ids(
            database, "SELECT id, queue, state, environment FROM tasks WHERE id IN {ids} ORDER BY id", ids
        )
        bulk.run_for_ids(database, "DELETE FROM tasks WHERE id IN {ids}", ids)
        bulk.run_for_ids(database, "DELETE FROM attempts WHERE task IN {ids}", ids)
        bulk.run_for_ids(database, "DELETE FROM edges WHERE child IN {ids}", ids)
        pruned.remember(database, {task: state for task, _, state, _ in rows})
        for _, queue, state, _ in rows:
            database.count(queue, state, -1)
        forget_environments(database, {digest for *_, digest in rows})
