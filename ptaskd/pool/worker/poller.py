"""What a worker waits for, when it is free and when it is busy."""

import select
import time
from math import inf

from ptaskd.intake import Intake
from ptaskd.ipc.wakeup import WakeupPipe
from ptaskd.system import libc
from ptaskd.system.signals import Signals

_FIFO_READERS = 4
"""How many workers read the FIFOs besides the supervisor. Each writer that closes a FIFO wakes all of its readers."""


class Poller:
    """A free worker waits in epoll, so that a line or a wake-up reaches only one worker.

    A busy one must take neither. It waits in a poll, where adding an attempt's descriptors costs no system call.
    """

    def __init__(self, index: int, signals: Signals, supervisor: int, wakeup: WakeupPipe, intake: Intake) -> None:
        self._wakeup = wakeup
        self._intake = intake
        self._reads_fifos_while_busy = False
        self._free, self.busy = select.epoll(), select.poll()
        for poller in (self._free, self.busy):
            poller.register(signals, select.POLLIN)
            poller.register(supervisor, select.POLLIN)
        self._free.register(wakeup, select.EPOLLIN | select.EPOLLET | libc.EPOLLEXCLUSIVE)
        if index <= _FIFO_READERS:
            intake.watch(self._free)

    def wait(self, until: float, is_busy: bool) -> list[int]:
        """The readable descriptors, at the monotonic time `until` at the latest."""
        seconds = None if until == inf else min(max(0.0, until - time.monotonic()), 3600)
        if not is_busy:
            return [descriptor for descriptor, _ in self._free.poll(seconds)]
        readable = [descriptor for descriptor, _ in self.busy.poll(seconds and seconds * 1000)]
        if self._reads_fifos_while_busy and self._free.fileno() in readable:
            readable += [descriptor for descriptor, _ in self._free.poll(0)]
        return readable

    def forget_supervisor(self, supervisor: int) -> None:
        """From now on this worker empties the FIFOs even while it is busy, so that writers need not wait."""
        self._free.unregister(supervisor)
        self._free.unregister(self._wakeup)
        self._intake.watch(self._free)
        self.busy.unregister(supervisor)
        self.busy.register(self._free, select.POLLIN)
        self._reads_fifos_while_busy = True

    def close(self) -> None:
        self._free.close()
