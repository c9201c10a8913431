"""A worker's event loop. Read this file first: every task passes through it.

A worker is either idle or runs one attempt. When it is free, it makes one transaction that records its last
result, turns new lines into tasks and claims the next task. The claim is committed before the attempt is spawned,
and nothing sleeps or runs a task inside a transaction.
"""

import select
import signal
import time
from contextlib import suppress
from math import inf

from ptaskd.errors import PtaskdError, StoreBusy, describe
from ptaskd.execution.attempt import Attempt
from ptaskd.execution.child import CannotSpawn
from ptaskd.execution.output import STREAMS, directory_of, save_inline, with_excerpts
from ptaskd.intake import Intake
from ptaskd.ipc import slot_notes
from ptaskd.ipc.log import DEBUG
from ptaskd.ipc.slots import ORDER_SIGNAL, Slots
from ptaskd.ipc.wakeup import WakeupPipe
from ptaskd.model.task import Claim, Outcome, Reason
from ptaskd.pool import ingest
from ptaskd.pool.load_gates import closed_gate
from ptaskd.pool.pool import Pool
from ptaskd.pool.shutdown import leave_pool
from ptaskd.pool.worker.lease import Lease
from ptaskd.store import ClaimStatus, Store
from ptaskd.system import libc
from ptaskd.system.signals import Signals

_RETRY_AFTER = 0.5
_LOCK_TIMEOUT = 0.5
"""How long a result waits for SQLite's lock before it is also saved in the slot."""
_TERMINATING = {signal.SIGTERM, signal.SIGINT}
_FIFO_READERS = 4
"""How many workers read the FIFOs besides the supervisor. Each writer that closes a FIFO wakes all of its readers."""


class Worker:
    """`supervisor` is a pidfd. If the supervisor dies, the worker finishes its task and exits."""

    def __init__(self, pool: Pool, slots: Slots, index: int, intake: Intake, supervisor: int) -> None:
        self._pool = pool
        self._slots = slots
        self._index = index
        self._intake = intake
        self._supervisor: int | None = supervisor
        self._store = Store(pool.paths, pool.settings, None if pool.settings.store else _LOCK_TIMEOUT, create=False)
        self._launcher = pool.launcher(pool.paths, pool.settings)
        self._notes = slot_notes.Writer(slots, index)
        self._signals = Signals(ORDER_SIGNAL, signal.SIGHUP, *_TERMINATING)
        self._wakeup = WakeupPipe(pool.paths.worker_wakeup)
        self._supervisor_wakeup = WakeupPipe(pool.paths.supervisor_wakeup)

        # An idle worker waits in epoll, so that a line or a wake-up reaches only one worker. A busy one must take
        # neither, and waits in poll, where adding an attempt's descriptors costs no system call.
        self._idle_poller, self._busy_poller = select.epoll(), select.poll()
        for poller in (self._idle_poller, self._busy_poller):
            poller.register(self._signals, select.POLLIN)
            poller.register(supervisor, select.POLLIN)
        self._idle_poller.register(self._wakeup, select.EPOLLIN | select.EPOLLET | libc.EPOLLEXCLUSIVE)
        if index <= _FIFO_READERS:
            intake.watch(self._idle_poller)

        self._claim: Claim | None = None
        self._attempt: Attempt | None = None
        self._lease: Lease | None = None
        self._outcome: Outcome | None = None
        """How the attempt of `_claim` ended. It is kept until the store has recorded it."""
        self._store_due_at = 0.0
        """When to make the next transaction. It is infinite while there is no reason to."""
        self._last_transaction_failed = False
        self._has_spooled_lines = False
        self._leaving = False
        self._grace: float | None = None
        """Once this is set, the running attempt is ended too, with this grace."""
        self._terminated = False
        """The worker got TERM from outside. That counts as a crash, or a task could kill its worker for ever."""

    def run(self) -> None:
        self._handle(self._wait(0))  # the supervisor may have died already, and its successor does not know us
        while self._claim or not self._leaving:
            if self._attempt is None and time.monotonic() >= self._store_due_at:
                self._record_and_claim()
            else:
                self._handle(self._wait(self._next_timer()))
        self._leave()

    # The way of a task

    def _record_and_claim(self) -> None:
        try:
            claim = self._transact()
        except (PtaskdError, OSError) as error:
            self._wait_for_store(error)
            return
        self._claim, self._outcome, self._store_due_at = claim, None, inf
        if claim:
            self._start_attempt(claim)

    def _transact(self) -> Claim | None:
        pool, store = self._pool, self._store
        state, more_lines, claim = None, False, None
        with store.transaction():
            if self._claim and self._outcome:
                state = store.attempts.finish(self._claim, self._outcome)
            if self._signals.caught:
                self._handle_signals()
            if self._has_spooled_lines and not self._leaving:
                more_lines = ingest.ingest(self._intake, store)
            gate = closed_gate(pool.settings)
            if self._last_transaction_failed:
                claim = self._find_unreported_claim()
            if not (claim or gate or self._leaving):
                claim = store.attempts.claim(self._index)
        self._has_spooled_lines = self._last_transaction_failed = False
        if more_lines or gate:
            self._wake_supervisor()
        if self._claim and self._outcome:
            self._report(self._claim, self._outcome, too_late=state is None)
        return claim

    def _start_attempt(self, claim: Claim) -> None:
        pool, lease = self._pool, self._store.hosts.lease
        pool.log.write(f"task {claim.id} attempt {claim.attempt} starts on worker {claim.worker}", DEBUG)
        pool.observer.started(claim)
        self._lease = Lease(self._store, claim, lease) if lease else None
        if self._lease and self._lease.is_lost():
            error = "its host stalled for longer than the lease"
            self._keep_outcome(Outcome(Reason.INTERRUPTED, error, stdout=b"", stderr=b""))
            return
        self._notes.spawning(claim.token)
        try:
            child = self._launcher.start(claim)
        except CannotSpawn as failure:
            self._keep_outcome(Outcome(Reason.SPAWN, str(failure), failure.exit_code, stdout=b"", stderr=b""))
            return
        self._notes.running(claim.token, child.leader)
        directory = directory_of(pool.paths, claim.id, claim.token)
        captures = [self._launcher.capture(directory, stream) for stream in STREAMS]
        timeout = pool.settings.policy(claim.queue, claim.options).get("timeout")
        self._attempt = Attempt(child, claim.token, captures, self._busy_poller, timeout, pool.settings.grace)
        self._end_attempt_if_stopping()

    def _finish_attempt(self, claim: Claim, attempt: Attempt) -> None:
        outcome = attempt.outcome()
        if outcome.reason is Reason.INTERRUPTED and self._terminated:
            outcome = outcome._replace(crashed=True)
        if self._store.excerpt:
            outcome = with_excerpts(outcome, directory_of(self._pool.paths, claim.id, claim.token), self._store.excerpt)
        self._keep_outcome(outcome)

    def _keep_outcome(self, outcome: Outcome) -> None:
        self._notes.nothing()
        self._attempt, self._lease, self._outcome, self._store_due_at = None, None, outcome, 0.0

    def _report(self, claim: Claim, outcome: Outcome, too_late: bool) -> None:
        if outcome.reason or too_late:
            how = f"did not succeed: {outcome.error}" if outcome.reason else "succeeded"
            if too_late:
                how += "; the store already had an ending for it, which stands"
            self._pool.log.write(f"task {claim.id} attempt {claim.attempt} on worker {claim.worker} {how}")
        self._pool.observer.recorded(claim)

    # When the store fails

    def _wait_for_store(self, error: Exception) -> None:
        """The disk is full, or the store is locked or away. The result also goes to the slot, in case we die."""
        self._last_transaction_failed = True
        if self._claim and self._outcome:
            save_inline(self._outcome, directory_of(self._pool.paths, self._claim.id, self._claim.token))
            self._notes.ended(self._claim.token, self._outcome)
        self._wake_supervisor(error)
        self._store_due_at = time.monotonic() + (0 if type(error) is StoreBusy else _RETRY_AFTER)
        self._handle(self._wait(0))
        if self._grace is not None:
            self._claim = None  # the pool is stopping, and recovery records the result from the slot

    def _find_unreported_claim(self) -> Claim | None:
        """A transaction that seemed to fail may have committed, with a claim that nobody has run."""
        self._store.hosts.renew()
        return next((claim for claim in self._store.attempts.running() if claim.worker == self._index), None)

    # Events

    def _next_timer(self) -> float:
        """The monotonic time at which there is something to do, even if no descriptor turns readable."""
        if self._attempt is None:
            return self._store_due_at
        return min(self._attempt.due_at, (self._lease and self._lease.due()) or inf)

    def _wait(self, until: float) -> list[int]:
        seconds = None if until == inf else min(max(0.0, until - time.monotonic()), 3600)
        if self._attempt is None:
            return [descriptor for descriptor, _ in self._idle_poller.poll(seconds)]
        readable = [descriptor for descriptor, _ in self._busy_poller.poll(seconds and seconds * 1000)]
        if self._idle_poller.fileno() in readable:
            readable += [descriptor for descriptor, _ in self._idle_poller.poll(0)]
        return readable

    def _handle(self, readable: list[int]) -> None:
        if self._attempt:
            self._attempt.handle(readable)
        if pipes := [descriptor for descriptor in readable if descriptor in self._intake.pipes]:
            self._spool_lines(pipes)
        if self._signals.fileno() in readable:
            self._handle_signals()
        if self._supervisor in readable:
            self._handle_supervisor_death()
        if self._wakeup.fileno() in readable and self._wakeup.read():
            self._look_for_work()
        if self._attempt and self._lease and not self._attempt.ended:
            self._keep_lease(self._attempt, self._lease)
        if self._claim and self._attempt and self._attempt.ended:
            self._finish_attempt(self._claim, self._attempt)

    def _look_for_work(self) -> None:
        if not self._last_transaction_failed:
            self._store_due_at = 0.0

    def _spool_lines(self, pipes: list[int]) -> None:
        try:
            grew, more = self._intake.drain(pipes)
        except (OSError, StoreBusy) as error:
            self._wake_supervisor(error)
            return
        if grew:
            self._has_spooled_lines = True
            self._look_for_work()
        if more or (grew and self._leaving):
            self._wake_supervisor()

    def _handle_signals(self) -> None:
        """ORDER_SIGNAL means that the slot has a new order, or that the running task may have been cancelled."""
        caught = self._signals.take()
        with suppress(OSError):
            self._slots.restore(self._index)
        order = self._slots.order(self._index)
        if caught & _TERMINATING and "grace" not in order:
            self._terminated, order = True, {"grace": self._pool.settings.grace}
        self._leaving |= bool(order)
        self._grace = order.get("grace", self._grace)
        if self._grace is not None:
            self._store_due_at = 0.0
        if ORDER_SIGNAL in caught and self._claim and self._attempt:
            with suppress(PtaskdError, OSError):  # the supervisor signals again once the store is back
                status = self._lease.status() if self._lease else self._store.attempts.claim_status(self._claim)
                self._apply_status(self._attempt, status)
        self._end_attempt_if_stopping()

    def _handle_supervisor_death(self) -> None:
        """From now on this worker empties the FIFOs even while it is busy, so that writers need not wait."""
        assert self._supervisor is not None
        self._idle_poller.unregister(self._supervisor)
        self._idle_poller.unregister(self._wakeup)
        self._intake.watch(self._idle_poller)
        self._busy_poller.unregister(self._supervisor)
        self._busy_poller.register(self._idle_poller, select.POLLIN)
        self._supervisor, self._leaving = None, True

    def _end_attempt_if_stopping(self) -> None:
        if self._attempt and self._grace is not None:
            cause = "its worker was told to terminate" if self._terminated else "the pool was stopped"
            self._attempt.end(Reason.INTERRUPTED, cause, self._grace)

    def _keep_lease(self, attempt: Attempt, lease: Lease) -> None:
        if lease.is_lost():
            grace = min(self._pool.settings.grace, lease.give_up())
            attempt.end(Reason.INTERRUPTED, "its host could not renew its lease", grace)
        else:
            self._apply_status(attempt, lease.renew_if_due())

    def _apply_status(self, attempt: Attempt, status: ClaimStatus) -> None:
        if status is ClaimStatus.CANCELLED:
            attempt.end(Reason.INTERRUPTED, "it was cancelled", self._pool.settings.grace)
        elif status is ClaimStatus.LOST:
            attempt.end(Reason.INTERRUPTED, "its host's lease ended", 0)

    def _wake_supervisor(self, error: Exception | None = None) -> None:
        """The supervisor logs `error`, unless that is only a lock whose holder is at work."""
        self._supervisor_wakeup.wake(describe(error) if error and type(error) is not StoreBusy else "")

    def _leave(self) -> None:
        self._launcher.close()
        self._store.close()
        self._idle_poller.close()
        leave_pool(self._pool.paths, self._intake, self._slots, self._index, self._supervisor_wakeup.wake)
