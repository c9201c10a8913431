"""Telling the store that this host's pool runs, which schedules it has, and when its workers run this code."""

from ptaskd.config.paths import SETTINGS
from ptaskd.config.settings import Settings
from ptaskd.daemon.preflight import options_by_table
from ptaskd.errors import UsageError
from ptaskd.ipc.log import WARNING
from ptaskd.ipc.slots import Slots
from ptaskd.pool.pool import Pool
from ptaskd.pool.schedules import define_schedules
from ptaskd.store import Store
from ptaskd.store.schedules import Schedules
from ptaskd.system.placement import refusal_of_cpu_limit


class HostRegistration:
    """Workers that an earlier supervisor forked may run older code, so the store is told once they have all left."""

    def __init__(self, pool: Pool, slots: Slots) -> None:
        self._pool = pool
        self._slots = slots
        self._inherited_workers = slots.workers()
        self._is_complete = False

    def register(self, is_start: bool) -> None:
        settings = self._pool.settings
        definitions = define_schedules(settings)
        _check_cpu_limits(settings)
        with Store(self._pool.paths, settings, create=False) as store:
            store.join(inherits_workers=bool(self._inherited_workers))
            overruled = Schedules(store, settings.host).declare(definitions, is_start)
        for name, host in overruled.items():
            self._pool.log.write(f"schedule {name} follows host {host}, whose settings or time zone differ", WARNING)
        self._is_complete = not self._inherited_workers

    def complete(self, store: Store) -> None:
        """Record that all workers run the installed code, if that has become true."""
        if self._is_complete:
            return
        if all(self._slots.holder(index) != pid for index, pid in self._inherited_workers.items()):
            store.migrations.record_new_workers()
            self._is_complete = True


def _check_cpu_limits(settings: Settings) -> None:
    """Only the supervisor knows whether it has a cgroup, so this cannot be among the checks of `preflight`."""
    if settings.store is None and (refusal := refusal_of_cpu_limit()):  # with a shared store, another host may have one
        for table, options in options_by_table(settings).items():
            if options.get("max_cpus"):
                raise UsageError(f"{SETTINGS}: [{table}] has max_cpus, but {refusal}")
