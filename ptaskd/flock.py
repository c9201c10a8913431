"""A lock that processes queue on in the kernel, and that a dead process gives back."""

import fcntl
import os
import signal
from types import FrameType

from ptaskd.errors import StoreBusy


class Flock:
    """A blocking flock. Each process opens its own descriptor, since a fork would share the lock.

    With `patience`, which only a main thread may ask for, the wait ends in StoreBusy after that many
    seconds. The supervisor uses it to stay responsive while a holder is frozen.
    """

    def __init__(self, path: str, patience: float | None = None) -> None:
        self._path = path
        self._patience = patience
        self._descriptor: int | None = None

    def __enter__(self) -> None:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        if self._patience is None:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            return
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._wait(self._descriptor, self._patience)

    def __exit__(self, *_: object) -> None:
        if self._descriptor is not None:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _wait(self, descriptor: int, patience: float) -> None:
        def give_up(_number: int, _frame: FrameType | None) -> None:
            raise StoreBusy(f"another process has held {self._path} for over {patience:g}s")

        signal.signal(signal.SIGALRM, give_up)
        try:
            signal.setitimer(signal.ITIMER_REAL, patience)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        except StoreBusy:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # the alarm may have come just after the lock
            raise
