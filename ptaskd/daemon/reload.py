"""A reload up to the hand-over: the installed code tries the new settings in a child, while the pool works on."""

import json
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Launch
from ptaskd.daemon.handover import successor_command
from ptaskd.daemon.systemd_notify import Notifier
from ptaskd.errors import PtaskdError, describe
from ptaskd.ipc import control
from ptaskd.ipc.log import ERROR
from ptaskd.pool.supervisor.loop import Supervisor
from ptaskd.system import libc
from ptaskd.system.attempt_processes import AttemptProcesses
from ptaskd.system.descriptors import is_readable
from ptaskd.system.process import Leader, ticks_since_boot

RELOAD_REFUSED = "the reload is refused, and the old settings stay"
_SECONDS_FOR_TRIAL = 60
_SECONDS_TO_KILL = 1


class Reloader:
    """Runs one trial at a time. If it passes, `hand_over` is called with the new launch and the user's notices."""

    def __init__(
        self,
        supervisor: Supervisor,
        notifier: Notifier,
        socket_activated: Sequence[int],
        hand_over: Callable[[Launch, list[str]], None],
    ) -> None:
        self._supervisor = supervisor
        self._notifier = notifier
        self._socket_activated = socket_activated
        self._hand_over = hand_over
        self.trial: Trial | None = None
        self.requested = False
        """Whether a reload was asked for since the last trial began."""
        self.waiting: list[socket.socket] = []
        """The connections of the commands that wait for the result."""

    def advance(self, readable: list[int]) -> None:
        """Start a trial if one is requested, or act on the verdict of the running one."""
        try:
            if self._supervisor.stopping and (self.trial or self.requested):
                self.requested = False
                raise PtaskdError("the pool is stopping")
            if self.trial is None and self.requested:
                self.requested = False
                self._notifier.send_reloading()
                self.trial = Trial(self._supervisor.pool.paths, self._socket_activated)
                self._supervisor.poller.register(self.trial, select.EPOLLIN)
            elif self.trial and (self.trial.fileno() in readable or self.trial.is_overdue()):
                self._hand_over(*self.trial.verdict())
        except (PtaskdError, OSError) as error:
            self._refuse(error)

    def end_trial(self) -> None:
        if self.trial:
            self._supervisor.poller.unregister(self.trial)
            self.trial.close()
            self.trial = None

    def _refuse(self, error: Exception) -> None:
        self.end_trial()
        self._supervisor.pool.log.write(f"{RELOAD_REFUSED}: {describe(error)}", ERROR)
        if not self._supervisor.stopping:
            self._notifier.send("READY=1")
        while self.waiting:
            control.answer(self.waiting.pop(), control.refusal(error))
        self._supervisor.skip_next_sleep()


class Trial:
    """The child that tries the new code and settings. Its descriptor turns readable when it has a verdict."""

    def __init__(self, paths: Paths, socket_activated: Sequence[int]) -> None:
        self._output = open(libc.memfd_create("trial"), "w+b")  # noqa: SIM115 (see `close`)
        self._child = subprocess.Popen(
            [*successor_command("try", paths), *map(str, socket_activated)],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=socket_activated,
            process_group=0,
        )
        self._pidfd = libc.pidfd_open(self._child.pid)
        self._tree = AttemptProcesses(os.urandom(8).hex(), Leader(self._child.pid, os.getsid(0), ticks_since_boot()))
        self._deadline = time.monotonic() + _SECONDS_FOR_TRIAL

    def fileno(self) -> int:
        return self._pidfd

    def is_overdue(self) -> bool:
        return time.monotonic() > self._deadline

    def verdict(self) -> tuple[Launch, list[str]]:
        """Returns the new launch and the user's notices, or raises the reason to refuse the reload."""
        finished = is_readable(self._pidfd)
        self._output.seek(0)
        *_, last = os.fsdecode(self._output.read()).strip().split("\n")
        if not finished:
            raise PtaskdError(f"the new code did not load in {_SECONDS_FOR_TRIAL}s; does an import hang?")
        try:
            reply = control.accepted(json.loads(last))
        except ValueError:
            raise PtaskdError(f"the installed code does not work: {last or 'it gave no answer'}") from None
        return Launch(**reply["launch"]), reply["notices"]

    def close(self) -> None:
        """A trial that is still under way is ended, with whatever it has started."""
        if not is_readable(self._pidfd):
            self._tree.send(signal.SIGSTOP)  # or it could start a process after the last look at its children
            self._tree.kill(_SECONDS_TO_KILL)
        os.close(self._pidfd)
        self._output.close()
        self._child.returncode = 0  # the supervisor reaps all children
