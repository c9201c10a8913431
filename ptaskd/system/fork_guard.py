"""Making a fork wait for what other threads are doing, without making those threads wait for each other."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from weakref import WeakSet


class ForkGuard:
    """Each thread has a lock of its own, and a fork takes them all. `before_fork` runs once it has them."""

    def __init__(self, before_fork: Callable[[], None]) -> None:
        self._before_fork = before_fork
        self._thread = threading.local()
        self._locks: WeakSet[threading.RLock] = WeakSet()
        self._locks_guard = threading.RLock()
        self._taken: list[threading.RLock] = []
        os.register_at_fork(before=self._take_all, after_in_parent=self._release_all, after_in_child=self._release_all)

    def held_off(self) -> AbstractContextManager[object]:
        """No other thread forks during this block. Such blocks may be nested."""
        lock: threading.RLock | None = getattr(self._thread, "lock", None)
        if lock is None:
            with self._locks_guard:
                self._locks.add(lock := threading.RLock())
                self._thread.lock = lock
        return lock

    def _take_all(self) -> None:
        self._locks_guard.acquire()
        for lock in list(self._locks):
            lock.acquire()
            self._taken.append(lock)
        self._before_fork()

    def _release_all(self) -> None:
        while self._taken:
            self._taken.pop().release()
        self._locks_guard.release()
