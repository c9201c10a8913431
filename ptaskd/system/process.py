"""A process's identity, and finding and signalling all the processes of an attempt.

Nothing here signals a bare PID. A process is its PID and its start time in ticks since boot,
which a step of the wall clock does not move, and a signal goes through a pidfd.
"""

import errno
import os
import select
import signal
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cache
from typing import NamedTuple

from ptaskd.system import libc

TOKEN_VARIABLE = "PTASKD_TOKEN"
_TICK = 10**9 // os.sysconf("SC_CLK_TCK")
_TICKS_TO_SPAWN = 5 * 10**9 // _TICK
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
"""Errors that are raised, since they say nothing of the process that was looked at. It must not pass for gone."""
_LONGEST_POLL = 3600.0
_MOST_LISTINGS = 20
_LOOKS_AT_AN_EXEC = 200
_MEMORY_SIZE, _CODE_START, _ENVIRONMENT_START, _ENVIRONMENT_END = 20, 23, 47, 48
"""Places in `_stat`. An exec sets the start of the code only after it has laid out the environment."""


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
        if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
            return None
        return cls(pid, int(fields[19]), int(fields[1]), int(fields[2]), int(fields[3]))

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
    """An attempt's main process, which leads its group: it had this PID at the tick `seen`.

    A `pid` of 0 means that at that tick the leader of `session` was about to spawn it.
    """

    pid: int
    session: int
    seen: int


class Tree:
    """The processes of one attempt: its group, whatever carries its token, and their descendants.

    A process once found stays a member, so it is not lost when its parent dies.
    """

    def __init__(self, token: str, leader: Leader | None) -> None:
        self._token = token
        self._leader = leader
        self._known: set[tuple[int, int]] = set()
        self._spawned: set[tuple[int, int]] = set()
        self._reached: list[Process] = []

    def send(self, *numbers: int) -> bool:
        """Signal every member. False if none is left that we may signal.

        One that has ended since it was found counts as left, for it may have forked first.
        """
        self._reached = [member for member in self.members() if member.send(*numbers) or not member.is_alive()]
        return bool(self._reached)

    def open_survivor(self) -> int | None:
        """A pidfd of a member that the last `send` reached, and that still lives. It looks for no new members."""
        while self._reached:
            if (pidfd := self._reached.pop().open()) is not None:
                return pidfd
        return None

    def wait(self, seconds: float) -> bool:
        """Sleep until nothing is left. False if something outlasts `seconds`."""
        return self._send_until_gone(0, seconds)

    def kill(self, timeout: float) -> bool:
        """KILL until nothing is left. False if something outlasts `timeout` seconds."""
        return self._send_until_gone(signal.SIGKILL, timeout)

    def _send_until_gone(self, number: int, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.send(number):
            if time.monotonic() > deadline:
                return False
            while time.monotonic() < deadline and (pidfd := self.open_survivor()) is not None:
                try:
                    _wait_for_exit(pidfd, deadline)
                finally:
                    os.close(pidfd)
        return True

    def members(self) -> list[Process]:
        tokens = _census()
        children = defaultdict(list)
        for process in tokens:
            children[process.parent].append(process)
        groups = self._groups(tokens)
        unvisited = [
            each
            for each, token in tokens.items()
            if token == self._token or (each.group, each.session) in groups or each[:2] in self._known
        ]
        members = set()
        while unvisited:
            if (member := unvisited.pop()) not in members:
                members.add(member)
                unvisited += children[member.pid]
        self._known.update(member[:2] for member in members)
        return sorted(members, key=lambda member: (member.started, member.pid))

    def _groups(self, tokens: dict[Process, str | None]) -> set[tuple[int, int]]:
        """The attempt's group, with its session, unless the leader's PID has passed to a later process."""
        if self._leader is None:
            return set()
        pid, session, seen = self._leader
        if any(each.pid == (pid or session) and each.started > seen for each in tokens):
            return set()
        if not pid:  # what earlier attempts left in the session carries their tokens, or leads no group
            self._spawned |= {
                (each.pid, session)
                for each, token in tokens.items()
                if each.session == session != each.pid == each.group
                if token in (None, self._token) and each.started <= seen + _TICKS_TO_SPAWN
            }
            return self._spawned
        return {(pid, session)}


def _wait_for_exit(pidfd: int, deadline: float) -> None:
    poller = select.poll()
    poller.register(pidfd, select.POLLIN)
    poller.poll(min(max(0.0, deadline - time.monotonic()), _LONGEST_POLL) * 1000)


def all_pids() -> list[int]:
    """Without psutil, which every worker would then carry."""
    return sorted(int(name) for name in os.listdir("/proc") if name.isdigit())


def _census() -> dict[Process, str | None]:
    """Every live process, with the token that it carries.

    One that forks and exits while we look would hide its child, so we list again until nothing is new.
    """
    tokens: dict[Process, str | None] = {}
    listed: set[int] = set()
    for _ in range(_MOST_LISTINGS):
        if not (new := set(all_pids()) - listed):
            break
        listed |= new
        tokens |= {process: _token_of(pid) for pid in new if (process := Process.find(pid))}
    return tokens


def _token_of(pid: int) -> str | None:
    """In the middle of an exec a process shows an empty environment, so that is looked at again."""
    for look in range(_LOOKS_AT_AN_EXEC):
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
        if fields[_CODE_START] != b"0" and fields[_ENVIRONMENT_START] == fields[_ENVIRONMENT_END]:
            return None
        time.sleep(0.001 * bool(look))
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
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // _TICK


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
