"""Signals as events. A handler only records its signal, and the process's event loop acts on it."""

import os
import signal
from contextlib import suppress
from types import FrameType


class Signals:
    """Catches `numbers` from now on, and unblocks them. Its descriptor turns readable when one comes."""

    def __init__(self, *numbers: int) -> None:
        self.caught: set[int] = set()
        self._reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in numbers:
            signal.signal(number, self._record)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def fileno(self) -> int:
        return self._reader

    def take(self) -> set[int]:
        """The signals since the last call."""
        with suppress(BlockingIOError):
            os.read(self._reader, 1 << 16)
        caught, self.caught = self.caught, set()
        return caught

    def _record(self, number: int, _frame: FrameType | None) -> None:
        self.caught.add(number)
