"""What one call must not leave for the next: signal handlers, an alarm, a umask, and changed standard streams."""

import _signal  # type: ignore[import-not-found]  # the enums of `signal` would cost more than a whole call
import os
import resource
import signal
import sys

from .c_library import libc
from .streams import open_descriptors, state_of_streams

_SIGNALS = tuple(range(1, 32))
_F_GETFD = 1


class Baseline:
    """The state of the process as the imports left it, to which it returns after each call."""

    def __init__(self) -> None:
        self._handlers = list(map(_signal.getsignal, _SIGNALS))
        self._blocked = _signal.pthread_sigmask(signal.SIG_BLOCK, ())
        self._alarm, self._alarm_interval = signal.getitimer(signal.ITIMER_REAL)
        self._umask = os.umask(0o077)
        os.umask(self._umask)
        self._stdin = sys.stdin
        self.streams = state_of_streams()
        in_use, limit = len(open_descriptors()), resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._halfway_descriptor = (in_use + limit) // 2

    def restore(self) -> None:
        _signal.setitimer(_signal.ITIMER_REAL, self._alarm, self._alarm_interval)
        if (handlers := list(map(_signal.getsignal, _SIGNALS))) != self._handlers:
            for number, found, wanted in zip(_SIGNALS, handlers, self._handlers, strict=True):
                if found != wanted and wanted is not None:
                    _signal.signal(number, wanted)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, self._blocked)
        os.umask(self._umask)
        if getattr(self._stdin, "closed", False):  # the builtin `exit` closes it
            self._stdin = open(0, closefd=False)  # noqa: SIM115
        sys.stdin = self._stdin

    def is_short_of_descriptors(self) -> bool:
        """The kernel gives out the lowest free number, so this one is open once calls have used half of the room."""
        return bool(libc.fcntl(self._halfway_descriptor, _F_GETFD) >= 0)
