"""What `after` and `after_any` stand for. The store is asked once, for all the tasks of a transaction."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from ptaskd.errors import NoSuchTask
from ptaskd.model.task import OPEN
from ptaskd.store import bulk, names, pruned
from ptaskd.store.database import Database, Row
from ptaskd.store.graph import Parents

KEYS = ("after_any", "after")
"""A parent that both name must succeed, so `after` comes last."""

_IN_RANGE = "SELECT id, state FROM tasks WHERE id BETWEEN ? AND ? ORDER BY id"

Range = tuple[int, int]


class ParentFinder:
    """Make it before taking the lock, `read` under it, and `add` each task that the transaction then makes."""

    def __init__(self, all_options: Iterable[Mapping[str, Any]]) -> None:
        wanted = {each for options in all_options for key in KEYS for each in options.get(key, ())}
        self._ranges = [each for each in wanted if not isinstance(each, str)]
        self._globs = names.Globs(each for each in wanted if isinstance(each, str))
        self._is_needed = bool(wanted)
        self._stored: dict[Range, list[Row]] = {}
        self._pruned_failures: dict[Range, int] = {}
        self._added: list[Row] = []
        self._names_of_glob: dict[str, list[str]] = defaultdict(list)
        self._tasks_of_name: dict[str, list[Row]] = {}

    def read(self, database: Database, last_id: int) -> None:
        if not self._is_needed:
            return
        self._stored = bulk.rows_for_each(database, _IN_RANGE, (each for each in self._ranges if each[0] <= last_id))
        with_gaps = [
            (first, last) for (first, last), rows in self._stored.items() if len(rows) <= min(last, last_id) - first
        ]
        self._pruned_failures = pruned.first_unsuccessful(database, with_gaps)
        matched = filter(self._globs.matching, self._globs.stored_names(database))
        for name, rows in names.open_and_latest(database, matched):
            for row in rows:
                self._add_to_name(name, row)

    def add(self, task: int, name: str | None, state: str) -> None:
        """Tasks are added in the order of their ids, with no gap."""
        if self._is_needed:
            self._added.append((task, state))
            if name is not None:
                self._add_to_name(name, (task, state))

    def find(self, options: Mapping[str, Any]) -> Parents:
        parents: Parents = {}
        for key in KEYS:
            for wanted in options.get(key, ()):
                found = self._named(key, wanted) if isinstance(wanted, str) else self._in_range(key, wanted)
                parents |= {task: (state, key == "after") for task, state in found}
        return parents

    def _add_to_name(self, name: str, row: Row) -> None:
        """A name stands for its open tasks or, if there are none, for its latest."""
        if (tasks := self._tasks_of_name.get(name)) is None:
            for glob in self._globs.matching(name):
                self._names_of_glob[glob].append(name)
                self._tasks_of_name[name] = [row]
            return
        (_, earlier_state), (_, state) = tasks[-1], row
        if earlier_state not in OPEN:
            self._tasks_of_name[name] = [row]
        elif state in OPEN:
            tasks.append(row)

    def _named(self, key: str, glob: str) -> list[Row]:
        if glob not in self._names_of_glob:
            raise _missing(key, f"named {glob!r}")
        return sorted(row for name in self._names_of_glob[glob] for row in self._tasks_of_name[name])

    def _in_range(self, key: str, wanted: Range) -> list[Row]:
        first, last = wanted
        found = self._stored.get(wanted, [])
        if self._added:
            first_added, _ = self._added[0]
            found = found + self._added[max(0, first - first_added) : max(0, last - first_added + 1)]
        if not found:
            raise _missing(key, str(first) if first == last else f"{first}-{last}")
        if key == "after" and wanted in self._pruned_failures:
            raise NoSuchTask(
                f"after: task {self._pruned_failures[wanted]} did not succeed and was pruned; "
                f"leave it out of the range {first}-{last}"
            )
        return found


def _missing(key: str, what: str) -> NoSuchTask:
    return NoSuchTask(f"{key}: there is no task {what}; a task can only follow one that came before it")
