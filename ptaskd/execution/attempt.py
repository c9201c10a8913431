"""One attempt, from its spawn to its outcome: keeping its output, and ending it early."""

import os
import select
import signal
import time
from collections.abc import Sequence
from contextlib import suppress

from ptaskd import libc
from ptaskd.execution.child import Child, close_all
from ptaskd.execution.output import Capture
from ptaskd.process import Tree
from ptaskd.task import Outcome, Reason

_SPILL_AFTER = 0.1
_LINGER = 0.02
_LOOK_EVERY = 0.02
_KILL_PATIENCE = 5.0
_BLOCK = 1 << 16


class Attempt:
    """Call `wait` until `ended`, then `outcome`. In between, `end` may cut it short."""

    def __init__(self, child: Child, token: str, captures: Sequence[Capture]) -> None:
        self._child = child
        self._token = token
        self._captures = captures
        self._open = dict(zip(child.outputs, captures, strict=True))
        self._poller = select.poll()
        for descriptor in (*child.outputs, *child.ends):
            self._poller.register(descriptor, select.POLLIN)
        self._spill_at: float | None = None
        self._exited = False
        self._tree: Tree | None = None
        self._kill_at = float("inf")
        self._verdict: tuple[Reason, str] | None = None
        self.ended = False
        child.release()

    def watch(self, descriptor: int) -> None:
        """Have `wait` return when one more descriptor is readable."""
        self._poller.register(descriptor, select.POLLIN)

    def unwatch(self, descriptor: int) -> None:
        self._poller.unregister(descriptor)

    def wait(self, until: float | None = None) -> list[int]:
        """Keep output until something happens, or until a monotonic time. Returns the watched that are readable."""
        woken = []
        for descriptor, _ in self._poller.poll(self._patience(until)):
            if descriptor in self._open:
                self._read(descriptor)
            elif descriptor not in self._child.ends:
                woken.append(descriptor)
            elif not self._exited:
                self._exited = True
                for each in self._child.ends:
                    self._poller.unregister(each)
        if self._spill_at and time.monotonic() >= self._spill_at:
            self._spill_at = None
            for capture in self._captures:
                capture.spill()
        self.ended = self._exited if self._tree is None else self._all_gone(self._tree)
        return woken

    def end(self, reason: Reason, error: str, grace: float) -> None:
        """TERM to all of its processes now, and KILL after `grace`. The first reason given stands."""
        self._kill_at = min(self._kill_at, time.monotonic() + grace)
        if self._tree is None and not self._exited:
            self._verdict = reason, error
            self._tree = Tree(self._token, self._child.leader)
            self._tree.send(signal.SIGTERM, signal.SIGCONT)

    def outcome(self) -> Outcome:
        outcome = self._child.collect()
        if self._open:
            self._read_the_rest()
        stdout, stderr = self._captures[0].finish(), self._captures[1].finish()
        if self._verdict:
            outcome = outcome._replace(reason=self._verdict[0], error=self._verdict[1])
        return Outcome(*outcome[:-2], stdout, stderr)

    def _patience(self, until: float | None) -> float | None:
        """Milliseconds to wait. Processes that are not our children give no sign when they end, so we look."""
        if until is None and self._spill_at is None and self._tree is None:
            return None
        now = time.monotonic()
        look_at = self._tree and (now + _LOOK_EVERY if self._exited else self._kill_at)
        return min(max(0.0, min(each for each in (until, self._spill_at, look_at) if each) - now), 3600) * 1000

    def _all_gone(self, tree: Tree) -> bool:
        if time.monotonic() >= self._kill_at:
            self._kill_at = time.monotonic() + _KILL_PATIENCE
            tree.kill(_KILL_PATIENCE)
            return self._exited
        return self._exited and not tree.send(0)

    def _read(self, descriptor: int) -> None:
        if data := os.read(descriptor, _BLOCK):
            self._open[descriptor].write(data)
            self._spill_at = self._spill_at or time.monotonic() + _SPILL_AFTER
            return
        self._poller.unregister(descriptor)
        del self._open[descriptor]
        if self._child.owns_outputs:
            os.close(descriptor)

    def _read_the_rest(self) -> None:
        """Take what was written before the end. Pipes that a background process holds go to a drainer."""
        self._poller = select.poll()
        for descriptor in self._open:
            self._poller.register(descriptor, select.POLLIN)
        if self._child.owns_outputs and self._poller.poll(0) == [(each, select.POLLHUP) for each in self._open]:
            close_all(self._open)  # both are empty and have no writer, as is usual
            return
        deadline = time.monotonic() + _LINGER * self._child.owns_outputs
        for _ in range(64):  # more than two full pipes, so only a background writer can outlast this
            ready = self._open and self._poller.poll(max(0.0, deadline - time.monotonic()) * 1000)
            if not ready:
                break
            for descriptor, _ in ready:
                self._read(descriptor)
        if self._child.owns_outputs:
            for descriptor in self._open:
                drain_in_background(descriptor)
                os.close(descriptor)


def drain_in_background(pipe: int) -> None:
    """Discard what else comes through `pipe`, so that its writer neither blocks nor dies of SIGPIPE."""
    argv = [b"sh", b"-c", b"exec 3<&0; cat <&3 3<&- &"]
    environment = libc.Environment([b"PATH=" + os.environb.get(b"PATH", b"") + b":" + os.defpath.encode()], 0)
    with suppress(OSError), open(os.devnull, "wb") as null:
        os.waitpid(libc.spawn(b"/bin/sh", argv, environment, b"/", (pipe, null.fileno(), null.fileno())), 0)
