"""Deleting ended tasks, for `prune`, `keep` and `max_disk`. Their rows go first, and then their files.

Output is orphaned if a kill comes between the two steps, or if another host has deleted the rows.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from ptaskd.config.paths import Paths
from ptaskd.errors import StoreAway, StoreBusy, StoreError
from ptaskd.execution import output
from ptaskd.ipc import pruned_files
from ptaskd.store import Store

_TASKS_PER_TRANSACTION = 250
_SECONDS_PER_STEP = 0.2
_FEWEST_PER_STEP = 16


class Expiry:
    """The supervisor's deletions. It has other duties, and tasks with files go far more slowly than those without."""

    def __init__(self, paths: Paths, store: Store) -> None:
        self._paths = paths
        self._store = store
        self.most_per_step = _FEWEST_PER_STEP
        """How many tasks can go in a moment, judging by the last deletion."""

    def discard(self, ids: Sequence[int]) -> list[int]:
        began = time.monotonic()
        if gone := discard(self._paths, self._store, sorted(ids), expired=True):
            self.most_per_step = max(_FEWEST_PER_STEP, int(_SECONDS_PER_STEP * len(gone) / (time.monotonic() - began)))
        return gone


def discard(paths: Paths, store: Store, ids: Sequence[int], expired: bool = False) -> list[int]:
    """Delete tasks in one transaction, and return their ids. Open tasks and the parents of open tasks are kept."""
    gone = store.pruning.delete(ids, expired)
    output.delete(paths, gone)
    return gone


def prune(
    paths: Paths, store: Store, ids: Sequence[int], report: Callable[[list[int]], None] = lambda _: None
) -> list[int]:
    """Discard any number of tasks and free their space. `report` gets those that have gone, even after Ctrl-C."""
    pruned_files.delete_abandoned(paths)
    pruned: list[int] = []
    try:
        for gone in _discard_in_steps(paths, store, ids):
            pruned += gone
    finally:
        report(pruned)
    delete_orphaned_output(paths, store, output_directories(paths))
    copies = store.payloads.copies()
    while store.payloads.free(copies):
        copies = []
    while store.pruning.shrink():
        time.sleep(store.pruning.rest)
    return pruned


def _discard_in_steps(paths: Paths, store: Store, ids: Sequence[int]) -> Iterator[list[int]]:
    """The pauses leave the store to workers half of the time."""
    for start in range(0, len(ids), _TASKS_PER_TRANSACTION):
        chunk = ids[start : start + _TASKS_PER_TRANSACTION]
        try:
            yield discard(paths, store, chunk)
        except (StoreBusy, StoreAway):
            raise
        except StoreError:  # on a full disk even a deletion needs room, so the files go first
            output.delete(paths, store.pruning.prunable(ids[start:]))
            store.sync(idle=True)
            yield discard(paths, store, chunk)
        time.sleep(store.pruning.rest)


def output_directories(paths: Paths) -> list[str]:
    """The names of the directories that hold output, each for a thousand task ids."""
    with suppress(FileNotFoundError):
        return os.listdir(paths.output)
    return []


def delete_orphaned_output(paths: Paths, store: Store, directories: Iterable[str]) -> bool:
    """Returns whether any has gone."""
    has_deleted = False
    for directory in directories:
        with suppress(FileNotFoundError, NotADirectoryError):
            names = set(os.listdir(f"{paths.output}/{directory}"))
            numbers = {name.partition("-")[0] for name in names}
            orphans = store.pruning.deleted(sorted(int(each) for each in numbers if each.isdecimal()))
            output.delete(paths, orphans)
            has_deleted |= any(
                not os.path.lexists(f"{paths.output}/{directory}/{name}") for name in (names if orphans else ())
            )
    return has_deleted
