"""Reading the status of a pool. The locks on its slots say who is alive; pid files are never read."""

import os
from contextlib import closing

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.errors import StoreError, with_real_paths
from ptaskd.ipc.slots import OUT_OF_REACH, SUPERVISOR, Slots
from ptaskd.ipc.wakeup import WakeupPipe
from ptaskd.model.status import Holder, ResourceStatus, Status, WorkerStatus
from ptaskd.model.task import DEFAULT_QUEUE, Task
from ptaskd.store import Store
from ptaskd.system.flock import holder_of
from ptaskd.system.process import is_suspended


def read_status(paths: Paths, settings: Settings, store: Store) -> Status:
    slots = Slots(paths)
    supervisor, warnings = slots.holder(SUPERVISOR), []
    note = slots.note(SUPERVISOR) if supervisor is not None else {}
    try:
        with store.snapshot():
            counts, running, hosts = store.stats.counts(), store.queries.running(), store.hosts.all()
            paused = store.stats.paused()
    except StoreError as error:
        counts, running, hosts, paused = None, [], None, None
        warnings.append(str(error))
    tasks = {task.worker: task for task in running if task.host == settings.host}
    workers = [WorkerStatus(index, pid or None, tasks.get(index)) for index, pid in slots.workers().items()]
    if counts and (problem := note.get("stuck") or note.get("trouble")):
        warnings.append(problem)
    warnings += [each for each in _suspended_lock_holders(paths) if each not in warnings]
    if note.get("stopping"):
        warnings.append("the pool is stopping")
    if workers and supervisor is None:
        warnings.append("the supervisor is gone, and these workers leave after their tasks; run 'ptaskd start'")
    if supervisor == OUT_OF_REACH:
        warnings.append("the pool runs in another PID namespace or on another machine, so its PIDs are unknown here")
    if supervisor:
        warnings += _suspended_processes([supervisor, *(worker.pid for worker in workers if worker.pid)])
        if not os.path.lexists(paths.batch_lock):  # a batch has no FIFO
            warnings += _replaced_fifos(settings)
    return Status(
        supervisor_pid=supervisor or None,
        workers=workers,
        workers_wanted=note.get("wanted") or settings.workers,
        fifo=settings.queues[DEFAULT_QUEUE].fifo,
        counts=counts,
        paused=paused,
        hosts=hosts,
        warnings=warnings,
        out_of_reach=supervisor == OUT_OF_REACH,
        resources=None if counts is None else _resources(settings, running),
        suspended=None if counts is None else [task.id for task in running if task.suspended],
        cgroup=note.get("cgroup"),
    )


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


def _suspended_lock_holders(paths: Paths) -> list[str]:
    """An idle pool has not tried the lock yet, so this also wakes its supervisor, which logs the warning."""
    holders = {lock: holder_of(lock) for lock in (paths.store_lock, paths.queue_lock, paths.scoreboard_lock)}
    complaints = [with_real_paths(holder.complaint(lock)) for lock, holder in holders.items() if holder.suspended]
    with closing(WakeupPipe(paths.supervisor_wakeup)) as wakeup:
        for complaint in complaints:
            wakeup.wake(complaint)
    return complaints


def _suspended_processes(pids: list[int]) -> list[str]:
    return [f"process {pid} is suspended; run 'kill -CONT {pid}'" for pid in pids if is_suspended(pid)]


def _replaced_fifos(settings: Settings) -> list[str]:
    return [
        f"{queue.fifo} was deleted or replaced, so lines written to it do not arrive; "
        "move away any file in its place, and run 'ptaskd reload'"
        for queue in settings.queues.values()
        if not os.path.exists(queue.fifo) or os.path.isfile(queue.fifo)
    ]
