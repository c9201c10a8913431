"""The options that change a process before it runs the task's code, and the slower spawn that applies them.

`posix_spawn` cannot apply them, and a worker cannot apply them to itself first, since it could not lower its niceness
again. So a task with such an option is forked.
"""

import fcntl
import marshal
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, NoReturn

from ptaskd.system import libc
from ptaskd.system.fork import signals_blocked

_KEYS = frozenset(("nice", "tty", "max_memory", "max_cpus"))
_CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


class Refused(Exception):
    """An option cannot be applied. The message is the task's error."""


class ProcessOptions(NamedTuple):
    """Python calls share a process only if these are equal."""

    nice: int | None
    tty: bool
    reads_terminal: bool
    """Whether the terminal is its stdin too."""
    max_memory: int
    max_cpus: float

    @property
    def has_limits(self) -> bool:
        return bool(self.max_memory or self.max_cpus)

    @classmethod
    def of(cls, options: Mapping[str, Any], takes_input: bool) -> "ProcessOptions | None":
        """None for the usual task, which has none of them."""
        if _KEYS.isdisjoint(options):
            return None
        nice, tty = options.get("nice"), bool(options.get("tty"))
        found = cls(nice, tty, tty and takes_input, options.get("max_memory", 0), options.get("max_cpus", 0))
        return found if nice is not None or any(found) else None


def set_niceness(nice: int, pid: int = 0) -> None:
    try:
        os.setpriority(os.PRIO_PROCESS, pid, nice)
    except PermissionError:
        own = os.getpriority(os.PRIO_PROCESS, 0)
        raise Refused(
            f"--nice {nice} is below the pool's own niceness of {own}, and the pool has no right to go there; "
            f"use --nice {own} or more, or start the pool with 'ulimit -e {20 - nice}' (LimitNICE={nice:+d} in systemd)"
        ) from None


def fork_and_execute(
    program: bytes,
    argv: Sequence[bytes],
    env: libc.Environment,
    cwd: bytes,
    files: Sequence[int],
    prepare: Callable[[], None],
) -> int:
    """As `libc.spawn`, but the child first calls `prepare`, in its own process group and with all signals blocked.

    An OSError or a Refused in the child is raised here.
    """
    variables = dict(entry.split(b"=", 1) for entry in takewhile(bool, env.array))

    def run_child(report: int) -> NoReturn:
        try:
            os.setpgid(0, 0)
            prepare()
            report, *copies = (fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, len(files)) for each in (report, *files))
            for target, source in enumerate(copies):
                os.dup2(source, target)
            os.chdir(cwd)
            for number in _CATCHABLE:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            os.execve(program, list(argv), variables)
        except OSError as error:
            os.write(report, marshal.dumps(error.errno))
        except Exception as error:
            os.write(report, marshal.dumps(str(error)))
        finally:
            os._exit(126)

    reader, writer = os.pipe()
    with open(reader, "rb") as reports:
        try:
            with signals_blocked():
                if (pid := os.fork()) == 0:
                    run_child(writer)
        finally:
            os.close(writer)
        if not (failure := reports.read()):
            return pid
    os.waitpid(pid, 0)
    if isinstance(cause := marshal.loads(failure), str):
        raise Refused(cause)
    raise OSError(cause, os.strerror(cause), os.fsdecode(program))
