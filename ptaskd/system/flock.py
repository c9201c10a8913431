"""A lock that processes queue on in the kernel, and that a dead process gives back."""

import fcntl
import os
import signal
import time
from contextlib import suppress
from types import FrameType
from typing import NamedTuple

from ptaskd.errors import StoreBusy, StoreHeld
from ptaskd.system.files import is_deleted, open_private

_LOOK_EVERY = 1.0
_IDLE_LOOKS = 10
"""A holder that has used no CPU in this many looks is stuck, even if it is not suspended."""


class Holder(NamedTuple):
    """The process that has a lock. Its `pid` is 0 if it cannot be seen from here."""

    pid: int
    name: str = ""
    suspended: bool = False
    cpu_ticks: int = 0

    def complaint(self, path: str) -> str:
        if self.suspended:
            return (
                f"process {self.pid} ({self.name}) is suspended while it holds {path}, so the pool stands still; "
                f"run 'kill -CONT {self.pid}', or end it"
            )
        return f"process {self.pid} ({self.name}) holds {path} and does nothing, so the pool stands still; end it"


class Flock:
    """A blocking flock. Each process opens its own descriptor, since a fork would share the lock.

    A wait lasts as long as the holder is at work, and ends in StoreHeld if that is stuck. With `timeout`, which
    only a main thread may ask for, it also ends in StoreBusy after that many seconds.
    """

    def __init__(self, path: str, timeout: float | None = None) -> None:
        self._path = path
        self._timeout = timeout
        self._descriptor: int | None = None
        self._holder = Holder(0)
        self._look_at = 0.0
        self._idle_looks = 0

    def __enter__(self) -> None:
        while True:
            if self._descriptor is None:
                self._descriptor = open_private(self._path, os.O_RDWR | os.O_CREAT)
            if not try_lock(self._descriptor):
                self._wait(self._descriptor)
            self._look_at, self._idle_looks = 0.0, 0
            if not is_deleted(self._descriptor):
                return
            self.close()  # whoever comes next locks a new file, so we must too

    def __exit__(self, *_: object) -> None:
        if self._descriptor is not None:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _wait(self, descriptor: int) -> None:
        self._refuse_stuck_holder()
        if self._timeout is not None:
            self._queue(descriptor, self._timeout)
            return
        pause = 0.0001  # a thread cannot be woken from a blocking flock, so it tries again and again
        while not try_lock(descriptor):
            time.sleep(pause := min(2 * pause, 0.005))
            self._refuse_stuck_holder()

    def _queue(self, descriptor: int, timeout: float) -> None:
        def give_up(_number: int, _frame: FrameType | None) -> None:
            raise StoreBusy(f"another process has held {self._path} for over {timeout:g}s")

        signal.signal(signal.SIGALRM, give_up)
        try:
            signal.setitimer(signal.ITIMER_REAL, timeout)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        except StoreBusy:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # the alarm may have come just after the lock
            raise

    def _refuse_stuck_holder(self) -> None:
        """Looks once a second, for as long as this process fails to get the lock."""
        now = time.monotonic()
        if not self._look_at:
            self._holder, self._look_at = Holder(0), now + _LOOK_EVERY
        elif now >= self._look_at:
            before, self._holder = self._holder, holder_of(self._path)
            self._idle_looks = self._idle_looks + 1 if self._holder.pid and self._holder == before else 0
            self._look_at = now + _LOOK_EVERY
        if self._idle_looks >= (1 if self._holder.suspended else _IDLE_LOOKS):
            raise StoreHeld(self._holder.complaint(self._path))


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def holder_of(path: str) -> Holder:
    """Who has the flock on a file. /proc/locks names a device that `stat` may not, so the inode is checked again."""
    with suppress(OSError), open("/proc/locks") as locks:
        file = os.stat(path)
        for _, kind, _, _, pid, place, *_ in map(str.split, locks):
            if kind == "FLOCK" and place.endswith(f":{file.st_ino}") and _has_open(pid, file):
                with open(f"/proc/{pid}/stat", errors="replace") as stat:
                    name, _, rest = stat.read().partition("(")[2].rpartition(")")
                state, *fields = rest.split()
                return Holder(int(pid), name, state in "Tt", int(fields[10]) + int(fields[11]))
    return Holder(0)


def _has_open(pid: str, file: os.stat_result) -> bool:
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):
                if os.path.samestat(descriptor.stat(), file):
                    return True
    return False
