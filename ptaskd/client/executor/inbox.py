"""What other threads hand to an executor's background thread, and the descriptor with which they wake it."""

import os
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from ptaskd.client.executor.buffer import SubmitBuffer
from ptaskd.client.executor.future import TaskFuture

Futures = list[TaskFuture[Any]]


class Cancellation(NamedTuple):
    futures: Futures | None
    """None stands for all that wait."""
    withdrawn: Future[Futures]
    """The answer: those whose calls will never start."""


class Inbox:
    """Whoever adds something holds `lock`, and first checks that the inbox is not closed."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """It is reentrant, since the garbage collector may shut an executor down at any moment."""
        self.calls = SubmitBuffer()
        self.cancellations: deque[Cancellation] = deque()
        self.followed: deque[TaskFuture[Any]] = deque()
        """Futures whose tasks were submitted elsewhere."""
        self.is_finishing = self.is_aborted = self.is_closed = False
        self.descriptor = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def wake(self) -> None:
        if not self.is_closed:
            os.eventfd_write(self.descriptor, 1)

    def clear_wakeups(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self.descriptor)

    def futures(self) -> Futures:
        return [*self.followed, *(call.future for call in self.calls.peek())]

    def close(self) -> None:
        with self.lock:
            self.is_finishing = self.is_closed = True
            os.close(self.descriptor)

    def discard(self) -> None:
        """Release every thread that waits for something here."""
        self.followed.clear()
        self.calls.remove(len(self.calls))
        while self.cancellations:
            self.cancellations.popleft().withdrawn.set_result([])
