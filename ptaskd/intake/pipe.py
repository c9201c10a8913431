"""The reading end of one FIFO inode, and how to close it without losing a byte."""

import fcntl
import os
import termios
import time
from contextlib import suppress

from ptaskd.config.settings import Queue
from ptaskd.intake.spool import FifoState, Filled, Spool
from ptaskd.system.descriptors import is_readable

_SIZES = (1 << 20, 1 << 15)
"""No pipe has one of these sizes by default, so either shows that a pipe outlived its last pool."""
_LINGER = 0.05


class Pipe:
    """With `socket_activated`, the descriptor is systemd's: it keeps the pipe alive, and we never see an EOF."""

    def __init__(self, queue: Queue, spool: Spool, descriptor: int, socket_activated: bool = False) -> None:
        self.queue = queue
        self.spool = spool
        self.descriptor = descriptor
        self.socket_activated = socket_activated
        self._write_end: int | None = None

    def take_over(self, ours_are_reading: bool) -> None:
        """Begin to read. A line that was half written when the last pool went away must not run."""
        survived = fcntl.fcntl(self.descriptor, fcntl.F_GETPIPE_SZ) in _SIZES
        if not (survived and (ours_are_reading or self.socket_activated)):
            self.spool.reject_partial_line(writer_may_go_on=survived)
        fcntl.flock(self.descriptor, fcntl.LOCK_SH)
        for size in _SIZES:
            with suppress(OSError):
                fcntl.fcntl(self.descriptor, fcntl.F_SETPIPE_SZ, size)
                break

    def drain(self) -> Filled:
        return self.spool.fill(self.descriptor, self.queue.require_newline)

    def linger(self) -> None:
        """Read for a moment more: a writer that has opened the FIFO is usually about to write and leave."""
        deadline = time.monotonic() + _LINGER
        while self.descriptor >= 0 and self.drain().fifo is not FifoState.NO_WRITER and time.monotonic() < deadline:
            is_readable(self.descriptor, deadline - time.monotonic())

    def shut_down(self) -> None:
        """Stop reading, as the last reader. Each write so far is in the spool; each later one gets EPIPE.

        A writing end keeps the pipe's content alive while there is no reader, so that it can be looked
        at without a race. If the disk is full this raises OSError, and can be called again.
        """
        if self.socket_activated:
            return
        if self._write_end is None:
            self._write_end = os.open(f"/proc/self/fd/{self.descriptor}", os.O_WRONLY | os.O_NONBLOCK)
        self.close()
        while any(fcntl.ioctl(self._write_end, termios.FIONREAD, bytes(4))):
            self.descriptor = os.open(f"/proc/self/fd/{self._write_end}", os.O_RDONLY | os.O_NONBLOCK)
            try:
                self.drain()
            finally:
                self.close()
        self.spool.reject_partial_line(writer_may_go_on=True)
        os.close(self._write_end)

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1
