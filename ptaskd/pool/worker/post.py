"""A worker's post: its slot, and everything that may wake it or tell it to leave."""

import os
import select
import signal
import time
from contextlib import suppress

from ptaskd.errors import StoreBusy, StoreHeld, describe
from ptaskd.execution.attempt import Attempt
from ptaskd.execution.output import STREAMS, Capture, directory_of
from ptaskd.intake import Intake
from ptaskd.ipc import slot_notes
from ptaskd.ipc.slots import NUDGE, Slots
from ptaskd.ipc.wakeup import WakeupPipe
from ptaskd.model.task import Claim, Outcome
from ptaskd.pool import ingest
from ptaskd.pool.context import Pool
from ptaskd.system import libc
from ptaskd.system.process import Leader
from ptaskd.system.signals import Signals

_TERMINATING = {signal.SIGTERM, signal.SIGINT}
_READERS = 4
"""How many workers read the FIFOs beside the supervisor. Every writer that leaves wakes all who do."""


class Post:
    """`lifeline` is a pidfd of the supervisor. Without its supervisor a worker finishes its task and leaves."""

    def __init__(self, pool: Pool, slots: Slots, index: int, intake: Intake, lifeline: int) -> None:
        self.index = index
        self.leaving = False
        """Claim nothing more."""
        self.grace: float | None = None
        """If set, end the running attempt too, with this grace."""
        self.terminated = False
        """Someone sent TERM without an order. That counts as a crash, or a task could do it for ever."""
        self.nudged = False
        self.has_lines = False
        """This worker has spooled lines that it has not made tasks of."""
        self._pool = pool
        self._slots = slots
        self._intake = intake
        self._lifeline: int | None = lifeline
        self._notes = slot_notes.Writer(slots, index)
        self._signals = Signals(NUDGE, signal.SIGHUP, *_TERMINATING)
        self._wakeup = WakeupPipe(pool.paths.worker_wakeup)
        self._supervisor_wakeup = WakeupPipe(pool.paths.supervisor_wakeup)
        self._poller = select.epoll()
        self._poller.register(self._signals, select.EPOLLIN)
        self._poller.register(lifeline, select.EPOLLIN)
        self._poller.register(self._wakeup, select.EPOLLIN | select.EPOLLET | libc.EPOLLEXCLUSIVE)
        if index <= _READERS:
            intake.watch(self._poller)

    def wait(self, timeout: float | None = None) -> None:
        """Sleep until there may be a task to claim or a reason to leave, or for `timeout` seconds."""
        while not self._attend([descriptor for descriptor, _ in self._poller.poll(timeout)]) and timeout is None:
            pass

    def rest(self, seconds: float) -> None:
        """Sleep through rings and lines, which are spooled, unless the order comes to stop at once."""
        until = time.monotonic() + seconds
        while self.grace is None and (left := until - time.monotonic()) > 0:
            self.wait(left)

    def check_orders(self) -> None:
        if self._signals.caught:
            self._take_signals()

    def lend_descriptors(self, attempt: Attempt) -> None:
        """While an attempt runs, it does the waiting, and hands what it wakes for to `attend`."""
        attempt.watch(self._signals.fileno())
        attempt.watch(self._lifeline or self._poller.fileno())

    def attend(self, descriptors: list[int], attempt: Attempt) -> None:
        """With the supervisor gone, busy workers keep the FIFOs empty so that writers need not wait.

        Until then they take neither lines nor rings, which an idle worker has been woken for.
        """
        if self._lifeline in descriptors:
            attempt.unwatch(self._lifeline)
            attempt.watch(self._poller.fileno())
        self._attend(descriptors)
        if self._lifeline is None:
            self.wait(0)

    def knock(self, trouble: Exception | None = None) -> None:
        """Leave the rest to the supervisor. A lock whose holder is at work is no trouble."""
        is_passing = isinstance(trouble, StoreBusy) and not isinstance(trouble, StoreHeld)
        self._supervisor_wakeup.wake(describe(trouble) if trouble and not is_passing else "")

    def note_spawn(self, claim: Claim) -> None:
        self._notes.spawning(claim.token)

    def note_attempt(self, claim: Claim, leader: Leader) -> None:
        self._notes.running(claim.token, leader)

    def note_nothing(self) -> None:
        self._notes.nothing()

    def note_outcome(self, claim: Claim, outcome: Outcome) -> None:
        """Keep a result that the store cannot take now, in case this worker does not live to record it."""
        for stream, inline in zip(STREAMS, (outcome.stdout, outcome.stderr), strict=True):
            directory = directory_of(self._pool.paths, claim.id, claim.token)
            if inline and not os.path.exists(f"{directory}/{stream}.0"):
                capture = Capture(directory, stream, None)
                capture.write(inline)
                capture.spill()
                capture.finish()
        self._notes.ended(claim.token, outcome)

    def leave(self) -> None:
        self._poller.close()
        ingest.leave(self._pool.paths, self._intake, self._slots, self.index, self._supervisor_wakeup.wake)

    def _attend(self, descriptors: list[int]) -> bool:
        """Deal with what is readable. True if a turn is called for."""
        if pipes := [descriptor for descriptor in descriptors if descriptor in self._intake.pipes]:
            self._drain(pipes)
        if self._signals.fileno() in descriptors:
            self._take_signals()
        if self._lifeline in descriptors:
            self._poller.unregister(self._lifeline)
            self._poller.unregister(self._wakeup)
            self._intake.watch(self._poller)
            self._lifeline, self.leaving = None, True
        rung = self._wakeup.fileno() in descriptors and bool(self._wakeup.answer())
        return rung or self.has_lines or self.leaving

    def _drain(self, pipes: list[int]) -> None:
        try:
            grew, more = self._intake.drain(pipes)
        except (OSError, StoreBusy) as error:
            self.knock(error)
            return
        self.has_lines |= grew
        if more or (grew and self.leaving):
            self.knock()

    def _take_signals(self) -> None:
        caught = self._signals.take()
        with suppress(OSError):
            self._slots.restore(self.index)
        order = self._slots.order(self.index)
        self.nudged |= NUDGE in caught
        if caught & _TERMINATING and "grace" not in order:
            self.terminated, order = True, {"grace": self._pool.settings.grace}
        self.leaving |= bool(order)
        self.grace = order.get("grace", self.grace)
