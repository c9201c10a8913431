"""All the processes of a batch at once. They have sessions of their own, where no terminal reaches them."""

import os
import signal
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

import psutil

from ptaskd.system import libc
from ptaskd.system.process import Process, all_pids

_MOST_ROUNDS = 50


class Family:
    """What this process starts from now on in other sessions, with all their descendants and orphans."""

    def __init__(self) -> None:
        libc.adopt_orphans()
        self._strangers: set[tuple[int, int]] = set()
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return
        self._strangers = {each[:2] for each in self.members()}

    def members(self) -> list[Process]:
        """Parents come before their children."""
        children = defaultdict(list)
        for process in filter(None, map(Process.find, all_pids())):
            if process.session != os.getsid(0) and process[:2] not in self._strangers:
                children[process.parent].append(process)
        found = children.pop(os.getpid(), [])
        for member in found:
            found += children.pop(member.pid, [])
        return found

    def suspend(self, spared: int) -> None:
        """Stop the members and this process, as Ctrl-Z does, and return when all go on."""
        stopped: dict[tuple[int, int], Process] = {}
        for _ in range(_MOST_ROUNDS):
            fresh = {each[:2]: each for each in self.members() if each[:2] not in stopped and each.pid != spared}
            stopped |= fresh
            if not [each for each in fresh.values() if each.send(signal.SIGSTOP)]:
                break
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)
        for member in reversed(stopped.values()):
            member.send(signal.SIGCONT)

    def kill(self, spared_groups: Collection[int] = ()) -> None:
        for _ in range(_MOST_ROUNDS):
            if not [each for each in self.members() if each.group not in spared_groups and each.send(signal.SIGKILL)]:
                return
            time.sleep(0.01)


def find_in_group(group: int, argument: str) -> Process | None:
    """It looks twice, since a process that forks and exits during a look would hide its child."""
    with suppress(ProcessLookupError, PermissionError):
        for _ in range(2):
            os.killpg(group, 0)
            for pid in all_pids():
                if is_in_group(pid, group, argument) and (found := Process.find(pid)):
                    return found
    return None


def is_in_group(pid: int, group: int, argument: str) -> bool:
    """Whether a process is in `group`, and has `argument` on its command line."""
    with suppress(psutil.Error, OSError):
        return os.getpgid(pid) == group and argument in psutil.Process(pid).cmdline()
    return False
