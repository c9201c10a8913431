"""All the processes of one attempt: finding them, signalling them, waiting for them and killing them.

Timeouts, cancellation and the clean-up after a dead worker all go through `AttemptProcesses`, so only this file
decides which processes belong to an attempt.
"""

import os
import signal
import time

from ptaskd.system.descriptors import is_readable
from ptaskd.system.process import TICKS_PER_SECOND, Leader, Process, ProcessTree, all_pids, token_of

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

    def members(self) -> list[Process]:
        """The members that live now, oldest first."""
        tokens = _census()
        groups = self._groups(tokens)
        roots = [
            process
            for process, token in tokens.items()
            if token == self._token or (process.group, process.session) in groups or process.identity in self._known
        ]
        members = roots + ProcessTree(tokens).descendants(*(root.pid for root in roots))
        self._known.update(member.identity for member in members)
        return sorted(members, key=lambda member: (member.started, member.pid))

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
