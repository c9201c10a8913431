"""A process's identity, and finding and signalling all the processes of an attempt.

Nothing here signals a bare PID. A process is its PID and its start time in ticks since boot,
which a step of the wall clock does not move, and a signal goes through a pidfd.
"""

import os
import signal
import time
from collections import defaultdict
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import psutil

TOKEN_VARIABLE = "PTASKD_TOKEN"
_TICK = 10**9 // os.sysconf("SC_CLK_TCK")


class Process(NamedTuple):
    pid: int
    started: int
    parent: int
    group: int
    session: int

    @classmethod
    def find(cls, pid: int) -> "Process | None":
        """The live process with this PID. A zombie is not live, unless threads of it still run."""
        try:
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
                fields = file.read(2048).rpartition(b")")[2].split()
        except OSError:
            return None
        if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
            return None
        return cls(pid, int(fields[19]), int(fields[1]), int(fields[2]), int(fields[3]))

    def is_alive(self) -> bool:
        now = Process.find(self.pid)
        return now is not None and now.started == self.started

    def send(self, *numbers: int) -> bool:
        """Signal this very process. False if it is gone, or is not ours to signal."""
        try:
            pidfd = os.pidfd_open(self.pid)
        except OSError:
            return False
        try:
            if not self.is_alive():
                return False
            for number in numbers:
                signal.pidfd_send_signal(pidfd, number)
        except (ProcessLookupError, PermissionError):
            return False
        finally:
            os.close(pidfd)
        return True


class Leader(NamedTuple):
    """An attempt's main process, which leads its group: it had this PID at the tick `seen`."""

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

    def send(self, *numbers: int) -> bool:
        """Signal every member. False if none is left that we may signal."""
        reached = [member.send(*numbers) for member in self.members()]
        return any(reached)

    def kill(self, patience: float) -> bool:
        """KILL until nothing is left. False if something outlasts `patience` seconds."""
        deadline = time.monotonic() + patience
        while self.send(signal.SIGKILL):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
        return True

    def members(self) -> list[Process]:
        everyone = {pid: found for pid in psutil.pids() if (found := Process.find(pid))}
        children = defaultdict(list)
        for process in everyone.values():
            children[process.parent].append(process)
        group = self._group(everyone)
        unvisited = [
            each
            for each in everyone.values()
            if (each.group, each.session) == group or each[:2] in self._known or self._carries_token(each)
        ]
        members = set()
        while unvisited:
            if (member := unvisited.pop()) not in members:
                members.add(member)
                unvisited += children[member.pid]
        self._known.update(member[:2] for member in members)
        return sorted(members, key=lambda member: (member.started, member.pid))

    def _group(self, everyone: dict[int, Process]) -> tuple[int, int] | None:
        """The attempt's group and session, unless the leader's PID has passed to a later process."""
        if self._leader is None:
            return None
        holder = everyone.get(self._leader.pid)
        if holder and holder.started > self._leader.seen:
            return None
        return self._leader.pid, self._leader.session

    def _carries_token(self, process: Process) -> bool:
        with suppress(psutil.Error, OSError):
            return psutil.Process(process.pid).environ().get(TOKEN_VARIABLE) == self._token
        return False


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
