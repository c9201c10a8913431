"""One attempt, from its spawn to its outcome: keeping its output, holding it to its limits, and ending it."""

from __future__ import annotations

import errno
import os
import select
import signal
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from math import inf
from types import MappingProxyType
from typing import Any

from ptaskd.execution.capture import Capture
from ptaskd.execution.child import Child
from ptaskd.execution.output import STREAMS
from ptaskd.execution.timeouts import Timeouts
from ptaskd.model.task import Outcome, Reason
from ptaskd.model.units import show_size
from ptaskd.system import libc
from ptaskd.system.attempt_processes import MEMORY_INTERVAL, AttemptProcesses, processes_of
from ptaskd.system.descriptors import close_all

_SPILL_AFTER = 0.1
_LINGER = 0.02
_RECHECK_INTERVAL = 0.02
_KILL_TIMEOUT = 5.0
_BLOCK = 1 << 16


class Attempt:
    """A running attempt. It registers its descriptors with its owner's `poller`, and its owner does the waiting.

    The owner calls `handle` whenever the poller returns, and at `due_at` at the latest. Once `ended` is true, it
    calls `outcome`. Before that, `end` may cut the attempt short, and so may its `timeout` or a limit in its task's
    `options`. A stream gets its capture from `new_capture` when it first has output.
    """

    # Most attempts print nothing and end by themselves. They never change these, so `__init__` need not set them.
    ended = _exited = _may_have_output = False
    _spill_at = _kill_at = _recheck_at = _sample_at = inf
    _memory_used = 0
    """How much it used when it was found past its limit."""
    _end_cause: tuple[Reason, str] | None = None
    """Set once the attempt is being ended early. From then on, all of its processes must end."""
    _survivor: int | None = None
    """A pidfd of one process that outlasts the main one. All must end, so it is enough to wait for any."""
    _paused: tuple[int, ...] = ()
    """Pipes that are not read for now, because their capture is full."""
    _held: Sequence[int] = ()
    """Where a suspended child reports the end of its import. Reading that would begin the call, so it has to wait."""

    def __init__(
        self,
        child: Child,
        token: str,
        new_capture: Callable[[str], Capture],
        poller: select.poll,
        timeout: float | None = None,
        grace: float = 0,
        options: Mapping[str, Any] = MappingProxyType({}),
    ) -> None:
        self._child = child
        self._token = token
        self._new_capture = new_capture
        self._captures: dict[str, Capture] = {}
        self._timeouts = Timeouts(timeout, options.get("idle_timeout"), time.monotonic(), child.importing)
        self._max_memory: int | None = options.get("max_memory")
        self._max_cpus: float | None = options.get("max_cpus")
        self._grace = grace
        self._open = dict(zip(child.outputs, STREAMS, strict=False))
        self._poller = poller
        # A poll looks in this order. So the poll that shows the end also shows all output from before the end.
        for descriptor in (*child.ends, *child.outputs):
            poller.register(descriptor, select.POLLIN)
        if self._max_memory:
            self._limit_memory(self._max_memory)
        child.release()

    @property
    def due_at(self) -> float:
        """The monotonic time of its next timer."""
        deadline = self._timeouts.due_at if self.is_running else inf
        return min(deadline, self._spill_at, self._kill_at, self._recheck_at, self._sample_at)

    @property
    def is_suspended(self) -> bool:
        return self._timeouts.suspended_at is not None

    @property
    def is_running(self) -> bool:
        """False once it has ended, or is being ended."""
        return self._end_cause is None and not self._exited

    def handle(self, readable: Collection[int]) -> None:
        """Read output, notice the end of processes, and act on timers. Other descriptors are ignored."""
        child_is_readable = False
        for descriptor in readable:
            if descriptor in self._child.ends:
                child_is_readable = True
            elif descriptor in self._open:
                self._may_have_output, self._timeouts.printed_at = True, time.monotonic()
                self._read_or_pause(descriptor)
            elif descriptor == self._survivor:
                self._forget_survivor()
        if child_is_readable:
            self._check_child()
        if self._exited and self._end_cause is None:
            self.ended = True
        else:
            self._run_timers(time.monotonic())
            self.ended = self._end_cause is not None and self._all_gone(self._processes)

    def end(self, reason: Reason, error: str, grace: float) -> None:
        """Send TERM to all of its processes now, and KILL after `grace`. The first reason given stands."""
        self._kill_at = min(self._kill_at, time.monotonic() + grace)
        if self.is_running:
            self._begin_to_end(reason, error, signal.SIGTERM)

    def suspend(self) -> None:
        """Stop all of its processes, and its timeouts with them."""
        if self.is_running and not self.is_suspended:
            self._processes.suspend()
            if self._child.importing:
                *self._held, _ = self._child.ends
                for descriptor in self._held:
                    self._poller.unregister(descriptor)
            self._timeouts.suspended_at = time.monotonic()

    def unsuspend(self) -> None:
        if self.is_suspended:
            self._processes.unsuspend()
            held, self._held = self._held, ()
            for descriptor in held:
                self._poller.register(descriptor, select.POLLIN)
            self._timeouts.unsuspend(time.monotonic())

    def send_signal(self, number: int) -> None:
        """Signal its process group. A Python call may end before the signal acts, and the next must not get it."""
        if not self._exited:
            self._child.forbid_reuse()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.leader.pid, number)

    def type_line(self, data: bytes) -> bool:
        """Type `data` and a newline. False if it has no terminal, or the terminal is full of unread input."""
        if self._exited or not (self._child.terminal and self._child.terminal.type_line(data)):
            return False
        self._recheck_soon()
        return True

    def change_limits(self, timeout: float | None = None, max_memory: int | None = None) -> None:
        """None leaves a limit as it is, and 0 removes it. The timeout still counts from the attempt's start."""
        if timeout is not None:
            self._timeouts.timeout = timeout
        if max_memory is not None and max_memory != (self._max_memory or 0) and self.is_running:
            self._child.forbid_reuse()
            self._limit_memory(max_memory)

    def outcome(self) -> Outcome:
        outcome = self._child.collect()
        for descriptor in self._open:
            if descriptor not in self._paused:
                self._poller.unregister(descriptor)
        if self._may_have_output or self._child.owns_outputs or self._end_cause:
            self._read_the_rest()
        if self._captures:
            stdout, stderr = (self._captures[each].finish() if each in self._captures else b"" for each in STREAMS)
            outcome = outcome._replace(stdout=stdout, stderr=stderr)
        if self._end_cause:
            reason, error = self._end_cause
            outcome = outcome._replace(reason=reason, error=error, value=None)
            if self._memory_used > (outcome.peak_memory or 0):
                outcome = outcome._replace(peak_memory=self._memory_used)
        return outcome

    @cached_property
    def _processes(self) -> AttemptProcesses:
        return processes_of(self._token, self._child.leader, self._child.cgroup)

    def _begin_to_end(self, reason: Reason, error: str, number: int) -> None:
        self._end_cause, self._sample_at = (reason, error), inf
        self._child.expect_end()
        self._processes.send(number, signal.SIGCONT)
        self.unsuspend()

    def _limit_memory(self, max_memory: int) -> None:
        self._max_memory = max_memory
        self._processes.limit(max_memory or None, self._max_cpus or None)
        self._sample_at = time.monotonic() + MEMORY_INTERVAL if max_memory else inf

    def _check_memory(self) -> None:
        """There is no grace, since it would go on taking memory, and the kernel gives none in a cgroup either."""
        self._sample_at = time.monotonic() + MEMORY_INTERVAL
        if self._max_memory and (used := self._processes.memory_past_limit()):
            self._memory_used, self._kill_at = used, 0.0
            error = f"it used {show_size(used)} of memory, and its limit is {show_size(self._max_memory)}"
            self._begin_to_end(Reason.MEMORY, error, signal.SIGKILL)

    def _check_child(self) -> None:
        was_importing = self._child.importing
        if self._child.has_ended():
            if self._max_memory and self.is_running and self._child.may_have_passed(self._max_memory):
                self._check_memory()
            self.unsuspend()  # what outlives the attempt must not stay stopped
            self._exited, self._sample_at = True, inf
            for descriptor in self._child.ends:
                self._poller.unregister(descriptor)
        elif was_importing and not self._child.importing:
            self._timeouts.end_import(time.monotonic())

    def _run_timers(self, now: float) -> None:
        if now >= self._spill_at:
            self._spill_at = inf
            for capture in self._captures.values():
                capture.spill()
        if now >= self._recheck_at:
            self._recheck_at = inf
            paused, self._paused = self._paused, ()
            for descriptor in paused:
                self._poller.register(descriptor, select.POLLIN)
            if self._child.terminal and not self._child.terminal.flush():
                self._recheck_soon()
        if now >= self._sample_at:
            self._check_memory()
        if self.is_running and now >= self._timeouts.due_at:
            self.end(Reason.TIMEOUT, self._timeouts.explain(), self._grace)

    def _recheck_soon(self) -> None:
        self._recheck_at = min(self._recheck_at, time.monotonic() + _RECHECK_INTERVAL)

    def _all_gone(self, processes: AttemptProcesses) -> bool:
        if time.monotonic() >= self._kill_at:
            self._kill_at = time.monotonic() + _KILL_TIMEOUT
            self._forget_survivor()
            processes.kill(_KILL_TIMEOUT)
            return self._exited
        if not self._exited or self._survivor is not None:
            return False
        if (survivor := processes.open_survivor()) is None:
            if not processes.send(0):
                return True
            survivor = processes.open_survivor()
        if survivor is None:  # those just found have ended already, and may have forked first
            self._recheck_soon()
        else:
            self._survivor = survivor
            self._poller.register(survivor, select.POLLIN)
        return False

    def _forget_survivor(self) -> None:
        if self._survivor is not None:
            self._poller.unregister(self._survivor)
            os.close(self._survivor)
            self._survivor = None

    def _capture(self, descriptor: int) -> Capture:
        if (stream := self._open[descriptor]) not in self._captures:
            self._captures[stream] = self._new_capture(stream)
        return self._captures[stream]

    def _read_or_pause(self, descriptor: int) -> None:
        if self._capture(descriptor).is_full():
            self._poller.unregister(descriptor)
            self._paused += (descriptor,)
            self._recheck_soon()
        else:
            self._read(descriptor)

    def _read(self, descriptor: int) -> None:
        try:
            data = os.read(descriptor, _BLOCK)
        except BlockingIOError:  # the task has flushed its terminal since the poll
            return
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            data = b""  # this is how a terminal says that its last writer has gone
        if data:
            self._capture(descriptor).write(data)
            self._spill_at = min(self._spill_at, time.monotonic() + _SPILL_AFTER)
        else:
            self._poller.unregister(descriptor)
            del self._open[descriptor]

    def _read_the_rest(self) -> None:
        """Take what was written before the end. What a background process writes after that is discarded."""
        self._poller = select.poll()
        for descriptor in self._open:
            self._poller.register(descriptor, select.POLLIN)
        ready, owned = self._poller.poll(0), self._child.owns_outputs
        if owned and ready == [(each, select.POLLHUP) for each in self._open]:
            close_all(self._child.outputs)  # both are empty and have no writer, as is usual
            return
        if not owned and not ready:
            return
        deadline = time.monotonic() + (_LINGER if owned else 0)
        for _ in range(64):  # this reads more than two full pipes hold, so only a background writer outlasts it
            if not self._open or not (ready := self._poller.poll(max(0.0, deadline - time.monotonic()) * 1000)):
                break
            for descriptor, _ in ready:
                self._read(descriptor)
        if owned:
            if self._child.terminal:
                os.set_blocking(self._child.terminal.master, True)  # for whoever drains it
            discard_rest(self._child.outputs)


def run_to_end(child: Child, token: str, new_capture: Callable[[str], Capture]) -> Outcome:
    """Run an attempt in a process that has no event loop of its own."""
    attempt = Attempt(child, token, new_capture, poller := select.poll())
    while not attempt.ended:
        seconds = min(max(0.0, attempt.due_at - time.monotonic()), 3600)
        attempt.handle([descriptor for descriptor, _ in poller.poll(seconds * 1000)])
    return attempt.outcome()


def discard_rest(pipes: Sequence[int]) -> None:
    """Close the reading ends of pipes. A pipe that still has a writer is drained in the background."""
    poller = select.poll()
    for pipe in pipes:
        poller.register(pipe, 0)
    hung_up = dict(poller.poll(0))
    for pipe in pipes:
        if pipe not in hung_up:
            drain_in_background(pipe)
        os.close(pipe)


def drain_in_background(pipe: int) -> None:
    """Discard what else comes through `pipe`, so that its writer neither blocks nor dies of SIGPIPE."""
    argv = [b"sh", b"-c", b"exec 3<&0; cat <&3 3<&- &"]
    environment = libc.Environment([b"PATH=" + os.environb.get(b"PATH", b"") + b":" + os.defpath.encode()], 0)
    with suppress(OSError), open(os.devnull, "wb") as null:
        os.waitpid(libc.spawn(b"/bin/sh", argv, environment, b"/", (pipe, null.fileno(), null.fileno())), 0)
