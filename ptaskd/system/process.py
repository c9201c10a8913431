"""Processes as /proc shows them: their identity, their descendants and the token that they carry.

Nothing here signals a bare PID. A process is known by its PID and its start time, and a signal goes through a pidfd.
The start time is in ticks since boot, so a change of the wall clock does not move it.
"""

import errno
import os
import signal
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cache
from typing import NamedTuple

from ptaskd.system import libc

TOKEN_VARIABLE = "PTASKD_TOKEN"
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_NANOSECONDS_PER_TICK = 10**9 // TICKS_PER_SECOND
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
"""These errors say nothing about the process that was looked at. They are raised, or it would be taken for gone."""
_TRIES_DURING_EXEC = 200

# Indexes into the result of `_stat`.
_STATE, _PARENT, _GROUP, _SESSION, _THREADS, _START_TIME = 0, 1, 2, 3, 17, 19
_MEMORY_SIZE, _CODE_START, _ENVIRONMENT_START, _ENVIRONMENT_END = 20, 23, 47, 48


class Process(NamedTuple):
    pid: int
    started: int
    parent: int
    group: int
    session: int

    @classmethod
    def find(cls, pid: int) -> "Process | None":
        """The live process with this PID. A zombie is not live, unless threads of it still run."""
        fields = _stat(pid)
        if not fields or (fields[_STATE] in b"ZX" and int(fields[_THREADS]) <= 1):
            return None
        return cls(pid, int(fields[_START_TIME]), int(fields[_PARENT]), int(fields[_GROUP]), int(fields[_SESSION]))

    @property
    def identity(self) -> tuple[int, int]:
        """What stays the same when the process changes its parent, group or session."""
        return self.pid, self.started

    def is_alive(self) -> bool:
        now = Process.find(self.pid)
        return now is not None and now.started == self.started

    def open(self) -> int | None:
        """A pidfd of this very process, unless it is gone."""
        try:
            pidfd = libc.pidfd_open(self.pid)
        except OSError as error:
            if error.errno in _SHORTAGES:
                raise
            return None
        with ExitStack() as cleanup:
            cleanup.callback(os.close, pidfd)
            if not self.is_alive():
                return None
            cleanup.pop_all()
        return pidfd

    def send(self, *numbers: int) -> bool:
        """Signal this very process. False if it is gone, or is not ours to signal."""
        if (pidfd := self.open()) is None:
            return False
        try:
            for number in numbers:
                libc.pidfd_send_signal(pidfd, number)
        except (ProcessLookupError, PermissionError):
            return False
        finally:
            os.close(pidfd)
        return True


class ProcessTree:
    """Who is whose child among some processes, such as those of `live_processes()`."""

    def __init__(self, processes: Iterable[Process]) -> None:
        self._children: dict[int, list[Process]] = defaultdict(list)
        for process in processes:
            self._children[process.parent].append(process)

    def descendants(self, *ancestors: int) -> list[Process]:
        """The processes below the PIDs `ancestors`, without those themselves. Parents come before their children."""
        found = []
        parents, seen = list(ancestors), set(ancestors)
        for parent in parents:
            for child in self._children.get(parent, ()):
                if child.pid not in seen:
                    seen.add(child.pid)
                    parents.append(child.pid)
                    found.append(child)
        return found


def live_processes() -> list[Process]:
    return [process for pid in all_pids() if (process := Process.find(pid))]


class Leader(NamedTuple):
    """An attempt's main process, which leads its process group. It had this PID at the tick `seen`.

    A `pid` of 0 means that the worker, which leads `session`, was about to spawn it at that tick.
    """

    pid: int
    session: int
    seen: int


def is_suspended(pid: int) -> bool:
    """Whether a signal has stopped the process."""
    fields = _stat(pid)
    return bool(fields) and fields[_STATE] == b"T"


def is_at_rest(pid: int) -> bool:
    """Whether every thread of the process has stopped or ended."""
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except (FileNotFoundError, ProcessLookupError):
        return True
    return all(not (fields := _stat(int(thread))) or fields[_STATE] in b"TtZX" for thread in threads)


def all_pids() -> list[int]:
    """This avoids psutil, which would make every worker larger."""
    return sorted(int(name) for name in os.listdir("/proc") if name.isdigit())


def token_of(pid: int) -> str | None:
    """The attempt's token in a process's environment.

    In the middle of an exec a process shows an empty environment, so an empty one is read again.
    """
    for tries in range(_TRIES_DURING_EXEC):
        try:
            with open(f"/proc/{pid}/environ", "rb") as file:
                environment = file.read()
        except OSError as error:
            if error.errno in _SHORTAGES:
                raise
            return None
        if environment:
            _, found, rest = (b"\0" + environment).partition(b"\0%s=" % TOKEN_VARIABLE.encode())
            return os.fsdecode(rest.partition(b"\0")[0]) if found else None
        fields = _stat(pid)
        if not fields or fields[_MEMORY_SIZE] == b"0":
            return None
        # An exec sets the start of the code only after it has laid out the environment.
        if fields[_CODE_START] != b"0" and fields[_ENVIRONMENT_START] == fields[_ENVIRONMENT_END]:
            return None
        time.sleep(0.001 if tries else 0)
    return None


def _stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat after the name. Empty if the process is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read(2048).rpartition(b")")[2].split()
    except OSError as error:
        if error.errno in _SHORTAGES:
            raise
        return []


def ticks_since_boot() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // _NANOSECONDS_PER_TICK


@cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def machine_id() -> str:
    """Tells this machine from others, and stays the same across a reboot."""
    with suppress(OSError), open("/etc/machine-id") as file:
        return f"{os.uname().nodename}:{file.read(8)}"
    return os.uname().nodename


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def boot_time() -> float:
    """A clock that never steps, that all processes share, and that goes on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
