"""The worker's side of prelude.bash: it orders a parked subshell to fork an attempt, and collects the result."""

import os
import select
import signal
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ptaskd.execution.child import CannotSpawn, Child, outcome_of
from ptaskd.execution.command import Variables
from ptaskd.execution.environment import attempt_variables
from ptaskd.execution.process_options import Refused, set_niceness
from ptaskd.model.task import Claim, Outcome, Reason
from ptaskd.system import libc
from ptaskd.system.process import Leader, ticks_since_boot

ORDER_PIPE_OPTION = "berth"
"""The stored option of a call that holds the path and the inode of its order pipe."""

_GONE = "the subshell that run_task made for it is gone"


def start_subshell(claim: Claim, granted: Variables) -> Child:
    """`granted` has the variable of the batch's one resource, if it has any."""
    try:
        return Subshell(claim, next(map(b"=".join, granted.items()), b""))
    except OSError:
        raise CannotSpawn(_GONE) from None
    except Refused as refusal:
        raise CannotSpawn(str(refusal), 126) from None


class Subshell(Child):
    """A fork of bash shows no token in /proc. So the attempt waits for `release`, when its PID is noted."""

    def __init__(self, claim: Claim, grant: bytes) -> None:
        with ExitStack() as ours, ExitStack() as theirs:
            reply, stdout, stderr = (_open_pipe(ours, theirs) for _ in range(3))
            release = _open_pipe(theirs, ours)
            paths = [b"/proc/%d/fd/%d" % (os.getpid(), pipe.reader) for pipe in (reply, release, stdout, stderr)]
            order_pipe = _open_order_pipe(claim, theirs)
            os.write(order_pipe, b"\0".join([*paths, *attempt_variables(claim), grant, b""]))
            pid = _read_pid(reply.reader, order_pipe)
            if "nice" in claim.options:
                set_niceness(claim.options["nice"], pid)
            self.leader = Leader(pid, os.getsid(pid), ticks_since_boot())
            self._pidfd = libc.pidfd_open(pid)
            self.ends = (self._pidfd,)
            self.outputs = (stdout.reader, stderr.reader)
            self._reply, self._release = reply.reader, release.writer
            ours.pop_all()

    def release(self) -> None:
        with suppress(BrokenPipeError):
            os.write(self._release, b"go\0")
        os.close(self._release)

    def collect(self) -> Outcome:
        """Bash reports 128+N both for that exit code and for signal N. The signal is more likely."""
        os.close(self._pidfd)
        with open(self._reply, "rb") as reply:
            if not (line := reply.readline()):
                return Outcome(Reason.SIGNAL, f"{_GONE}, and its result with it", stdout=b"", stderr=b"")
        if 128 < (status := int(line)) <= 128 + signal.SIGRTMAX:
            killed = outcome_of(128 - status)
            return killed._replace(error=f"{killed.error} (status {status})")
        return outcome_of(status)


class _Pipe(NamedTuple):
    reader: int
    writer: int


def _open_pipe(reader_closes_with: ExitStack, writer_closes_with: ExitStack) -> _Pipe:
    reader, writer = os.pipe()
    reader_closes_with.callback(os.close, reader)
    writer_closes_with.callback(os.close, writer)
    return _Pipe(reader, writer)


def _open_order_pipe(claim: Claim, cleanup: ExitStack) -> int:
    """The path names a descriptor of the foreground. Its number may have been reused, so the inode is checked."""
    path, inode = claim.options[ORDER_PIPE_OPTION]
    if os.stat(path).st_ino != inode:
        raise CannotSpawn(_GONE)
    order_pipe = os.open(path, os.O_WRONLY)
    cleanup.callback(os.close, order_pipe)
    return order_pipe


def _read_pid(reply: int, order_pipe: int) -> int:
    """A pipe that has lost its reader reports an error, so the wait also ends if the parked subshell dies."""
    poller = select.poll()
    poller.register(reply, select.POLLIN)
    poller.register(order_pipe, 0)
    if reply not in dict(poller.poll()) or not (line := os.read(reply, 64)).startswith(b"pid "):
        raise CannotSpawn(_GONE)
    return int(line.removeprefix(b"pid "))
