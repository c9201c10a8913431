"""Reading the status of a pool. The locks on its slots say who is alive; pid files are never read."""

from collections.abc import Callable
from typing import TypeVar

from ptaskd.client.health import examine
from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.errors import StoreError
from ptaskd.ipc.slots import OUT_OF_REACH, SUPERVISOR, Slots
from ptaskd.model.status import Holder, ResourceStatus, Status, WorkerStatus
from ptaskd.model.task import DEFAULT_QUEUE, Task
from ptaskd.report.health import BATCH_ENDED, DOWN
from ptaskd.store import Store

_SECONDS_FOR_STORE = 5.0
"""Longer than `health` waits, so that these views also work on a distant server."""

_Details = TypeVar("_Details")


def read_status(paths: Paths, settings: Settings, store: Store) -> Status:
    status, _ = read_status_with(paths, settings, store, lambda: None)
    return status


def read_status_with(
    paths: Paths, settings: Settings, store: Store, read_details: Callable[[], _Details]
) -> tuple[Status, _Details | None]:
    """Also what `read_details` reads of the store at the same moment, or None if the store cannot be read."""
    slots = Slots(paths)
    supervisor, store_error, details = slots.holder(SUPERVISOR), None, None
    note = slots.note(SUPERVISOR) if supervisor is not None else {}
    try:
        with store.within(_SECONDS_FOR_STORE), store.snapshot():
            counts, running, hosts = store.stats.counts(), store.queries.running(), store.hosts.all()
            paused, details = store.stats.paused(), read_details()
    except StoreError as error:
        counts, running, hosts, paused = None, [], None, None
        store_error = str(error)
    tasks = {task.worker: task for task in running if task.host == settings.host}
    workers = [WorkerStatus(index, pid or None, tasks.get(index)) for index, pid in slots.workers().items()]
    with store.within(_SECONDS_FOR_STORE):
        health = examine(paths, settings, store, store_error)
    warnings = [message for _, message in health.problems if message not in (DOWN, BATCH_ENDED)]
    if note.get("stopping"):
        warnings.append("the pool is stopping")
    if supervisor == OUT_OF_REACH:
        warnings.append("the pool runs in another PID namespace or on another machine, so its PIDs are unknown here")
    status = Status(
        supervisor_pid=supervisor or None,
        workers=workers,
        workers_wanted=note.get("wanted") or settings.workers,
        fifo=settings.queues[DEFAULT_QUEUE].fifo,
        counts=counts,
        paused=paused,
        hosts=hosts,
        warnings=warnings,
        health=health,
        out_of_reach=supervisor == OUT_OF_REACH,
        resources=None if counts is None else _resources(settings, running),
        suspended=None if counts is None else [task.id for task in running if task.suspended],
        cgroup=note.get("cgroup"),
    )
    return status, details


def _resources(settings: Settings, running: list[Task]) -> list[ResourceStatus]:
    found = {
        name: ResourceStatus(name, len(each.items) * each.share or each.amount, list(each.items), [])
        for name, each in settings.resources.items()
    }
    for task in running:
        for name, held in task.grants.items():
            if task.host == settings.host and name in found:
                holder = Holder(task.id, held, []) if isinstance(held, int) else Holder(task.id, len(held), held)
                found[name].holders.append(holder)
    return list(found.values())
