"""A reload: the installed code tries the new settings in a child, and then takes this PID over by exec.

What passes between the two is JSON, and must stay readable by every later release.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Launch
from ptaskd.daemon.control_server import Unanswered
from ptaskd.errors import PtaskdError
from ptaskd.ipc import control
from ptaskd.system import libc
from ptaskd.system.process import Leader, Tree, ticks_since_boot
from ptaskd.system.signals import Signals

_SECONDS_FOR_TRIAL = 60
_SECONDS_TO_KILL = 1


def _command(step: str, paths: Paths) -> list[str]:
    return [sys.executable, "-P", "-m", "ptaskd.daemon.successor", step, paths.directory]


class Trial:
    """Its descriptor turns readable when it has a verdict."""

    def __init__(self, paths: Paths, socket_activated: Sequence[int]) -> None:
        self._output = open(libc.memfd_create("trial"), "w+b")  # noqa: SIM115 (see `close`)
        self._child = subprocess.Popen(
            [*_command("try", paths), *map(str, socket_activated)],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=socket_activated,
            process_group=0,
        )
        self._pidfd = libc.pidfd_open(self._child.pid)
        self._tree = Tree(os.urandom(8).hex(), Leader(self._child.pid, os.getsid(0), ticks_since_boot()))
        self._deadline = time.monotonic() + _SECONDS_FOR_TRIAL

    def fileno(self) -> int:
        return self._pidfd

    def overdue(self) -> bool:
        return time.monotonic() > self._deadline

    def verdict(self) -> tuple[Launch, list[str]]:
        """The new launch and what to tell the user, or else the reason to refuse."""
        finished = self._has_ended()
        self._output.seek(0)
        last = os.fsdecode(self._output.read()).strip().rpartition("\n")[2]
        if not finished:
            raise PtaskdError(f"the new code did not load in {_SECONDS_FOR_TRIAL}s; does an import hang?")
        try:
            reply = control.accepted(json.loads(last))
        except ValueError:
            raise PtaskdError(f"the installed code does not work: {last or 'it gave no answer'}") from None
        return Launch(**reply["launch"]), reply["notices"]

    def close(self) -> None:
        """A trial that is still under way is ended, with whatever it has started."""
        if not self._has_ended():
            self._tree.send(signal.SIGSTOP)  # or it could start a process after the last look at its children
            self._tree.kill(_SECONDS_TO_KILL)
        os.close(self._pidfd)
        self._output.close()
        self._child.returncode = 0  # the supervisor reaps all children

    def _has_ended(self) -> bool:
        waiting = select.poll()
        waiting.register(self._pidfd, select.POLLIN)
        return bool(waiting.poll(0))


class Handover(NamedTuple):
    """The descriptors stay open across the exec, so the slot is never free and the FIFOs never unread.

    Those who asked for the reload are `waiting` for `reply`. If `launch` cannot be put into effect after
    all, `fallback` is the one to return to.
    """

    launch: Launch
    fallback: Launch | None
    reply: control.Message
    echo: bool
    slot: int
    listener: int
    fifos: list[int]
    waiting: list[int]
    unanswered: list[Unanswered]

    @property
    def descriptors(self) -> list[int]:
        return [self.slot, self.listener, *self.fifos, *self.waiting, *(each for each, _ in self.unanswered)]

    def execute(self, paths: Paths, socket_activated: Sequence[int], signals: Signals) -> None:
        """Become the new code. Returns only by raising."""
        with open(libc.memfd_create("handover"), "w+") as file:
            launches = {name: each._asdict() for name, each in self._asdict().items() if isinstance(each, Launch)}
            json.dump(self._asdict() | launches, file, default=str)
            file.seek(0)
            passed = (file.fileno(), *self.descriptors, *socket_activated)
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            try:
                for number in signals.take():  # they stay pending until the new code can catch them
                    os.kill(os.getpid(), number)
                for descriptor in passed:
                    os.set_inheritable(descriptor, True)
                os.execv(sys.executable, [*_command("take-over", paths), str(file.fileno())])
            finally:
                for descriptor in passed:
                    os.set_inheritable(descriptor, False)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    @classmethod
    def receive(cls, descriptor: int) -> "Handover":
        with open(descriptor) as file:
            content = json.load(file)
        handover = cls(**content | {name: Launch(**content[name]) for name in ("launch", "fallback") if content[name]})
        for each in handover.descriptors:
            os.set_inheritable(each, False)
        return handover
