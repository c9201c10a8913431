"""Telling the store that this host's pool runs, and when all of its workers run the installed code."""

from ptaskd.ipc.slots import Slots
from ptaskd.pool.pool import Pool
from ptaskd.store import Store


class HostRegistration:
    """Workers that an earlier supervisor forked may run older code, so the store is told once they have all left."""

    def __init__(self, pool: Pool, slots: Slots) -> None:
        self._pool = pool
        self._slots = slots
        self._inherited_workers = slots.workers()
        self._is_complete = False

    def register(self) -> None:
        with Store(self._pool.paths, self._pool.settings, create=False) as store:
            store.join(inherits_workers=bool(self._inherited_workers))
        self._is_complete = not self._inherited_workers

    def complete(self, store: Store) -> None:
        """Record that all workers run the installed code, if that has become true."""
        if self._is_complete:
            return
        if all(self._slots.holder(index) != pid for index, pid in self._inherited_workers.items()):
            store.migrations.record_new_workers()
            self._is_complete = True
