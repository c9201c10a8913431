"""The future of a call: a `concurrent.futures.Future` that knows its task."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from ptaskd.client.executor.background import Background

T = TypeVar("T")


class TaskFuture(Future[T]):
    """Only the background thread starts it and sets its result. The future of a chunk gets a list of results."""

    def __init__(self, background: Background | None, is_chunk: bool = False, task: int | None = None) -> None:
        super().__init__()
        self._background = background
        """None for a future that is done from the start."""
        self._is_chunk = is_chunk
        self._task = task
        self._is_withdrawn = False
        """The call will never start. The thread that asked for that goes on to mark the future as cancelled."""
        self._is_notified = False

    @property
    def task_id(self) -> int:
        """The id of the call's task. This waits until the task is on disk, and raises if it never gets there."""
        if self._task is None and self._background and not self.done():
            self._background.flush()
        if self._task is None:
            if self._is_withdrawn:
                self._mark_cancelled()
            self.result(0)
        assert self._task is not None
        return self._task

    def cancel(self) -> bool:
        """Returns True only if the call never starts."""
        if self._background and not (self.running() or self.done()):
            self._background.cancel([self])
        return self.cancelled()

    def result(self, timeout: float | None = None) -> T:
        """In older Pythons the base class returns None for an exception that is false, such as one of length 0."""
        try:
            value = super().result(timeout)
            if self._exception is not None:
                raise self._exception
            return value
        finally:
            self = None  # type: ignore[assignment]  # the exception's traceback holds this frame

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        super().add_done_callback(partial(self._background.run_callback, fn) if self._background else fn)

    def _mark_running(self) -> None:
        if not self.running():
            self.set_running_or_notify_cancel()

    def _set_outcome(self, outcome: list[Any] | BaseException) -> None:
        if isinstance(outcome, BaseException):
            self.set_exception(outcome)
        else:
            value: Any = outcome if self._is_chunk or len(outcome) > 1 else outcome[0]
            self.set_result(value)

    def _mark_cancelled(self) -> None:
        """`wait` and `as_completed` learn of a cancellation only from the second step, which may be taken once."""
        super().cancel()
        with self._condition:
            was_notified, self._is_notified = self._is_notified, True
        if not was_notified:
            self.set_running_or_notify_cancel()
