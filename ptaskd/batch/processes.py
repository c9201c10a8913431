"""Suspending or killing all the processes of a batch. They run in sessions that no terminal's signal reaches."""

import os
import signal
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from ptaskd.system import libc
from ptaskd.system.process import Process, ProcessTree, live_processes

_MOST_ROUNDS = 50
"""A process may fork just before its signal arrives, so signalling is repeated until it finds nobody new."""


class BatchProcesses:
    """The processes that this one starts in other sessions from now on, with their descendants and orphans."""

    def __init__(self) -> None:
        libc.adopt_orphans()
        self._preexisting: set[tuple[int, int]] = set()
        if _has_children():
            self._preexisting = {process.identity for process in self._find()}

    def suspend(self, spared_pid: int) -> None:
        """Stop the batch's processes and then this one, as Ctrl-Z does. Returns when all have been continued."""
        with self.suspended(spared_pid):
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, handler)

    @contextmanager
    def suspended(self, spared_pid: int) -> Iterator[None]:
        """The batch's processes are stopped inside the block."""
        stopped: dict[tuple[int, int], Process] = {}
        for _ in range(_MOST_ROUNDS):
            new = [each for each in self._find() if each.identity not in stopped and each.pid != spared_pid]
            stopped |= {process.identity: process for process in new}
            if not _signal_all(new, signal.SIGSTOP):
                break
        try:
            yield
        finally:
            _signal_all(list(reversed(stopped.values())), signal.SIGCONT)

    def kill(self, spared_groups: Collection[int] = ()) -> None:
        for _ in range(_MOST_ROUNDS):
            if not _signal_all([each for each in self._find() if each.group not in spared_groups], signal.SIGKILL):
                return
            time.sleep(0.01)

    def _find(self) -> list[Process]:
        """Parents come before their children."""
        session = os.getsid(0)
        others = (each for each in live_processes() if each.session != session)
        return ProcessTree(each for each in others if each.identity not in self._preexisting).descendants(os.getpid())


def _signal_all(processes: list[Process], number: int) -> int:
    """Returns how many processes the signal has reached."""
    return sum(process.send(number) for process in processes)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
