"""The supervisor's event loop, which compares the pool as it is with the pool that is wanted. It never runs a task.

Each step performs every duty, whatever woke it, so a lost or repeated wake-up does no harm. A duty that fails is
logged once and tried again, and does not hold up the others.
"""

import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from ptaskd.errors import PtaskdError, StoreBusy, StoreHeld, describe
from ptaskd.intake import Intake
from ptaskd.ipc.slots import ORDER_SIGNAL, SUPERVISOR, Slots
from ptaskd.ipc.stderr import say
from ptaskd.ipc.wakeup import WakeupPipe
from ptaskd.model.reserving import RECORD_EVERY
from ptaskd.pool import ingest
from ptaskd.pool.dispatcher import Dispatcher
from ptaskd.pool.pool import Pool
from ptaskd.pool.shutdown import leave_pool
from ptaskd.pool.supervisor.audit_relay import AuditRelay
from ptaskd.pool.supervisor.file_repair import FileRepair
from ptaskd.pool.supervisor.maintenance import Maintenance
from ptaskd.pool.supervisor.on_finish import Hook
from ptaskd.pool.supervisor.repeated_errors import RepeatedErrors
from ptaskd.pool.supervisor.worker_respawn import Spawner
from ptaskd.pool.supervisor.worker_table import LEAVE, WorkerTable
from ptaskd.pool.worker.lease import is_fresh
from ptaskd.store import Store
from ptaskd.store.dispatch import Request
from ptaskd.system import libc
from ptaskd.system.signals import Signals

if TYPE_CHECKING:
    from ptaskd.pool.supervisor.scheduler import Scheduler

LOCK_TIMEOUT = 0.5
"""How long the supervisor waits for a lock before it goes on to its other duties."""

_RETRY_AFTER = 0.5
_LOOK_AT_GATE_EVERY = 1.0
_LONGEST_SLEEP = 60.0  # timers are in wall-clock time, which may be set while we sleep
_TRANSITION_TIMEOUT = 5.0
"""How long a start, a reload or a stop waits for recovery, unread lines or the hook."""


def earliest(*times: float | None) -> float | None:
    """The least of some times or waits, where None stands for never."""
    return min((each for each in times if each is not None), default=None)


class Supervisor:
    """The caller takes slot 0, and then calls `start`, `step` until `finished`, and `leave`."""

    def __init__(self, pool: Pool, slots: Slots, intake: Intake) -> None:
        self.pool = pool
        self._slots = slots
        self._intake = intake
        self.store = Store(pool.paths, pool.settings, LOCK_TIMEOUT, create=False)
        self.signals = Signals(signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM, ORDER_SIGNAL)
        self.poller = select.epoll()
        self._wakeup = WakeupPipe(pool.paths.supervisor_wakeup)
        self._worker_wakeup = WakeupPipe(pool.paths.worker_wakeup)
        self.errors = RepeatedErrors(pool.log)
        self.workers = WorkerTable(pool, slots, self.poller)
        self.file_repair = FileRepair(pool, slots, intake, self.workers, self.poller, self._wakeup)
        self._spawner = Spawner(pool, slots, intake, self.workers, self.poller)
        self.hook = Hook(pool, self.store)
        self._dispatcher = Dispatcher(pool, self.store, slots, SUPERVISOR, intake)
        self._maintenance = Maintenance(pool, self.store, intake, self._dispatcher)
        self._audit_relay = AuditRelay(pool, self.store)
        self._scheduler: Scheduler | None = None
        self.file_repair.add(pool.paths.scoreboard, self.store.scoreboard.restore)

        self.wanted = pool.settings.workers
        self.stopping = False
        self.grace: float | None = None
        """While the pool stops, the seconds that running attempts have after TERM. None lets them finish."""
        self.caught_up = False
        """Whether every whole line that was written before the last step began is a task."""
        self.displaced = False
        """Whether our files were deleted and another pool has made its own. Nothing may be written to those."""
        self._fifos_are_empty = False
        self._timeout: float | None = 0
        self._finish_by: float | None = None

    def add_scheduler(self, scheduler: "Scheduler") -> None:
        """Only a daemon has one, so a batch runs no schedules."""
        self._scheduler = scheduler
        self.poller.register(scheduler.alarm, select.EPOLLIN)

    def start(self) -> None:
        """Clean up after an earlier pool and fork the workers. Raises if a worker cannot boot."""
        libc.adopt_orphans()
        self._wakeup.install()
        self._worker_wakeup.install()
        self.poller.register(self.signals, select.EPOLLIN)
        self.poller.register(self._wakeup, select.EPOLLIN)
        self._intake.watch(self.poller)
        self._slots.remove_stale_pid_files()
        self.workers.find_workers()
        self.file_repair.start()
        self.workers.order(LEAVE)
        with suppress(StoreBusy):
            self.workers.recover(self.store)
        self._spawner.fill_slots(self.wanted)
        deadline = time.monotonic() + _TRANSITION_TIMEOUT
        while self.workers.is_changing() and not self.errors.current and time.monotonic() < deadline:
            self.step(0.01)

    def step(self, timeout: float | None = None) -> list[int]:
        """Sleep until something happens, and perform every duty. Returns the descriptors that were readable."""
        readable = self._sleep(earliest(self._timeout, timeout))
        if self.displaced:
            return []
        self._handle_events(readable)
        self.caught_up = False
        duties = (
            self._repair_files,
            self._listen_to_other_hosts,
            self._empty_fifos,
            self._recover_slots,
            self._adjust_workers,
            self._renew_lease,
            self._run_schedules,
            self._dispatch,
            self._run_hooks,
            self._audit_relay.advance,
            self._maintenance.prune,
            self._maintenance.limit_disk,
            self._maintenance.free_payloads,
            self._maintenance.sync,
            self.errors.expire,
        )
        wait = earliest(*[self.perform(duty) for duty in duties])
        self._timeout = None if wait is None else min(wait, _LONGEST_SLEEP)
        return readable

    def perform(self, duty: Callable[[], float | None]) -> float | None:
        """Call a duty, which returns the seconds until it is due again, or None. One that fails is soon due again."""
        try:
            return duty()
        except (PtaskdError, OSError) as error:
            if isinstance(error, StoreBusy) and not isinstance(error, StoreHeld):
                return 0.01
            self.errors.report(describe(error))
            return _RETRY_AFTER

    def take_signals(self) -> set[int]:
        """A child may have exited since the step reaped, and taking its signal also takes the wake-up."""
        if signal.SIGCHLD in (caught := self.signals.take()):
            self.skip_next_sleep()
        return caught

    def skip_next_sleep(self) -> None:
        self._timeout = 0

    def prepare_for_reload(self) -> None:
        """Make tasks of the lines written so far, under the present settings, and close the store."""
        deadline = time.monotonic() + _TRANSITION_TIMEOUT
        while self.perform(self._ingest_lines) is not None and time.monotonic() < deadline:
            pass
        self.hook.kill()  # the new code could not watch over this run, so it runs the hook again
        self.store.close()

    def stop(self, grace: float | None) -> None:
        """Start no more attempts. End the running ones with `grace`, or let them finish if it is None."""
        if self.displaced:
            return
        self.stopping, self.grace = True, earliest(grace, self.grace)
        self.skip_next_sleep()
        self.perform(self._adjust_workers)

    @property
    def over_max_disk(self) -> str | None:
        """Why the pool cannot get under `max_disk`, if that is so."""
        return self._maintenance.over_max_disk

    @property
    def finished(self) -> bool:
        if self.displaced:
            return True
        if not self.stopping or self.workers.live:
            return False
        self._finish_by = self._finish_by or time.monotonic() + _TRANSITION_TIMEOUT
        if self.errors.current or time.monotonic() > self._finish_by:
            return True
        return not (self.workers.vacated or self.hook.is_running)

    def leave(self) -> None:
        self.hook.kill()
        if self.displaced:
            self._leave_displaced()
            return
        with suppress(OSError):
            os.unlink(self.pool.paths.pruning_mark)
        with suppress(PtaskdError, OSError):
            self.store.hosts.leave()
        self.store.close()
        self.poller.close()
        if self._scheduler:
            self._scheduler.alarm.close()
        self._reap_children()
        leave_pool(self.pool.paths, self._intake, self._slots, SUPERVISOR, self._report_stuck)
        self.file_repair.close()

    # Events

    def _sleep(self, timeout: float | None) -> list[int]:
        """Returns the readable descriptors, as soon as there is a reason for a step."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            wake_at = earliest(deadline, self.file_repair.due_at)
            timeout = None if wake_at is None else max(0.0, wake_at - time.monotonic())
            readable = [descriptor for descriptor, _ in self.poller.poll(timeout)]
            self.displaced = self.file_repair.is_displaced()
            files_changed = self.file_repair.schedule(readable)
            if self.displaced or timeout == 0 or not readable:
                return readable
            if files_changed and len(readable) == 1:
                continue  # a step now would make lock files again, which gets in the way of an `rm -r`
            # A writer that closes a FIFO wakes every reader. If a worker has taken its lines, we need no step.
            only_fifos = self._intake.pipes.keys() >= set(readable)
            if not only_fifos or self.perform(self._spool_lines) is not None:
                return readable

    def _handle_events(self, readable: list[int]) -> None:
        for descriptor in readable:
            if index := self.workers.handle_exit(descriptor):
                self._spawner.handle_death(index)
        self._reap_children()
        if readable:
            self._audit_relay.note_wakeup()
        if self._scheduler and self._scheduler.alarm.fileno() in readable:
            self._scheduler.handle_alarm()
        if self._wakeup.fileno() in readable:
            self._maintenance.note_activity()
            for message in filter(None, self._wakeup.read()):
                self.errors.report(message)

    def _reap_children(self) -> None:
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                self.hook.handle_exit(pid, status)

    # Duties. Each returns the seconds until it is due again, or None if only an event can make it so.

    def _repair_files(self) -> None:
        if not self.file_repair.repair_if_due():
            self.stop(self.pool.settings.grace)
            self.workers.terminate()

    def _listen_to_other_hosts(self) -> None:
        """This comes before any look at the store, so that no change falls between the look and the listening."""
        if (descriptor := self.store.listen()) is not None:
            with suppress(FileExistsError):
                self.poller.register(descriptor, select.EPOLLIN)

    def _spool_lines(self) -> float | None:
        grew, more = self._drain_fifos()
        return 0 if grew or more else None

    def _ingest_lines(self) -> float | None:
        """Bytes in a spool are safe, so the FIFOs are emptied first, and even if the store then fails."""
        try:
            _, more_in_fifos = self._drain_fifos()
        finally:
            more_in_spools = ingest.ingest(self._intake, self.store)
        self.caught_up = not (more_in_fifos or more_in_spools)
        return None if self.caught_up else 0

    def _empty_fifos(self) -> float | None:
        self._fifos_are_empty = False
        _, more = self._drain_fifos()
        self._fifos_are_empty = not more
        return 0 if more else None

    def _drain_fifos(self) -> tuple[bool, bool]:
        grew, more = self._intake.drain()
        if grew:
            self._maintenance.note_activity()
        return grew, more

    def _recover_slots(self) -> float | None:
        self.workers.recover(self.store)
        self._spawner.record_respawns(self.store)
        return 0.02 if self.workers.vacated else None

    def _adjust_workers(self) -> float | None:
        if self.stopping:
            return self.workers.stop(self.grace) if self.workers.live else 0.1
        self.workers.order(LEAVE, above=self.wanted)
        return self._spawner.fill_slots(self.wanted)

    def _renew_lease(self) -> float | None:
        return self._maintenance.renew_lease(self.wanted)

    def _run_schedules(self) -> float | None:
        """A pool that is stopping adds no task. The time counts as missed, unless another host handles it."""
        if self._scheduler is None or self.stopping or not self.workers.has_checked_store:
            return None
        return self._scheduler.advance()

    def _dispatch(self) -> float | None:
        """Record the journal, take in lines, release delayed tasks, hand out tasks, and pass on requests to cancel."""
        if not self.workers.has_checked_store:  # the scoreboard may still be that of an earlier pool
            return self._ingest_lines()
        scoreboard, lease = self.store.scoreboard, self.store.hosts.lease
        may_reserve = lease is None or is_fresh(scoreboard.renewed_at, lease)
        request = Request(for_host=True, may_start=not self.stopping, may_reserve=may_reserve)
        try:
            result = self._dispatcher.dispatch(request, with_lines=True)
        except PtaskdError:
            self.caught_up = self._fifos_are_empty and self._intake.is_empty()
            raise
        self.caught_up = self._fifos_are_empty and not result.more_lines
        if result.more_lines or (result.promised and result.more_ready and scoreboard.waiting_workers()):
            return 0
        return earliest(
            result.next_timer,
            self._dispatcher.take_back_stale_claims(),
            RECORD_EVERY if scoreboard.has_entries() or scoreboard.has_unrecorded() else None,
            _LOOK_AT_GATE_EVERY if result.more_ready and self._dispatcher.is_gated else None,
        )

    def _run_hooks(self) -> float | None:
        return self.hook.advance(at_once=self.stopping)

    # Leaving

    def _report_stuck(self, message: str) -> None:
        """`stop` and `status` read the note, and tell the user why the pool is still there."""
        self.errors.report(message)
        self._slots.set_note(SUPERVISOR, self._slots.note(SUPERVISOR) | {"stuck": message})

    def _leave_displaced(self) -> None:
        """Workers that left by themselves would write to the other pool's files. The log is that pool's too."""
        self.workers.kill_with_attempts()
        self._reap_children()
        say(f"another pool has replaced this pool's files in {self.pool.paths.directory}; this one has stopped")
