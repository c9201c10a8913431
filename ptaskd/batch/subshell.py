"""A worker's side of prelude.bash: an attempt that a parked subshell forks on the worker's order."""

import os
import select
import signal
from contextlib import ExitStack, suppress

from ptaskd.execution.child import CannotSpawn, Child, outcome_of
from ptaskd.execution.environment import attempt_variables
from ptaskd.model.task import Claim, Outcome, Reason
from ptaskd.system import libc
from ptaskd.system.process import Leader, ticks_since_boot

_GONE = "the subshell that run_task made for it is gone"


def start_subshell(claim: Claim) -> Child:
    try:
        return Subshell(claim)
    except OSError:
        raise CannotSpawn(_GONE) from None


class Subshell(Child):
    """A fork of bash shows no token in /proc, so it waits for `release`, when its worker has noted its PID."""

    def __init__(self, claim: Claim) -> None:
        with ExitStack() as ours, ExitStack() as theirs:
            reply, out, err = (_pipe(ours, theirs) for _ in range(3))
            release = _pipe(theirs, ours)
            paths = [b"/proc/%d/fd/%d" % (os.getpid(), pipe[0]) for pipe in (reply, release, out, err)]
            berth = _open_berth(claim, theirs)
            os.write(berth, b"\0".join([*paths, *attempt_variables(claim), b""]))
            pid = int(_read_pid(reply[0], berth))
            self.leader = Leader(pid, os.getsid(pid), ticks_since_boot())
            self.ends = (libc.pidfd_open(pid),)
            self.outputs = (out[0], err[0])
            self._reply, self._release = reply[0], release[1]
            ours.pop_all()

    def release(self) -> None:
        with suppress(BrokenPipeError):
            os.write(self._release, b"go\0")
        os.close(self._release)

    def collect(self) -> Outcome:
        """Bash gives 128+N both for that exit code and for signal N. The signal is the likelier."""
        os.close(self.ends[0])
        with open(self._reply, "rb") as reply:
            if not (line := reply.readline()):
                return Outcome(Reason.SIGNAL, f"{_GONE}, and its result with it")
        if 128 < (status := int(line)) <= 128 + signal.SIGRTMAX:
            killed = outcome_of(128 - status)
            return killed._replace(error=f"{killed.error} (status {status})")
        return outcome_of(status)


def _pipe(reader_closes_with: ExitStack, writer_closes_with: ExitStack) -> tuple[int, int]:
    reader, writer = os.pipe()
    reader_closes_with.callback(os.close, reader)
    writer_closes_with.callback(os.close, writer)
    return reader, writer


def _open_berth(claim: Claim, cleanup: ExitStack) -> int:
    """The path names a descriptor of the front, which may have passed to something else since."""
    path, inode = claim.options["berth"]
    if os.stat(path).st_ino != inode:
        raise CannotSpawn(_GONE)
    cleanup.callback(os.close, berth := os.open(path, os.O_WRONLY))
    return berth


def _read_pid(reply: int, berth: int) -> bytes:
    """A berth that has lost its reader reports an error, so the death of the parked subshell ends the wait."""
    waiting = select.poll()
    waiting.register(reply, select.POLLIN)
    waiting.register(berth, 0)
    if reply not in dict(waiting.poll()) or not (line := os.read(reply, 64)).startswith(b"pid "):
        raise CannotSpawn(_GONE)
    return line.split()[1]
