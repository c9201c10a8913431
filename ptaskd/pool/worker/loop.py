"""A worker's event loop. Read this file first: every task passes through it.

A worker is either free or runs one attempt. When an attempt ends, the worker writes the result to the journal and takes
the next task from the ready list, both on the scoreboard. Only if the list is empty does it need a *dispatch*: the
transaction that records the journal and hands out tasks. On SQLite the worker makes that transaction itself. On
PostgreSQL it asks the supervisor, and stands in only if the supervisor does not answer.
"""

import signal
import time
from contextlib import suppress
from functools import partial
from math import inf

from ptaskd.errors import PtaskdError, StoreBusy, UsageError, describe
from ptaskd.execution.attempt import Attempt
from ptaskd.execution.capture import Capture, save_excerpts, save_inline, save_value
from ptaskd.execution.child import CannotSpawn
from ptaskd.intake import Intake
from ptaskd.ipc import journal, slot_notes
from ptaskd.ipc.scoreboard import JournalFull, decode_entries
from ptaskd.ipc.slots import ORDER_SIGNAL, Slots
from ptaskd.ipc.wakeup import WakeupPipe
from ptaskd.model.task import Assignment, Claim, Outcome, Reason
from ptaskd.model.transition import apply_ok_exit
from ptaskd.pool.dispatcher import Dispatcher
from ptaskd.pool.pool import Pool
from ptaskd.pool.shutdown import leave_pool
from ptaskd.pool.worker import stand_in, transfers
from ptaskd.pool.worker.lease import Lease, is_overdue
from ptaskd.pool.worker.poller import Poller
from ptaskd.pool.worker.requests import RequestHandler
from ptaskd.store import Store
from ptaskd.store.dispatch import Request
from ptaskd.system.placement import placement
from ptaskd.system.process import boot_time
from ptaskd.system.signals import Signals

_RETRY_AFTER = 0.5
_LOCK_TIMEOUT = 0.5
_STAND_IN_AFTER = 0.06
_STAND_IN_AFTER_ON_SERVER = 1.0
"""How long a worker leaves a dispatch to others. On PostgreSQL, standing in costs one more connection."""
_ASK_FOR_PERMIT_EVERY = 0.25
_QUEUEING_WORKERS = 8
"""How many workers wait for the store's lock while another process dispatches."""
_DISPATCH_LASTS_AT_MOST = 0.5
_LOOK_WHILE_LEAVING = 0.01
_TERMINATING = {signal.SIGTERM, signal.SIGINT}


class Worker:
    """`supervisor` is a pidfd. If the supervisor dies, the worker finishes its task and exits. Times are monotonic."""

    def __init__(self, pool: Pool, slots: Slots, index: int, intake: Intake, supervisor: int) -> None:
        self._pool = pool
        self._slots = slots
        self._index = index
        self._intake = intake
        self._supervisor: int | None = supervisor
        self._store = Store(pool.paths, pool.settings, _LOCK_TIMEOUT, create=False)
        self._scoreboard = self._store.scoreboard
        self._scoreboard.require()
        self._dispatcher = Dispatcher(pool, self._store, slots, index, intake)
        self._launcher = pool.launcher(pool.paths, pool.settings)
        self._launcher.payload_path = partial(transfers.fetch_payload, self._store, self._may_still_begin)
        self._interpreters = self._launcher.interpreters
        self._notes = slot_notes.Writer(slots, index)
        self._signals = Signals(ORDER_SIGNAL, signal.SIGHUP, *_TERMINATING)
        self._wakeup = WakeupPipe(pool.paths.worker_wakeup)
        self._other_workers = WakeupPipe(pool.paths.worker_wakeup)
        self._supervisor_wakeup = WakeupPipe(pool.paths.supervisor_wakeup)
        self._poller = Poller(index, self._signals, supervisor, self._wakeup, intake)
        self._requests = RequestHandler(pool.paths, slots, index, self._scoreboard)

        self._claim: Claim | None = None
        self._is_plain = True
        self._attempt: Attempt | None = None
        self._lease: Lease | None = None
        self._outcome: Outcome | None = None
        """How the attempt of `_claim` ended. It is kept until the journal has it."""
        self._has_result_to_publish = False
        self._look_at = 0.0
        """When a free worker next looks for a task. It is infinite while there is no reason to."""
        self._check_at = inf
        """When to check that a dispatch has come since the two boot times below."""
        self._journalled_at = self._asked_at = 0.0
        self._unanswered_since = 0.0
        """The earliest of those times that no dispatch has followed. Asking again must not put off standing in."""
        self._has_spooled_lines = False
        self._store_is_failing = False
        self._leaving = False
        self._grace: float | None = None
        """Once this is set, the running attempt is ended too, with this grace."""
        self._terminated = False
        """The worker got TERM from outside. That counts as a crash, or a task could kill its worker for ever."""

    def run(self) -> None:
        self._handle(self._poller.wait(0, is_busy=False))  # the supervisor may be dead, and no successor knows us
        while not (self._leaving and self._may_leave()):
            now = time.monotonic()
            if self._attempt is None and now >= self._look_at:
                self._report_and_take()
            elif now >= self._check_at:
                self._check_for_dispatch()
            elif now >= self._interpreters.due_at:
                self._interpreters.drop_idle(now)
            elif now >= placement.due_at:
                placement.move_on()
            else:
                self._handle(self._poller.wait(self._next_timer(), self._attempt is not None))
        self._leave()

    # The way of a task

    def _report_and_take(self) -> None:
        """Journal the last result, and start the next task: from the ready list, or else by a dispatch."""
        self._look_at, was_busy = inf, self._outcome is not None
        if self._signals.caught:
            self._handle_signals()
        try:
            entry = self._exchange_with_scoreboard() if was_busy or self._scoreboard.has_entries() else None
            if entry:
                self._start_reserved(entry, was_busy)
            elif self._store.is_shared:
                self._ask_for_claim()
            elif self._may_leave_dispatch_to_others():
                self._look_at = time.monotonic() + _DISPATCH_LASTS_AT_MOST
                self._check_at = min(self._check_at, time.monotonic() + _STAND_IN_AFTER)
            else:
                self._dispatch(for_host=False)
        except JournalFull:
            self._save_outcome_in_slot()
            self._look_at = time.monotonic() + _LOOK_WHILE_LEAVING
            self._ask_for_dispatch()
        except (PtaskdError, OSError) as error:
            self._save_outcome_in_slot()
            self._retry_later(error)

    def _exchange_with_scoreboard(self) -> Assignment | None:
        """A failure, or the end of a task that is not plain, can change the order. So it closes the ready list."""
        claim, outcome, record, closes = self._claim, self._outcome, None, False
        if claim and outcome:
            if self._has_result_to_publish:
                self._outcome = outcome = transfers.publish_result(self._store, claim, outcome)
                self._has_result_to_publish = False
            record, closes = (
                journal.encode_end(claim.id, claim.token, outcome),
                bool(outcome.reason) or not self._is_plain,
            )
        entry = self._scoreboard.report_and_take(self._index, record, closes, take=not self._leaving)
        self._claim = self._outcome = None
        if record or entry:
            self._journalled_at = boot_time()
        if record and not entry:
            self._notes.nothing()
            self._pool.log.flush()
        return entry

    def _start_reserved(self, entry: Assignment, was_busy: bool) -> None:
        if self._check_at == inf:
            self._check_at = time.monotonic() + _STAND_IN_AFTER
        if not was_busy and self._scoreboard.has_entries():
            self._other_workers.wake()
        if self._has_spooled_lines:
            self._has_spooled_lines = False
            self._wake_supervisor()
        length = self._store.hosts.lease
        self._start(
            entry, Lease.of_reserved_task(entry.made_at, self._scoreboard.renewed_at, length) if length else None
        )

    def _start_claimed(self, claim: Assignment) -> None:
        length = self._store.hosts.lease
        self._start(claim, Lease(claim.made_at, length) if length else None)
        self._pool.log.flush()

    def _start(self, assignment: Assignment, lease: Lease | None) -> None:
        pool = self._pool
        if lease and lease.is_lost():
            self._decline(assignment)
            return
        try:
            claim = self._store.attempts.to_claim(assignment, self._index)
        except PtaskdError:
            self._decline(assignment)
            raise
        self._claim, self._is_plain, self._lease = claim, assignment.is_plain, lease
        pool.log.defer(f"task {claim.id} attempt {claim.attempt} starts on worker {claim.worker}")
        if "call" not in claim.options and "function" not in claim.options:  # a call begins only after the next note
            self._notes.spawning(claim.token)
        try:
            child = self._launcher.start(claim)
        except CannotSpawn as failure:
            self._keep_outcome(claim, Outcome(Reason.SPAWN, str(failure), failure.exit_code, stdout=b"", stderr=b""))
            return
        except transfers.PASSING_ERRORS:  # a payload could not be fetched for now
            self._claim = self._lease = None
            self._decline(assignment)
            raise
        self._notes.running(claim.token, child.leader)
        timeout = pool.settings.policy(claim.queue, claim.options).get("timeout")
        self._attempt = Attempt(
            child, claim.token, self._new_capture, self._poller.busy, timeout, pool.settings.grace, claim.options
        )
        self._end_attempt_if_told(claim, self._attempt)

    def _may_still_begin(self) -> bool:
        assert self._claim
        if self._signals.caught:
            self._handle_signals()
        if self._lease:
            self._lease.extend(self._scoreboard.renewed_at)
            if self._lease.is_lost():
                return False
        return self._grace is None and not self._scoreboard.is_cancelled(self._index, self._claim.token)

    def _new_capture(self, stream: str) -> Capture:
        assert self._claim
        return self._launcher.capture(self._pool.paths.attempt_output(self._claim.id, self._claim.token), stream)

    def _decline(self, assignment: Assignment) -> None:
        self._scoreboard.decline(assignment.id, assignment.token)
        self._notes.nothing()
        self._journalled_at, self._look_at = boot_time(), 0.0

    def _keep_outcome(self, claim: Claim, outcome: Outcome) -> None:
        if "ok_exit" in claim.options:
            outcome = apply_ok_exit(outcome, claim.options["ok_exit"], claim.kind)
        if outcome.reason:
            if outcome.reason is Reason.INTERRUPTED and self._terminated:
                outcome = outcome._replace(crashed=True)
            attempt = f"task {claim.id} attempt {claim.attempt} on worker {claim.worker}"
            self._pool.log.write(f"{attempt} did not succeed: {outcome.error}")
        if outcome.value is None and "function" in claim.options:
            self._has_result_to_publish = outcome.reason in (None, Reason.EXCEPTION)
        if self._store.excerpt:
            save_excerpts(outcome, self._pool.paths.attempt_output(claim.id, claim.token), self._store.excerpt)
        self._attempt, self._lease, self._outcome, self._look_at = None, None, outcome, 0.0

    def _save_outcome_in_slot(self) -> None:
        """The journal cannot take the result now. Recovery finds it in the slot if this worker dies or leaves."""
        if self._claim and self._outcome:
            save_inline(self._outcome, self._pool.paths.attempt_output(self._claim.id, self._claim.token))
            save_value(self._outcome, self._pool.paths.call_result(self._claim.id, self._claim.token))
            self._notes.ended(self._claim.token, self._outcome)

    # Dispatches

    def _dispatch(self, for_host: bool) -> None:
        """Make the transaction. With `for_host`, this worker stands in for the supervisor."""
        wants_task = not (self._claim or self._leaving or self._store.is_shared)
        request = Request(
            own_worker=self._index if wants_task else None,
            for_host=for_host,
            may_start=not self._leaving,
            may_reserve=not self._store.is_shared,
        )
        with_lines = not self._leaving and (self._has_spooled_lines or for_host)
        result = self._dispatcher.dispatch(request, with_lines)
        self._has_spooled_lines = self._store_is_failing = False
        if result.more_lines or result.reserved or result.next_timer is not None or self._dispatcher.is_gated:
            self._wake_supervisor()
        if result.own_claim:
            self._start_claimed(result.own_claim)
        elif wants_task and result.more_ready:  # there was a list, though others may have emptied it since
            self._look_at = 0.0

    def _may_leave_dispatch_to_others(self) -> bool:
        """A crowd that queues for the store's lock cannot take from the list. So most workers wait for a wake-up."""
        if self._index <= _QUEUEING_WORKERS or self._leaving or self._has_spooled_lines:
            return False
        _, attempted_at = self._scoreboard.last_attempt
        return attempted_at > max(self._scoreboard.dispatched_at, boot_time() - _DISPATCH_LASTS_AT_MOST)

    def _ask_for_claim(self) -> None:
        """On PostgreSQL, the supervisor delivers a claim to this worker's slot, and then signals it."""
        if self._leaving:
            self._scoreboard.withdraw([self._index])
        elif delivered := self._scoreboard.take_delivery_or_wait(self._index):
            claims = decode_entries(self._slots.read_claim(self._index), most=1)
            if claims and (claims[0].id, claims[0].token) == delivered:
                self._start_claimed(claims[0])
                return
            self._scoreboard.decline(*delivered)  # a dispatcher that had been frozen wrote an older one over it
            self._look_at = 0.0
        self._has_spooled_lines = False
        self._ask_for_dispatch()

    def _ask_for_dispatch(self) -> None:
        self._asked_at, self._check_at = boot_time(), 0.0
        self._wake_supervisor()

    def _check_for_dispatch(self) -> None:
        """Stand in for the supervisor if this worker has waited for a dispatch, and nobody has tried one lately."""
        self._pool.log.flush()
        scoreboard, self._check_at = self._scoreboard, inf
        awaited = self._journalled_at if self._leaving else max(self._journalled_at, self._asked_at)
        if scoreboard.dispatched_at >= awaited:
            return
        if scoreboard.dispatched_at >= self._unanswered_since:
            self._unanswered_since = awaited
        dispatcher, attempted_at = scoreboard.last_attempt
        if dispatcher == self._index and self._attempt is None and not self._store_is_failing:
            wait = 0.0
        elif self._store.is_shared and self._supervisor is not None:
            wait = max(attempted_at, self._unanswered_since) + _STAND_IN_AFTER_ON_SERVER - boot_time()
        else:
            wait = attempted_at + _STAND_IN_AFTER - boot_time()
        if wait > 0:
            self._check_at = time.monotonic() + (min(wait, _LOOK_WHILE_LEAVING) if self._may_be_last() else wait)
            return
        try:
            if (lease := self._store.hosts.lease) is None:
                self._dispatch(for_host=True)
            elif not self._stand_in_on_server(lease):
                self._check_at = time.monotonic() + _ASK_FOR_PERMIT_EVERY
        except (PtaskdError, OSError) as error:
            self._retry_later(error)

    def _stand_in_on_server(self, lease_length: float) -> bool:
        """Renew the lease if that is overdue, dispatch, and disconnect. False if another worker is standing in."""
        lease = self._lease
        with stand_in.permit(self._pool.paths) as is_granted:
            try:
                if is_granted and is_overdue(self._scoreboard.renewed_at, lease_length):
                    # Another pool may have taken the host's name. Our results are still to be recorded.
                    with suppress(UsageError), self._store.within(lease.seconds_left() if lease else inf):
                        self._dispatcher.renew_lease()
                if lease:
                    lease.extend(self._scoreboard.renewed_at)
                if is_granted:
                    with self._store.within(lease.seconds_left() if lease else inf):
                        self._dispatch(for_host=True)
            finally:
                self._store.disconnect()
        return is_granted

    def _retry_later(self, error: Exception) -> None:
        """The disk is full, or the store is locked or away."""
        self._store_is_failing = True
        self._wake_supervisor(error)
        retry_at = time.monotonic() + (_LOOK_WHILE_LEAVING if type(error) is StoreBusy else _RETRY_AFTER)
        if self._attempt is None:
            self._look_at = retry_at
        self._check_at = retry_at

    def _may_be_last(self) -> bool:
        return self._leaving and self._attempt is None

    def _may_leave(self) -> bool:
        """A leaving worker stays until its result is in the store. In a stop, the journal or the slot will do."""
        if self._attempt or self._look_at == 0:
            return False
        if self._grace is not None and (self._store_is_failing or boot_time() > self._journalled_at + 2):
            return True
        return self._claim is None and self._scoreboard.dispatched_at >= self._journalled_at

    # Events

    def _next_timer(self) -> float:
        """When there is something to do, even if no descriptor turns readable."""
        if self._attempt is None:
            return min(self._look_at, self._check_at, self._interpreters.due_at, placement.due_at)
        lease_at = time.monotonic() + self._lease.seconds_to_next_look() if self._lease else inf
        return min(self._attempt.due_at, self._check_at, self._interpreters.due_at, placement.due_at, lease_at)

    def _handle(self, readable: list[int]) -> None:
        if self._attempt:
            self._attempt.handle(readable)
        if not self._intake.pipes.keys().isdisjoint(readable):
            self._spool_lines([descriptor for descriptor in readable if descriptor in self._intake.pipes])
        if self._signals.fileno() in readable:
            self._handle_signals()
        if self._supervisor in readable:
            self._handle_supervisor_death()
        if self._attempt is None:
            if self._wakeup.fileno() in readable and self._wakeup.read():
                self._look_for_task()
        elif self._claim and self._attempt.ended:
            self._keep_outcome(self._claim, self._attempt.outcome())
        elif self._lease:
            self._keep_lease(self._attempt, self._lease)

    def _look_for_task(self) -> None:
        if not self._store_is_failing or self._store.is_shared:
            self._look_at = 0.0

    def _spool_lines(self, pipes: list[int]) -> None:
        try:
            grew, more = self._intake.drain(pipes)
        except (OSError, StoreBusy) as error:
            self._wake_supervisor(error)
            return
        if grew:
            self._has_spooled_lines = True
            self._look_for_task()
        if more or (grew and self._leaving):
            self._wake_supervisor()

    def _handle_signals(self) -> None:
        """ORDER_SIGNAL means that the slot has a new order or a claim, or that the attempt has a request."""
        caught = self._signals.take()
        with suppress(OSError):
            self._slots.restore(self._index)
        order = self._slots.order(self._index)
        if caught & _TERMINATING and "grace" not in order:
            self._terminated, order = True, {"grace": self._pool.settings.grace}
        self._leaving |= bool(order)
        self._grace = order.get("grace", self._grace)
        if self._claim and self._attempt:
            if self._requests.handle(self._claim, self._attempt):
                self._journalled_at = boot_time()
                self._ask_for_dispatch()
            self._end_attempt_if_told(self._claim, self._attempt)
            if self._leaving and self._grace is None:  # after a reload to the first release, nobody marks a cancel
                self._journalled_at, self._check_at = boot_time(), 0.0
        elif self._store.is_shared or self._claim:
            self._look_at = 0.0

    def _handle_supervisor_death(self) -> None:
        assert self._supervisor is not None
        self._poller.forget_supervisor(self._supervisor)
        self._supervisor, self._leaving = None, True
        if self._scoreboard.has_entries():  # a dispatch gives them back
            self._journalled_at = boot_time()
        self._look_at = self._check_at = 0.0

    def _end_attempt_if_told(self, claim: Claim, attempt: Attempt) -> None:
        if self._scoreboard.is_cancelled(self._index, claim.token):
            attempt.end(Reason.INTERRUPTED, "it was cancelled", self._pool.settings.grace)
        if self._grace is not None:
            cause = "its worker was told to terminate" if self._terminated else "the pool was stopped"
            attempt.end(Reason.INTERRUPTED, cause, self._grace)

    def _keep_lease(self, attempt: Attempt, lease: Lease) -> None:
        lease.extend(self._scoreboard.renewed_at)
        if not lease.is_lost() and lease.should_renew(attempted_at=self._scoreboard.last_attempt[1]):
            with suppress(PtaskdError, OSError):
                self._stand_in_on_server(self._pool.settings.lease)
        if lease.is_lost():
            grace = min(self._pool.settings.grace, lease.give_up())
            attempt.end(Reason.INTERRUPTED, "its host could not renew its lease", grace)

    def _wake_supervisor(self, error: Exception | None = None) -> None:
        """The supervisor logs `error`, unless that is only a lock whose holder is at work."""
        self._supervisor_wakeup.wake(describe(error) if error and type(error) is not StoreBusy else "")

    def _leave(self) -> None:
        self._pool.log.flush()
        self._launcher.close()
        self._store.close()
        self._poller.close()
        leave_pool(self._pool.paths, self._intake, self._slots, self._index, self._supervisor_wakeup.wake)
