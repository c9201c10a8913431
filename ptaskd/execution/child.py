"""Child is a worker's view of whatever runs an attempt. Program is the usual kind: a process that it spawns."""

import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from ptaskd.execution.process_options import ProcessOptions, Refused, fork_and_execute, set_niceness
from ptaskd.model.task import Outcome, Reason
from ptaskd.system import libc
from ptaskd.system.cgroup import Cgroup
from ptaskd.system.descriptors import close_all
from ptaskd.system.placement import placement, refusal_of_cpu_limit
from ptaskd.system.process import Leader, signal_name, ticks_since_boot
from ptaskd.system.terminal import Terminal


class CannotSpawn(Exception):
    """An attempt could not begin. The message is the task's error."""

    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Child(ABC):
    leader: Leader
    outputs: Sequence[int]
    """The reading ends of its stdout and stderr, or only the master of its terminal."""
    terminal: Terminal | None = None
    cgroup: Cgroup | None = None
    ends: Sequence[int]
    """When one of these descriptors turns readable, the worker asks `has_ended`. The last shows that it has died."""
    owns_outputs = True
    """False if the pipes outlive the attempt, and so never reach EOF. `collect` may still change this."""
    importing = False
    """True while it imports a module, for which the attempt's timeout does not run."""

    def release(self) -> None:  # noqa: B027 (most children run from the moment they exist)
        """Let the child begin. Its leader is on record by now, so it can be found if the worker dies."""

    def has_ended(self) -> bool:
        return True

    def expect_end(self) -> None:  # noqa: B027
        """Called before its processes are signalled."""

    def may_have_passed(self, max_memory: int) -> bool:
        """Once it has ended, whether its memory is worth a last look. In a cgroup, that may be why it ended."""
        return self.cgroup is not None

    def forbid_reuse(self) -> None:  # noqa: B027
        """Called when its limits change, or it is signalled. Neither may pass to another attempt."""

    @abstractmethod
    def collect(self) -> Outcome:
        """How it ended, with empty streams. Called once, after the end."""


class Program(Child):
    """A program in a process group of its own, with pipes or a terminal for its output."""

    diagnose: Callable[[], str | None] | None = None
    """Looks for a cause that the program itself would not name, if it exits with an error."""

    def __init__(
        self,
        program: bytes,
        argv: Sequence[bytes],
        env: libc.Environment,
        cwd: bytes,
        files: Sequence[int],
        options: ProcessOptions | None = None,
    ) -> None:
        """`files` are its stdin and then its descriptors from 3 on. After an OSError nothing has run."""
        self._writing_ends: Sequence[int]  # closed late, or an exit would wake the worker twice
        if options and options.tty:
            self.terminal = terminal = _open_terminal()
            self.outputs, self._writing_ends = (terminal.master,), (terminal.slave,)
            files = (terminal.slave if options.reads_terminal else files[0], terminal.slave, terminal.slave, *files[1:])
        else:
            self.outputs, self._writing_ends = open_two_pipes()
            files = (files[0], *self._writing_ends, *files[1:])
        try:
            os.close(os.dup(files[0]))  # there must be room for the pidfd
            self.cgroup = _cgroup_with_limits(options) if options and options.has_limits else placement.for_spawn()
            if options is None:
                self.pid = libc.spawn(program, argv, env, cwd, files)
            else:
                self.pid = fork_and_execute(program, argv, env, cwd, files, lambda: self._apply(options))
            self.pidfd = self._open_pidfd()
        except (OSError, CannotSpawn, Refused):
            if self.terminal:
                self.terminal.release()
            if self.cgroup:
                placement.release(self.cgroup)
            close_all((*self.outputs, *self._writing_ends))
            raise
        self.ends = (self.pidfd,)
        self.leader = Leader(self.pid, _own_session(), ticks_since_boot())

    def close_writing_ends(self) -> None:
        """A terminal stays open until `collect`, which needs it to give it up."""
        if self.terminal is None:
            close_all(self._writing_ends)
            self._writing_ends = ()

    def expect_end(self) -> None:
        """Free two descriptors. A worker at its limit needs them to find and signal the attempt's processes."""
        self.close_writing_ends()

    def collect(self) -> Outcome:
        _, status, usage = os.wait4(self.pid, 0)
        if self.terminal:
            self.terminal.release()
        close_all((self.pidfd, *self._writing_ends))
        peak_memory = (placement.release(self.cgroup) if self.cgroup else None) or usage.ru_maxrss * 1024
        outcome = outcome_of(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, peak_memory)
        if outcome.exit_code and self.diagnose and (cause := self.diagnose()):
            return outcome._replace(error=f"{outcome.error}: {cause}")
        return outcome

    def _apply(self, options: ProcessOptions) -> None:
        """This runs in the child."""
        if self.cgroup and options.has_limits:
            self.cgroup.enter()
        if options.nice is not None:
            set_niceness(options.nice)
        if self.terminal:
            self.terminal.take_foreground()

    def _open_pidfd(self) -> int:
        try:
            return libc.pidfd_open(self.pid)
        except OSError as error:
            for kill in (os.killpg, os.kill):  # it is our child and unreaped, so its PID cannot be another's
                with suppress(OSError):
                    kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            cause = f"its worker could not watch it (pidfd_open: {error.strerror})"
            raise CannotSpawn(f"it was killed as it began, because {cause}; retry it", 126) from None


@cache
def _own_session() -> int:
    """A process of the pool changes its session only right after its fork."""
    return os.getsid(0)


os.register_at_fork(after_in_child=_own_session.cache_clear)


def _cgroup_with_limits(options: ProcessOptions) -> Cgroup | None:
    if options.max_cpus and (refusal := refusal_of_cpu_limit()):
        raise Refused(refusal)
    try:
        return placement.for_limits(options.max_memory or None, options.max_cpus or None)
    except OSError as error:
        raise Refused(f"no cgroup could be made for its limits ({error.strerror}); retry it") from None


def _open_terminal() -> Terminal:
    try:
        return Terminal()
    except OSError as error:
        remedy = "see that /dev/pts is mounted and has room (kernel.pty.max), or leave out --tty"
        raise Refused(f"it could not get a terminal ({error.strerror}); {remedy}") from None


def outcome_of(code: int, cpu_time: float | None = None, peak_memory: int | None = None) -> Outcome:
    """`code` is an exit code, or a signal's number negated."""
    if code == 0:
        return Outcome(None, None, 0, None, cpu_time, peak_memory, False, b"", b"")
    silent = outcome_of(0, cpu_time, peak_memory)
    if code > 0:
        return silent._replace(reason=Reason.EXIT, error=f"it exited with code {code}", exit_code=code)
    error = f"it was killed by {signal_name(-code)}"
    return silent._replace(reason=Reason.SIGNAL, error=error, exit_code=None, signal=-code)


def open_two_pipes() -> tuple[tuple[int, int], tuple[int, int]]:
    """The reading ends, and then the writing ends, of two new pipes."""
    out, out_end = os.pipe()
    try:
        err, err_end = os.pipe()
    except OSError:
        close_all((out, out_end))
        raise
    return (out, err), (out_end, err_end)
