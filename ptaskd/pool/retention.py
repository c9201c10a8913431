"""Discarding ended tasks: first their rows, then their files. `prune` and `keep` both come here.

Files whose rows are gone, after a kill between the two or because another host deleted the rows, are strays.
"""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ptaskd.config.paths import Paths
from ptaskd.errors import StoreError
from ptaskd.execution import output
from ptaskd.store import Store

_AT_ONCE = 250


def discard(paths: Paths, store: Store, ids: Sequence[int]) -> list[int]:
    """One short transaction. Returns the tasks that went: an open one, or the parent of one, stays."""
    gone = store.pruning.delete(ids)
    output.delete(paths, gone)
    return gone


def prune(paths: Paths, store: Store, ids: Sequence[int]) -> list[int]:
    """Discard any number of tasks and give their space back, leaving the store to the workers half of the time."""
    pruned: list[int] = []
    for start in range(0, len(ids), _AT_ONCE):
        some = ids[start : start + _AT_ONCE]
        try:
            pruned += discard(paths, store, some)
        except StoreError:  # on a full disk even a deletion needs room, so the files go first
            output.delete(paths, store.pruning.dispensable(ids[start:]))
            store.sync(idle=True)
            pruned += discard(paths, store, some)
        time.sleep(store.pruning.rest)
    sweep(paths, store, shelves(paths))
    while store.pruning.shrink():
        time.sleep(store.pruning.rest)
    return pruned


def shelves(paths: Paths) -> list[str]:
    """The directories of output, each for a thousand ids."""
    with suppress(FileNotFoundError):
        return os.listdir(paths.output)
    return []


def sweep(paths: Paths, store: Store, some_shelves: Iterable[str]) -> None:
    """Delete strays."""
    for shelf in some_shelves:
        with suppress(FileNotFoundError, NotADirectoryError):
            numbers = {name.partition("-")[0] for name in os.listdir(f"{paths.output}/{shelf}")}
            output.delete(paths, store.pruning.deleted(sorted(int(each) for each in numbers if each.isdecimal())))
