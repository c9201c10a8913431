"""File locks. Processes wait for one in the kernel, which releases it when its holder dies."""

import fcntl
import os
import signal
import time
from contextlib import ExitStack, suppress
from types import FrameType
from typing import NamedTuple
from weakref import WeakSet

from ptaskd.errors import StoreBusy, StoreHeld
from ptaskd.system.files import is_deleted, open_private
from ptaskd.system.process_state import read_state

_CHECK_INTERVAL = 1.0
_IDLE_CHECKS = 10
"""A holder that has used no CPU in this many checks is stuck, even if it is not suspended."""


class Holder(NamedTuple):
    """The process that has a lock. Its `pid` is 0 if it cannot be seen from here."""

    pid: int
    name: str = ""
    suspended: bool = False
    cpu_ticks: int = 0

    def describe(self, path: str) -> str:
        if self.suspended:
            return (
                f"process {self.pid} ({self.name}) is suspended while it holds {path}, so the pool stands still; "
                f"run 'kill -CONT {self.pid}', or end it"
            )
        return f"process {self.pid} ({self.name}) holds {path} and does nothing, so the pool stands still; end it"


class Flock:
    """A blocking flock. Each process opens its own descriptor, since a fork would share the lock.

    A wait lasts as long as the holder is at work, and raises StoreHeld if the holder is stuck. With a `timeout`,
    it also raises StoreBusy after that many seconds. Only a main thread may give a `timeout`.
    """

    def __init__(self, path: str, timeout: float | None = None) -> None:
        self._path = path
        self._timeout = timeout
        self._descriptor: int | None = None
        self._holder = Holder(0)
        self._check_at = 0.0
        self._idle_checks = 0
        _FLOCKS.add(self)

    def __enter__(self) -> None:
        while True:
            if self._descriptor is None:
                self._descriptor = open_private(self._path, os.O_RDWR | os.O_CREAT)
            if not try_lock(self._descriptor):
                self._wait(self._descriptor)
            self._check_at, self._idle_checks = 0.0, 0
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
            self._block(descriptor, self._timeout)
            return
        pause = 0.0001  # a thread cannot be woken from a blocking flock, so it tries again and again
        while not try_lock(descriptor):
            time.sleep(pause := min(2 * pause, 0.005))
            self._refuse_stuck_holder()

    def _block(self, descriptor: int, timeout: float) -> None:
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
        """Check on the holder once a second, for as long as this process fails to get the lock."""
        now = time.monotonic()
        if not self._check_at:
            self._holder, self._check_at = Holder(0), now + _CHECK_INTERVAL
        elif now >= self._check_at:
            before, self._holder = self._holder, holder_of(self._path)
            self._idle_checks = self._idle_checks + 1 if self._holder.pid and self._holder == before else 0
            self._check_at = now + _CHECK_INTERVAL
        if self._idle_checks >= (1 if self._holder.suspended else _IDLE_CHECKS):
            raise StoreHeld(self._holder.describe(self._path))


_FLOCKS: WeakSet[Flock] = WeakSet()


def _close_inherited() -> None:
    """A child's copy of a descriptor would keep the lock for good, if the parent were killed while it held it."""
    for flock in list(_FLOCKS):
        with suppress(OSError):
            flock.close()


os.register_at_fork(after_in_child=_close_inherited)


def acquire(path: str, timeout: float) -> ExitStack:
    """Take a lock whose holder may well be idle. Closing the result releases it. Raises TimeoutError."""
    deadline = time.monotonic() + timeout
    while True:
        with ExitStack() as held:
            held.callback(os.close, descriptor := open_private(path, os.O_RDWR | os.O_CREAT))
            if try_lock(descriptor) and not is_deleted(descriptor):
                held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                return held.pop_all()
        if time.monotonic() >= deadline:
            raise TimeoutError(f"another process holds {path}")
        time.sleep(0.01)


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def has_shared_holder(directory: str) -> bool:
    """Whether a process has a shared flock on a directory. The brief exclusive lock of another probe does not count."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            return try_lock(descriptor, fcntl.LOCK_SH) and not try_lock(descriptor, fcntl.LOCK_EX)
        finally:
            os.close(descriptor)
    return False


def holder_of(path: str) -> Holder:
    """The process that has the flock on a file.

    /proc/locks may name another device than `stat` does. So we match the inode, and check that the file is open there.
    """
    with suppress(OSError), open("/proc/locks") as locks:
        file = os.stat(path)
        for _, kind, _, _, pid, place, *_ in map(str.split, locks):
            if kind == "FLOCK" and place.endswith(f":{file.st_ino}") and _has_open(pid, file):
                name, state, cpu_ticks = read_state(int(pid))
                return Holder(int(pid), name, state in "Tt", cpu_ticks)
    return Holder(0)


def _has_open(pid: str, file: os.stat_result) -> bool:
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):
                if os.path.samestat(descriptor.stat(), file):
                    return True
    return False
