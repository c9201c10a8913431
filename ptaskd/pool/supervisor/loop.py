"""The supervisor: one loop that compares what is with what is wanted. It never runs a task.

Each step does every duty, whatever woke it, so a lost or a doubled hint does no harm. A duty that
fails is logged once and tried again; it holds up no other.
"""

import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ptaskd.errors import PtaskdError, StoreBusy, StoreHeld, describe
from ptaskd.intake import Intake
from ptaskd.ipc import machine
from ptaskd.ipc.log import WARNING
from ptaskd.ipc.slots import NUDGE, SUPERVISOR, Slots
from ptaskd.ipc.wakeup import WakeupPipe
from ptaskd.pool import ingest
from ptaskd.pool.context import Pool
from ptaskd.pool.gates import closed_gate
from ptaskd.pool.supervisor.error_throttle import ErrorThrottle
from ptaskd.pool.supervisor.file_repair import Repairs
from ptaskd.pool.supervisor.hook import Hook
from ptaskd.pool.supervisor.maintenance import Maintenance
from ptaskd.pool.supervisor.worker_table import LEAVE, WorkerTable
from ptaskd.pool.worker.boot import CannotBoot, fork_worker
from ptaskd.store import Store
from ptaskd.system import libc
from ptaskd.system.signals import Signals

LOCK_TIMEOUT = 0.5
"""How long the supervisor waits for a lock before it sees to its other duties."""

_RETRY_AFTER = 0.5
_LONGEST_TIMER = 60.0  # timers are in wall-clock time, which may be set while we sleep
_LAST_DUTIES = 5.0
_MOST_BACKOFF = 5.0


class Supervisor:
    """Whoever makes one holds slot 0 already. Call `start`, then `step` until `finished`, then `leave`."""

    def __init__(self, pool: Pool, slots: Slots, intake: Intake) -> None:
        self.pool = pool
        self.wanted = pool.settings.workers
        self.store = Store(pool.paths, pool.settings, LOCK_TIMEOUT, create=False)
        self.signals = Signals(signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM, NUDGE)
        self.poller = select.epoll()
        self.workers = WorkerTable(pool, slots, self.poller)
        self.trouble = ErrorThrottle(pool.log)
        self.repairs = Repairs(pool.paths, pool.log, self.poller)
        self.stopping = False
        self.caught_up = False
        """Every whole line that was written before the last step began is a task."""
        self._slots = slots
        self._intake = intake
        self.grace: float | None = None
        self._hooks_until: float | None = None
        self._hook = Hook(pool, self.store)
        self._maintenance = Maintenance(pool, self.store, intake)
        self._wakeup = WakeupPipe(pool.paths.supervisor_wakeup)
        self._worker_wakeup = WakeupPipe(pool.paths.worker_wakeup)
        self._forked_at: dict[int, float] = {}
        self._backoff = self._fork_at = 0.0
        self._respawns = 0
        self._timeout: float | None = 0

    def start(self) -> None:
        """Clean up after an earlier pool and fork the workers. A worker that cannot boot stops the start."""
        libc.adopt_orphans()
        self._wakeup.install()
        self._worker_wakeup.install()
        self.poller.register(self.signals, select.EPOLLIN)
        self.poller.register(self._wakeup, select.EPOLLIN)
        self._intake.watch(self.poller)
        self._slots.remove_stale_pid_files()
        self.workers.find_workers()
        self._keep_files()
        self.workers.order(LEAVE)
        with suppress(StoreBusy):
            self.workers.recover(self.store)
        self._fork_workers()
        deadline = time.monotonic() + _LAST_DUTIES
        while self.workers.is_changing() and not self.trouble.current and time.monotonic() < deadline:
            self.step(0.01)

    def stop(self, grace: float | None) -> None:
        """Start no more attempts. End the running ones with `grace`, or with None let them finish."""
        if grace is not None:
            self.grace = grace if self.grace is None else min(grace, self.grace)
        self.stopping, self._timeout = True, 0
        self._do(self._staff)

    def retire(self) -> None:
        """Before a reload: lines written so far become tasks under these settings."""
        deadline = time.monotonic() + _LAST_DUTIES
        while self._do(self._read) is not None and time.monotonic() < deadline:
            pass
        self._hook.abandon()  # the new code runs it again, and could not watch over this run
        self.store.close()

    def hurry(self) -> None:
        """Have the next step come at once."""
        self._timeout = 0

    @property
    def finished(self) -> bool:
        if not self.stopping or self.workers.live:
            return False
        self._hooks_until = self._hooks_until or time.monotonic() + _LAST_DUTIES
        settled = self.trouble.current or not (self.workers.vacated or self._hook.busy)
        return bool(settled) or time.monotonic() > self._hooks_until

    def step(self, longest: float | None = None) -> list[int]:
        """Sleep until something happens and do what follows. Returns the descriptors that were readable."""
        timeouts = [each for each in (self._timeout, longest) if each is not None]
        readable = self._sleep(time.monotonic() + min(timeouts) if timeouts else None)
        self._notice(readable)
        self.caught_up = False
        duties = (
            self.repairs.tend,
            self._listen,
            self._read,
            self._recover,
            self._staff,
            self._keep_lease,
            self._dispatch,
        )
        waits = [self._do(duty) for duty in (*duties, self._hook.tend, self._maintenance.prune, self._maintenance.sync)]
        waits.append(self.trouble.review())
        self._timeout = min([_LONGEST_TIMER, *found]) if (found := [w for w in waits if w is not None]) else None
        return readable

    def leave(self) -> None:
        self._hook.abandon()
        with suppress(PtaskdError, OSError):
            self.store.hosts.leave()
        self.store.close()
        self.poller.close()
        self._reap()
        ingest.leave(self.pool.paths, self._intake, self._slots, SUPERVISOR, self._complain)
        self.repairs.close()

    def _keep_files(self) -> None:
        paths, repairs = self.pool.paths, self.repairs
        repairs.keep(self._slots.path(SUPERVISOR), partial(self._slots.restore, SUPERVISOR))
        for index in self.workers.live:
            self._keep_slot(index)
        repairs.keep(paths.supervisor_wakeup, self._restore_bell)
        repairs.keep(paths.worker_wakeup, self._restore_worker_bell)
        repairs.keep(machine.record_path(paths), partial(machine.record_machine, paths))
        for path, restore in self._intake.files().items():
            repairs.keep(path, restore)
        if self.pool.settings.store is None:
            repairs.keep(paths.database, None)
        repairs.on_move, repairs.on_loss = partial(self.workers.order, LEAVE), self._stop_without_files
        repairs.start()

    def _keep_slot(self, index: int) -> None:
        self.repairs.keep(self._slots.path(index), partial(self.workers.restore_slot, index))

    def _restore_bell(self) -> None:
        self.poller.unregister(self._wakeup)
        self._wakeup.close()
        self._wakeup.install()
        self.poller.register(self._wakeup, select.EPOLLIN)

    def _restore_worker_bell(self) -> None:
        """Each worker listens to the old one, so it is replaced when it comes free."""
        self._worker_wakeup.install()
        self.workers.order(LEAVE)

    def _stop_without_files(self) -> None:
        self.stop(self.pool.settings.grace)
        self.workers.terminate()

    def _sleep(self, until: float | None) -> list[int]:
        """A writer that leaves wakes every reader. If a worker has taken its lines, we stay out of that one's way."""
        while True:
            wake_at = min((each for each in (until, self.repairs.due_at) if each is not None), default=None)
            timeout = None if wake_at is None else max(0.0, wake_at - time.monotonic())
            readable = [descriptor for descriptor, _ in self.poller.poll(timeout)]
            if self.repairs.notice(readable) and len(readable) == 1 and timeout != 0:
                continue  # a step now would make lock files anew, in the way of an `rm -r`
            if timeout == 0 or not readable or not self._intake.pipes.keys() >= set(readable):
                return readable
            if self._do(lambda: 0 if any(self._spool()) else None) is not None:
                return readable

    def _do(self, duty: Callable[[], float | None]) -> float | None:
        try:
            return duty()
        except (PtaskdError, OSError) as error:
            if isinstance(error, StoreBusy) and not isinstance(error, StoreHeld):
                return 0.01
            self.trouble.report(describe(error))
            return _RETRY_AFTER

    def _complain(self, message: str) -> None:
        self.trouble.report(message)
        self._slots.set_note(SUPERVISOR, self._slots.note(SUPERVISOR) | {"stuck": message})

    def _notice(self, readable: list[int]) -> None:
        for descriptor in readable:
            if (index := self.workers.notice(descriptor)) and index in self._forked_at:
                self._note_death(index)
        self._reap()
        if self._wakeup.fileno() in readable:
            self._maintenance.note_activity()
            for message in filter(None, self._wakeup.read()):
                self.trouble.report(message)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                self._hook.reaped(*found)

    def _note_death(self, index: int) -> None:
        """Workers that die young, one after another, are replaced more and more slowly."""
        now = time.monotonic()
        young = now - self._forked_at.pop(index) < 0.05 and not self._slots.note(index)
        self._backoff = min(max(2 * self._backoff, 0.01), _MOST_BACKOFF) if young else 0.0
        self._fork_at = now + self._backoff
        self._respawns += 1
        self.pool.log.write(f"worker {index} died; another takes its place", WARNING)

    def _spool(self) -> tuple[bool, bool]:
        grew, more = self._intake.drain()
        if grew:
            self._maintenance.note_activity()
        return grew, more

    def _read(self) -> float | None:
        """Bytes that reach a spool are safe, so the FIFOs are emptied even if the store then fails."""
        try:
            _, more = self._spool()
        finally:
            backlog = ingest.ingest(self._intake, self.store)
        self.caught_up = not (more or backlog)
        return None if self.caught_up else 0

    def _recover(self) -> float | None:
        self.workers.recover(self.store)
        if self._respawns:
            self.store.hosts.count_respawns(self._respawns)
            self._respawns = 0
        return 0.02 if self.workers.vacated else None

    def _staff(self) -> float | None:
        if self.stopping:
            return self.workers.stop(self.grace) if self.workers.live else 0.1
        self.workers.order(LEAVE, above=self.wanted)
        if (wait := self._fork_at - time.monotonic()) > 0:
            return wait
        self._fork_workers()
        return None

    def _fork_workers(self) -> None:
        for index in self.workers.free_slots(self.wanted):
            self._slots.prepare(index)
            try:
                self.workers.add(index, fork_worker(self.pool, self._intake, index))
            except CannotBoot:
                self.workers.vacated.add(index)
                self._fork_at = time.monotonic() + _RETRY_AFTER
                raise
            self._forked_at[index] = time.monotonic()
            self._keep_slot(index)
            self._intake.watch(self.poller)  # again, so that idle workers are woken before the supervisor

    def _dispatch(self) -> float | None:
        """Release delayed tasks, wake a worker if one could start, and pass on requests to cancel."""
        claimable, wait = self.store.advance()
        for index in self.store.attempts.workers_to_cancel():
            self._slots.send(index, NUDGE)
        if claimable and closed_gate(self.pool.settings):
            return min(1.0, 1.0 if wait is None else wait)
        if claimable:
            self._worker_wakeup.wake()
        return wait

    def _keep_lease(self) -> float | None:
        return self._maintenance.keep_lease(self.wanted)

    def _listen(self) -> float | None:
        """Have other hosts wake us. Listening comes before looking, so no news falls between the two."""
        if (descriptor := self.store.listen()) is not None:
            with suppress(FileExistsError):
                self.poller.register(descriptor, select.EPOLLIN)
        return None
