"""All the processes of one attempt: finding, signalling, suspending, measuring and limiting them.

Timeouts, cancellation, limits and the clean-up after a dead worker all go through `AttemptProcesses`, so only this file
decides which processes belong to an attempt. It works from the process tree, and `CgroupProcesses` adds a cgroup.
"""

import os
import signal
import time
from collections.abc import Container
from contextlib import suppress

from ptaskd.system import memory
from ptaskd.system.cgroup import Cgroup
from ptaskd.system.descriptors import is_readable
from ptaskd.system.placement import placement
from ptaskd.system.process import TICKS_PER_SECOND, Leader, Process, ProcessTree, all_pids, is_at_rest, token_of

MEMORY_INTERVAL = 0.25
"""How often to call `memory_past_limit` while there is a limit."""
_SECONDS_TO_STOP = 0.5
_TICKS_TO_SPAWN = 5 * TICKS_PER_SECOND
_MOST_LISTINGS = 20


class AttemptProcesses:
    """The members are the leader's process group, every process that carries the token, and their descendants.

    A process once found stays a member, so it is not lost when its parent dies.
    """

    def __init__(self, token: str, leader: Leader | None) -> None:
        self._token = token
        self._leader = leader
        self._known: set[tuple[int, int]] = set()
        self._spawned_groups: set[tuple[int, int]] = set()
        self._reached: list[Process] = []
        self._max_memory: int | None = None
        self._strangers: set[int] = set()

    def members(self) -> list[Process]:
        """The members that live now, oldest first."""
        return self._members_among(_census())

    def send(self, *numbers: int) -> bool:
        """Signal every member. False if none is left that we may signal.

        A member that has ended since it was found counts as left, because it may have forked first.
        """
        self._reached = [member for member in self.members() if member.send(*numbers) or not member.is_alive()]
        return bool(self._reached)

    def open_survivor(self) -> int | None:
        """A pidfd of a live member that the last `send` reached, for a caller that waits in its own event loop."""
        while self._reached:
            if (pidfd := self._reached.pop().open()) is not None:
                return pidfd
        return None

    def wait(self, seconds: float) -> bool:
        """Sleep until no member is left. False if one outlasts `seconds`."""
        return self._send_until_gone(0, seconds)

    def kill(self, timeout: float) -> bool:
        """Send KILL until no member is left. False if one outlasts `timeout` seconds."""
        return self._send_until_gone(signal.SIGKILL, timeout)

    def suspend(self) -> None:
        """Stop every member. Parents stop first, so that none sees its child stop.

        A fork that is under way when the signal comes still succeeds. So this waits for the members to stop, and
        looks again, until it finds no new one. One that is stuck in the kernel stops when it comes out.
        """
        signalled: set[tuple[int, int]] = set()
        deadline = time.monotonic() + _SECONDS_TO_STOP
        for _ in range(_MOST_LISTINGS):
            if not (new := [member for member in self.members() if member.identity not in signalled]):
                return
            signalled.update(member.identity for member in new)
            for member in [member for member in new if member.send(signal.SIGSTOP)]:
                while not is_at_rest(member.pid) and time.monotonic() < deadline:
                    time.sleep(0.001)

    def unsuspend(self) -> None:
        """Let every member go on, children first. A suspended attempt needs this before it can act on TERM."""
        for member in reversed(self.members()):
            member.send(signal.SIGCONT)

    def limit(self, max_memory: int | None, max_cpus: float | None) -> None:
        """Set or change the limits; None lifts one. Only a cgroup can keep to `max_cpus`."""
        self._max_memory = max_memory

    def memory_past_limit(self) -> int | None:
        """The bytes that the members use together, if that is past the limit. The caller then kills them.

        Call it every MEMORY_INTERVAL, and once more when the main process has ended, before that is reaped.
        """
        if self._max_memory is None or memory.at_most(pids := self._sample_pids()) <= self._max_memory:
            return None
        # A child shares all of its parent's memory between vfork and exec, so one measurement may count it twice.
        used = memory.proportional(pids)
        if used > self._max_memory:
            used = min(used, memory.proportional(pids))
        return used if used > self._max_memory else None

    def _sample_pids(self) -> list[int]:
        """The members' PIDs. This is called often, so it does not look again at processes that were not members."""
        listed = set(all_pids())
        tokens = {process: token_of(pid) for pid in listed - self._strangers if (process := Process.find(pid))}
        pids = [member.pid for member in self._members_among(tokens)]
        self._strangers = listed.difference(pids)
        return pids

    def _members_among(self, tokens: dict[Process, str | None]) -> list[Process]:
        groups, contained = self._groups(tokens), self._contained()
        roots = [
            process
            for process, token in tokens.items()
            if token == self._token
            or (process.group, process.session) in groups
            or process.identity in self._known
            or process.pid in contained
        ]
        members = roots + ProcessTree(tokens).descendants(*(root.pid for root in roots))
        self._known = {member.identity for member in members}
        return sorted(members, key=lambda member: (member.started, member.pid))

    def _contained(self) -> Container[int]:
        return ()

    def _send_until_gone(self, number: int, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.send(number):
            if time.monotonic() > deadline:
                return False
            while time.monotonic() < deadline and (pidfd := self.open_survivor()) is not None:
                try:
                    is_readable(pidfd, deadline - time.monotonic())
                finally:
                    os.close(pidfd)
        return True

    def _groups(self, tokens: dict[Process, str | None]) -> set[tuple[int, int]]:
        """The attempt's process groups, each with its session. There are none if the PID on record has been reused."""
        if self._leader is None:
            return set()
        pid, session, seen = self._leader
        if any(process.pid == (pid or session) and process.started > seen for process in tokens):
            return set()
        if pid:
            return {(pid, session)}
        # The worker died as it spawned the leader, so that is a group leader that began in its session at that time.
        # A process that an earlier attempt left there carries that attempt's token, or leads no group.
        for process, token in tokens.items():
            leads_group = process.session == session and process.pid == process.group and process.pid != session
            if leads_group and token in (None, self._token) and process.started <= seen + _TICKS_TO_SPAWN:
                self._spawned_groups.add((process.pid, session))
        return self._spawned_groups


class CgroupProcesses(AttemptProcesses):
    """Every process in the cgroup is a member too. So is one that the tree shows, though it has moved to another."""

    def __init__(self, token: str, leader: Leader | None, cgroup: Cgroup) -> None:
        super().__init__(token, leader)
        placement.leave(cgroup)
        self._cgroup = cgroup
        self._kernel_limits_memory = cgroup.has("memory.max")

    def send(self, *numbers: int) -> bool:
        if signal.SIGKILL in numbers:
            with suppress(FileNotFoundError):  # before Linux 5.14, or the cgroup is gone
                self._cgroup.write("cgroup.kill", 1)
        return super().send(*numbers) or bool(self._cgroup.entry("cgroup.events", "populated"))

    def suspend(self) -> None:
        """The write only begins the freezing. Until that is complete, a member could still take a lock."""
        self._cgroup.write("cgroup.freeze", 1)
        deadline = time.monotonic() + _SECONDS_TO_STOP
        while not self._cgroup.entry("cgroup.events", "frozen") and time.monotonic() < deadline:
            time.sleep(0.001)

    def unsuspend(self) -> None:
        self._cgroup.write("cgroup.freeze", 0)

    def limit(self, max_memory: int | None, max_cpus: float | None) -> None:
        super().limit(max_memory, max_cpus)
        self._cgroup.limit(max_memory, max_cpus)

    def memory_past_limit(self) -> int | None:
        if not self._kernel_limits_memory:
            return super().memory_past_limit()
        if self._max_memory is None or not self._cgroup.entry("memory.events", "oom"):
            return None
        return max(self._cgroup.number("memory.peak") or 0, self._max_memory)

    def _contained(self) -> Container[int]:
        return self._cgroup.pids()


def processes_of(token: str, leader: Leader | None, cgroup: Cgroup | None) -> AttemptProcesses:
    return AttemptProcesses(token, leader) if cgroup is None else CgroupProcesses(token, leader, cgroup)


def _census() -> dict[Process, str | None]:
    """Every live process, with the token that it carries.

    A process that forks and exits during a listing would hide its child, so we list again until no PID is new.
    """
    tokens: dict[Process, str | None] = {}
    listed: set[int] = set()
    for _ in range(_MOST_LISTINGS):
        if not (new := set(all_pids()) - listed):
            break
        listed |= new
        tokens |= {process: token_of(pid) for pid in new if (process := Process.find(pid))}
    return tokens
