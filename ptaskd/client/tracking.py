"""How the awaited tasks stand, while others retry and prune them."""

from collections.abc import Iterable
from typing import NamedTuple

from ptaskd.model.task import OPEN, UNSUCCESSFUL, State, Task
from ptaskd.store import Store
from ptaskd.store.waits import Totals, Waits


class Verdict(NamedTuple):
    """How a wait came out, at one moment at which none of its tasks was open.

    `failed` counts the stored tasks that did not succeed, and `pruned` those that are gone and may not have.
    """

    tasks: list[Task]
    failed: int
    pruned: int

    @property
    def pruned_message(self) -> str:
        subject = "a task was" if self.pruned == 1 else f"{self.pruned:,} tasks were"
        return f"{subject} pruned during the wait, and not known to have succeeded; prune once the wait has returned"


class Tracker:
    """A task that vanishes has succeeded, unless the store's totals show that a failure was pruned meanwhile."""

    def __init__(self, store: Store, ids: Iterable[int], totals: Totals) -> None:
        """`totals` are from a moment at which none of `ids` was pruned yet."""
        self._store = store
        self._waits = Waits(store)
        self._totals = totals
        self.states = dict.fromkeys(sorted(ids), State.QUEUED)
        self.open = list(self.states)
        self.pruned = 0

    def look(self) -> None:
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
