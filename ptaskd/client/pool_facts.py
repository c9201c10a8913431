"""One look at a pool, for the checks of its health. It takes no lock, and waits for no process."""

import os
from contextlib import closing, suppress
from math import inf

from ptaskd.client.activity import activity_of, sqlite_writer
from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.errors import StoreError, with_real_paths
from ptaskd.intake.spool import Spool
from ptaskd.ipc.slots import OUT_OF_REACH, STARTER, SUPERVISOR, Slots
from ptaskd.ipc.wakeup import WakeupPipe
from ptaskd.model.health import Activity, Backlog, Facts, StoreFacts, WorkerFacts
from ptaskd.pool.gates import is_any_gate_closed
from ptaskd.store import Store, health
from ptaskd.system.flock import holder_of
from ptaskd.system.process import boot_time


def read_facts(paths: Paths, settings: Settings, store: Store, store_error: str | None = None) -> Facts:
    """With `store_error`, the store has just failed and is not tried again."""
    slots = Slots(paths)
    supervisor = slots.holder(SUPERVISOR)
    is_batch = os.path.lexists(paths.batch_lock)
    stored, busy = (store_error, set()) if store_error else _read_store(paths, settings, store, supervisor is not None)
    disk = os.statvfs(paths.state)
    facts = Facts(
        directory=paths.directory,
        store=stored,
        is_observer=store.is_shared and supervisor is None and not os.path.lexists(paths.launch),
        is_batch=is_batch,
        workers=tuple(
            WorkerFacts(slot, activity_of(pid), not (slot in busy or slots.note(slot) or slots.order(slot)))
            for slot, pid in slots.workers().items()
        ),
        lock_holders=_lock_holders(paths),
        free_bytes=disk.f_frsize * (disk.f_bavail if os.geteuid() else disk.f_bfree) if disk.f_blocks else inf,
        free_files=disk.f_favail if disk.f_files else inf,
    )
    if supervisor is None:
        return facts
    note, scoreboard = slots.note(SUPERVISOR), store.scoreboard
    has_scoreboard = scoreboard.open() and scoreboard.is_current()  # the first release has none
    with closing(WakeupPipe(paths.supervisor_wakeup)) as wakeup:
        has_unread_wakeups = wakeup.has_unread()
    has_startable = isinstance(stored, StoreFacts) and stored.startable is not None
    return facts._replace(
        has_supervisor=True,
        supervisor=activity_of(supervisor),
        has_unread_wakeups=has_unread_wakeups and not is_batch,
        trouble=note.get("stuck") or note.get("trouble"),
        over_max_disk=note.get("over_max_disk"),
        is_changing=is_batch or bool(note.get("stopping")) or slots.holder(STARTER) is not None,
        workers_wanted=note.get("wanted") or settings.workers,
        has_gates=any(each is not None for each in (settings.max_load, settings.min_free_memory, settings.max_disk)),
        is_gate_closed=has_startable and is_any_gate_closed(paths, settings),
        seconds_since_dispatch=boot_time() - scoreboard.last_attempt[1] if has_scoreboard else inf,
        seconds_since_commit=boot_time() - scoreboard.dispatched_at if has_scoreboard else inf,
        lost_fifos=() if is_batch or supervisor == OUT_OF_REACH else _lost_fifos(settings),
    )


def _read_store(paths: Paths, settings: Settings, store: Store, is_up: bool) -> tuple[StoreFacts | str, set[int]]:
    """The facts or the error, and the slots that have a running task."""
    try:
        with store.snapshot() as transaction:
            facts = StoreFacts(
                now=transaction.now,
                has_live_host=not is_up and any(host.alive for host in store.hosts.all()),
                startable=health.startable(transaction, settings, store.attempts) if is_up else None,
                backlogs=_backlogs(paths, settings, store, transaction.clock_offset) if is_up else (),
                hooks=health.hook_facts(transaction, settings),
                idle_lock_holder=health.idle_lock_holder(transaction) if store.is_shared else None,
            )
            return facts, health.busy_slots(transaction, settings.host) if facts.startable else set()
    except StoreError as error:
        return str(error), set()


def _backlogs(paths: Paths, settings: Settings, store: Store, clock_offset: float) -> tuple[Backlog, ...]:
    """Without the queue lock a reading may be out of date, which the next look corrects."""
    found = []
    for queue in settings.queues:
        for spool in (Spool(f"{paths.spool}/{queue}.{inode}") for inode in "ab"):
            with suppress(FileNotFoundError):
                if spool.has_content() and (lines := spool.read(store.enqueue.position(spool.stream()))):
                    written_at = os.path.getmtime(spool.path) + clock_offset
                    found.append(Backlog(queue, lines.stream, lines.position, written_at))
    return tuple(found)


def _lock_holders(paths: Paths) -> tuple[tuple[str, Activity], ...]:
    """A writer of ours has both the store's lock and SQLite's, and is named once."""
    pids = {lock: holder_of(lock).pid for lock in (paths.store_lock, paths.queue_lock, paths.scoreboard_lock)}
    if (writer := sqlite_writer(paths.database)) and writer != pids[paths.store_lock]:
        pids[paths.database] = writer
    return tuple((with_real_paths(lock), holder) for lock, pid in pids.items() if (holder := activity_of(pid)))


def _lost_fifos(settings: Settings) -> tuple[str, ...]:
    fifos = (queue.fifo for queue in settings.queues.values())
    return tuple(fifo for fifo in fifos if not os.path.exists(fifo) or os.path.isfile(fifo))
