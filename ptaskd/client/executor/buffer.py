"""The calls that have been submitted to an executor, and are not tasks yet."""

import threading
from collections import deque
from typing import Any, NamedTuple

from ptaskd.client.executor.future import TaskFuture
from ptaskd.client.executor.pickling import Payload, Pickled

MAX_CALLS = 1000
MAX_BYTES = 32 << 20


class BufferedCall(NamedTuple):
    future: TaskFuture[Any]
    pickled: Pickled
    size: int


class SubmitBuffer:
    """Any thread adds calls, and the background thread removes them once they are stored.

    A call counts until then. So a loop of submits soon waits, and leaves the GIL to the thread that holds the store's
    lock, which would otherwise get it only every few milliseconds.
    """

    def __init__(self) -> None:
        self._calls: deque[BufferedCall] = deque()
        self._lock = threading.RLock()
        self._shrunk = threading.Condition(self._lock)
        self._bytes = 0
        self._removed = 0

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, future: TaskFuture[Any], pickled: Pickled) -> bool:
        """Returns whether it is the only call."""
        size = len(pickled.arguments.content if isinstance(pickled.arguments, Payload) else pickled.arguments)
        with self._lock:
            if not self._calls or self._calls[-1].pickled.function is not pickled.function:
                size += len(pickled.function.content)
            self._bytes += size
            self._calls.append(BufferedCall(future, pickled, size))
            return len(self._calls) == 1

    def peek(self) -> list[BufferedCall]:
        with self._lock:
            return list(self._calls)

    def remove(self, count: int) -> None:
        """Remove the oldest calls."""
        with self._lock:
            for _ in range(count):
                self._bytes -= self._calls.popleft().size
            self._removed += count
            self._shrunk.notify_all()

    def is_full(self) -> bool:
        return len(self._calls) >= MAX_CALLS or self._bytes >= MAX_BYTES

    def wait_until_stored(self) -> None:
        """Wait for the calls that are in the buffer now."""
        with self._lock:
            goal = self._removed + len(self._calls)
            self._shrunk.wait_for(lambda: self._removed >= goal)
