"""Working out the result of a wait, although other commands may retry and prune its tasks meanwhile."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ptaskd.model.task import ENDED, OPEN, UNSUCCESSFUL, State, Task
from ptaskd.store import Store
from ptaskd.store.waits import Totals, Waits
from ptaskd.system.files import write_file


class WaitResult(NamedTuple):
    """The result of a wait, read at a moment when none of its tasks was open.

    `causes` counts the stored tasks that did not succeed. `pruned` counts those that are gone and may have failed.
    """

    tasks: list[Task]
    causes: Counter[str]
    pruned: int
    has_expired_failure: bool = False
    """The pool itself pruned a failure before any wait had seen it. Only the rest of `pruned` went during the wait."""

    @property
    def failed(self) -> int:
        return self.causes.total()

    @property
    def pruned_message(self) -> str:
        if self.has_expired_failure:
            return (
                "a task that did not succeed was pruned before any wait had reported it; "
                "'ptaskd logs --pool' names the failures, and a larger keep_failed or max_disk keeps them"
            )
        subject = "a task was" if self.pruned == 1 else f"{self.pruned:,} tasks were"
        return f"{subject} pruned during the wait, and not known to have succeeded; prune once the wait has returned"


class TaskTracker:
    """Follows the states of given tasks.

    A task that disappears counts as succeeded, unless the store's totals show that a failure was pruned meanwhile.
    """

    def __init__(self, store: Store, ids: Iterable[int], totals: Totals) -> None:
        """`totals` must have been read before any of `ids` was pruned."""
        self._store = store
        self._waits = Waits(store)
        self._totals = totals
        self.states = dict.fromkeys(sorted(ids), State.QUEUED)
        self.open = list(self.states)
        self.pruned = 0

    def refresh(self) -> None:
        """Ended tasks are read again only if some ended task has been retried or pruned."""
        with self._store.snapshot():
            totals = self._waits.totals()
            asked = self.open if totals.departures == self._totals.departures else list(self.states)
            found = self._waits.states(asked)
        gone = [self.states.pop(task) for task in asked if task not in found]
        may_have_failed = sum(state in UNSUCCESSFUL for state in gone) + totals.failures - self._totals.failures
        self.pruned += min(len(gone), may_have_failed, totals.pruned_failures - self._totals.pruned_failures)
        self.states |= found
        self.open = [task for task, state in found.items() if state in OPEN]
        self._totals = totals

    def unsuccessful(self) -> list[int]:
        return [task for task, state in self.states.items() if state in UNSUCCESSFUL]


class PoolTracker:
    """Follows all tasks that have ended since the last wait without a selection.

    That wait left a mark in a file: the store's identity, and its count of ended tasks. Create this inside a
    snapshot of the store.
    """

    def __init__(self, store: Store, mark_path: str) -> None:
        self._queries = store.queries
        self._waits = Waits(store)
        self._mark_path = mark_path
        self._since = self._read_mark()
        self._totals = self._waits.totals()
        self.has_expired_failure = store.pruning.has_failure_expired_since(self._since)
        self._failed_before = len(self.unsuccessful())

    def ended(self) -> list[int]:
        return self._queries.ended_since(self._since, ENDED)

    def unsuccessful(self) -> list[int]:
        return self._queries.ended_since(self._since, UNSUCCESSFUL)

    def count_pruned(self, still_failed: int) -> int:
        """A failure that is missing was either retried or pruned. The totals say how many can have been pruned."""
        totals = self._waits.totals()
        missing = self._failed_before + totals.failures - self._totals.failures - still_failed
        during_the_wait = max(0, min(missing, totals.pruned_failures - self._totals.pruned_failures))
        return during_the_wait + int(self.has_expired_failure)

    def save_mark(self, identity: str, endings: int) -> None:
        with suppress(OSError):
            write_file(self._mark_path, f"{identity} {endings}\n".encode())

    def _read_mark(self) -> int:
        identity, _ = self._queries.mark()
        with suppress(OSError, ValueError), open(self._mark_path) as file:
            marked_store, endings = file.read().split()
            return int(endings) if marked_store == identity else 0
        return 0
