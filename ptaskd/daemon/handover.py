"""The last step of a reload: the supervisor executes the installed code under its own PID, and passes its state on.

The state is JSON, and every later release must be able to read it.
"""

import json
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Launch
from ptaskd.daemon.control_server import Unanswered
from ptaskd.ipc import control
from ptaskd.system import libc
from ptaskd.system.fork import signals_blocked
from ptaskd.system.signals import Signals


def successor_command(step: str, paths: Paths) -> list[str]:
    return [sys.executable, "-P", "-m", "ptaskd.daemon.successor", step, paths.directory]


class Handover(NamedTuple):
    """The descriptors stay open across the exec, so the slot is never free and the FIFOs never unread.

    `waiting` are the connections that asked for the reload, and get `reply`.
    If `launch` cannot be put into effect after all, `fallback` is the one to return to.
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
            with signals_blocked():
                try:
                    for number in signals.take():  # they stay pending until the new code can catch them
                        os.kill(os.getpid(), number)
                    for descriptor in passed:
                        os.set_inheritable(descriptor, True)
                    os.execv(sys.executable, [*successor_command("take-over", paths), str(file.fileno())])
                finally:
                    for descriptor in passed:
                        os.set_inheritable(descriptor, False)

    @classmethod
    def receive(cls, descriptor: int) -> "Handover":
        with open(descriptor) as file:
            content = json.load(file)
        handover = cls(**content | {name: Launch(**content[name]) for name in ("launch", "fallback") if content[name]})
        for each in handover.descriptors:
            os.set_inheritable(each, False)
        return handover
