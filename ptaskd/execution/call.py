"""`--call`: a long-lived Python process beside a worker, which imports the user's module once.

A timeout, a crash or a leak in the user's code costs that process only. The other end is `callee`.
"""

import json
import marshal
import os
import select
import signal
import socket
import sys
from contextlib import suppress

from ptaskd import libc
from ptaskd.execution.child import Child, Program, close_all, outcome_of
from ptaskd.execution.surroundings import Surroundings
from ptaskd.task import Outcome, Reason

_CALLEE = os.fsencode(os.path.join(os.path.dirname(__file__), "callee.py"))
_SECONDS_TO_EXIT = 2.0


class Interpreter(Child):
    """Each `call` begins an attempt. `granted` are variables that libraries read once, at import."""

    owns_outputs = False

    def __init__(self, directory: bytes, variables: dict[bytes, bytes], granted: dict[bytes, bytes], null: int) -> None:
        self.granted = granted
        self._socket, theirs = socket.socketpair()
        with theirs:
            python = os.fsencode(sys.executable)
            environment = libc.Environment([b"%s=%s" % pair for pair in (variables | granted).items()], 0)
            self._program = Program(python, [python, b"-P", _CALLEE], environment, directory, (null, theirs.fileno()))
        self._replies = self._socket.makefile("rb")
        self._surroundings: object = None
        self._alive = self._intact = True
        self.leader, self.outputs = self._program.leader, self._program.outputs
        self.ends = (self._socket.fileno(), *self._program.ends)

    def is_usable(self) -> bool:
        """False once it has ended, or a call has left it without its stdout or stderr."""
        return self._alive and self._intact and not _readable(self._program.ends[0], 0)

    def call(self, target: str, item: bytes | None, surroundings: Surroundings, entries: list[bytes]) -> None:
        """Call `target` on `item`, or only import it. `surroundings` are sent only when they change."""
        place = None if surroundings is self._surroundings else (surroundings.cwd, surroundings.variables)
        self._surroundings = surroundings
        request = marshal.dumps((target, item, place, entries))
        with suppress(OSError):  # it has died, and `collect` says how
            self._socket.sendall(len(request).to_bytes(4) + request)

    def collect(self) -> Outcome:
        if _readable(self.ends[0], 0):
            with suppress(OSError, ValueError):
                code, error, cpu_time, peak_memory, self._intact = json.loads(self._replies.readline())
                outcome = outcome_of(code or 0, cpu_time, peak_memory)
                return outcome._replace(reason=Reason.EXCEPTION, error=error, exit_code=None) if error else outcome
        outcome = self._reap()
        return outcome if outcome.reason else outcome._replace(reason=Reason.EXIT, error="it exited in mid-call")

    def close(self) -> None:
        """Let it run its exit handlers, briefly, and then end it."""
        if self._alive:
            self._socket.shutdown(socket.SHUT_RDWR)
            self._reap()
        self._replies.close()
        self._socket.close()
        close_all(self.outputs)

    def _reap(self) -> Outcome:
        self._alive = False
        if not _readable(self._program.ends[0], _SECONDS_TO_EXIT):
            libc.pidfd_send_signal(self._program.ends[0], signal.SIGKILL)
        return self._program.collect()


def _readable(descriptor: int, seconds: float) -> bool:
    waiting = select.poll()
    waiting.register(descriptor, select.POLLIN)
    return bool(waiting.poll(seconds * 1000))
