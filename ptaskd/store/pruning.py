"""Deleting ended tasks. Choosing them is only reading, so it holds up no worker."""

import time
from collections.abc import Sequence

from ptaskd.store.changes import forget_environment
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
        statements = (f"SELECT id FROM tasks WHERE id IN {some} AND {condition} ORDER BY id" for some in id_lists(ids))
        return sorted(task for statement in statements for (task,) in self._database.rows(statement))

    def _delete(self, ids: Sequence[int]) -> None:
        database = self._database
        for some in id_lists(ids):
            rows = database.rows(f"SELECT queue, state, environment FROM tasks WHERE id IN {some} ORDER BY id")
            database.run(f"DELETE FROM tasks WHERE id IN {some}")
            database.run(f"DELETE FROM attempts WHERE task IN {some}")
            database.run(f"DELETE FROM edges WHERE child IN {some}")
            for queue, state, _ in rows:
                database.count(queue, state, -1)
            for digest in {digest for _, _, digest in rows} - {None}:
                forget_environment(database, digest)
