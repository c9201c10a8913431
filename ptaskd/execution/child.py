"""What runs an attempt, as a worker sees it, and the usual case: a program that the worker spawns."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from ptaskd import libc
from ptaskd.process import Leader, signal_name, ticks_since_boot
from ptaskd.task import Outcome, Reason


class CannotSpawn(Exception):
    """An attempt could not begin. The message is the task's error."""

    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Child(ABC):
    leader: Leader
    outputs: Sequence[int]
    """The reading ends of its stdout and stderr."""
    ends: Sequence[int]
    """Descriptors of which one turns readable when the attempt has ended."""
    owns_outputs = True
    """False if the pipes outlive the attempt, and so never reach EOF."""

    def release(self) -> None:  # noqa: B027 (most children run from the moment they exist)
        """Called once its leader is on record, for a child that could not be found otherwise."""

    @abstractmethod
    def collect(self) -> Outcome:
        """How it ended. Called once, after the end."""


class Program(Child):
    """A program in a process group of its own, with /dev/null for stdin and pipes for its output."""

    def __init__(
        self, program: bytes, argv: Sequence[bytes], env: libc.Environment, cwd: bytes, files: Sequence[int]
    ) -> None:
        """`files` are its stdin and then its descriptors from 3 on."""
        out, out_end = os.pipe()
        try:
            err, err_end = os.pipe()
        except OSError:
            close_all((out, out_end))
            raise
        try:
            self.pid = libc.spawn(program, argv, env, cwd, (files[0], out_end, err_end, *files[1:]))
        except OSError:
            close_all((out, out_end, err, err_end))
            raise
        self.outputs = (out, err)
        self.ends = (libc.pidfd_open(self.pid),)
        self._writing_ends = (out_end, err_end)  # held to the end, or its exit would wake the worker twice
        self.leader = Leader(self.pid, os.getsid(0), ticks_since_boot())

    def collect(self) -> Outcome:
        _, status, usage = os.wait4(self.pid, 0)
        close_all((*self.ends, *self._writing_ends))
        return outcome_of(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def outcome_of(code: int, cpu_time: float | None = None, peak_memory: int | None = None) -> Outcome:
    """`code` is an exit code, or a signal's number negated."""
    if code < 0:
        return Outcome(Reason.SIGNAL, f"it was killed by {signal_name(-code)}", None, -code, cpu_time, peak_memory)
    if code:
        return Outcome(Reason.EXIT, f"it exited with code {code}", code, None, cpu_time, peak_memory)
    return Outcome(None, None, 0, None, cpu_time, peak_memory)


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
