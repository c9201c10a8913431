"""Deleting ended tasks, a few hundred in each transaction so that workers get their turns in between."""

from collections.abc import Iterator, Sequence

from ptaskd.store import records
from ptaskd.store.changes import forget_environment
from ptaskd.store.database import Database, id_lists
from ptaskd.task import Selection

_DISPENSABLE = """ending > 0 AND (has_dependents = 0 OR NOT EXISTS (
    SELECT 1 FROM edges CROSS JOIN tasks AS dependent
    WHERE parent = tasks.id AND dependent.id = child AND dependent.ending = 0))"""
_OLDEST_SUCCEEDED = f"""SELECT id, finished_at FROM tasks WHERE state = 'succeeded' AND {_DISPENSABLE}
                        ORDER BY ending, id LIMIT 500"""


class Pruning:
    def __init__(self, database: Database) -> None:
        self._database = database

    def prune(self, selection: Selection, dry_run: bool = False) -> Iterator[list[int]]:
        """Delete the selected tasks that have ended and that no open task depends on. Yields their ids."""
        with self._database.read():
            ids = records.select(self._database, selection)
        for some in id_lists(ids):
            with self._database.write():
                rows = self._database.rows(f"SELECT id FROM tasks WHERE id IN {some} AND {_DISPENSABLE} ORDER BY id")
                gone = [task for (task,) in rows]
                if not dry_run:
                    self._delete(gone)
            yield gone
        if not dry_run:
            self.shrink()

    def forget_output(self, ids: Sequence[int]) -> None:
        """Drop the output that the store itself holds for these tasks."""
        for some in id_lists(ids):
            with self._database.write():
                self._database.run(f"UPDATE attempts SET stdout = NULL, stderr = NULL WHERE task IN {some}")

    def shrink(self) -> None:
        self._database.shrink()

    def expire(self, keep: float) -> tuple[list[int], float | None]:
        """Delete some succeeded tasks older than `keep`. Returns them, and the seconds until the next is."""
        with self._database.write():
            rows, cutoff = self._database.rows(_OLDEST_SUCCEEDED), self._database.now - keep
            gone = [task for task, finished_at in rows if finished_at <= cutoff]
            self._delete(gone)
        if len(gone) == len(rows):
            return gone, 0.0 if gone else None
        return gone, min(finished_at for _, finished_at in rows if finished_at > cutoff) - cutoff

    def _delete(self, ids: Sequence[int]) -> None:
        database = self._database
        for some in id_lists(ids):
            rows = database.rows(f"DELETE FROM tasks WHERE id IN {some} RETURNING queue, state, environment")
            database.run(f"DELETE FROM attempts WHERE task IN {some}")
            database.run(f"DELETE FROM edges WHERE child IN {some}")
            for queue, state, _ in rows:
                database.count(queue, state, -1)
            for digest in {digest for _, _, digest in rows} - {None}:
                forget_environment(database, digest)
