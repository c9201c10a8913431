"""An executor's two threads, as all other threads use them. One runs the `Loop`, and the other the callbacks."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from ptaskd.client.executor import exiting
from ptaskd.client.executor.callbacks import CallbackThread
from ptaskd.client.executor.connection import Connection
from ptaskd.client.executor.future import TaskFuture
from ptaskd.client.executor.inbox import Cancellation, Futures, Inbox
from ptaskd.client.executor.loop import Loop
from ptaskd.client.executor.pickling import Pickled
from ptaskd.client.executor.submitter import Submitter

CANCEL_TIMEOUT = 10.0
"""A `cancel` that the store has not answered by then returns False."""
_ABANDONED_AT_ONCE = 5000


class Background:
    """The loop's own thread can get here too, from a finalizer or while it unpickles. It must never wait for itself."""

    def __init__(self, connection: Connection, submitter: Submitter | None) -> None:
        self._is_private = connection.private is not None
        self._printer = connection.private.printer if connection.private else None
        self._pid = os.getpid()
        self._inbox = Inbox()
        self._loop = Loop(self._inbox, connection, submitter)
        self._has_ended = threading.Event()
        self._callbacks = CallbackThread()
        self._thread = threading.Thread(target=self._run, name="ptaskd executor", daemon=True)
        self._callbacks.start()
        try:
            self._thread.start()
        except RuntimeError:
            self._callbacks.finish()
            self._inbox.close()
            raise
        exiting.active.add(self)

    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that has the threads."""
        return os.getpid() != self._pid

    def is_open(self) -> bool:
        return not (self._inbox.is_finishing or self.is_inherited())

    def check_open(self) -> None:
        self._refuse_inherited()
        if cause := self._loop.error:
            from ptaskd.client.executor.broken import broken_by

            raise broken_by(cause)
        if exiting.has_begun:
            raise RuntimeError("cannot schedule new futures after interpreter shutdown")
        if self._inbox.is_finishing:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def submit(self, future: TaskFuture[Any], pickled: Pickled) -> None:
        inbox = self._inbox
        if self._printer:
            self._printer.take_context()
        if inbox.calls.is_full() and not self._is_own_thread():
            self.flush()
        with inbox.lock:
            self.check_open()
            if inbox.calls.add(future, pickled):
                inbox.wake()

    def follow(self, future: TaskFuture[Any]) -> None:
        with self._inbox.lock:
            self.check_open()
            self._inbox.followed.append(future)
            self._inbox.wake()

    def flush(self) -> None:
        """Wait until each call that was submitted so far is stored, or has failed."""
        self._refuse_inherited()
        self._inbox.calls.wait_until_stored()

    def cancel(self, futures: Futures | None) -> None:
        """Cancel those that have not started. Their callbacks run in this thread, as in the standard library."""
        withdrawn = self._request_cancellation(futures)
        try:
            with suppress(TimeoutError):
                withdrawn.result(0 if self._is_own_thread() else CANCEL_TIMEOUT)
        finally:
            withdrawn.add_done_callback(_mark_cancelled)

    def abandon(self, futures: Futures) -> None:
        """Ctrl-C has ended a wait for these. A private pool cancels them in parts, since `abort` may well follow."""
        if self._is_private:
            for start in range(0, len(futures), _ABANDONED_AT_ONCE):
                part = futures[start : start + _ABANDONED_AT_ONCE]
                self._request_cancellation(part).add_done_callback(_mark_cancelled)

    def run_callback(self, callback: Callable[[Any], object], future: object) -> None:
        if self._is_own_thread():
            self._callbacks.call(callback, future)
        else:
            callback(future)

    def finish(self) -> None:
        """Take no more calls, and end once all futures are done."""
        if not self.is_inherited():
            with self._inbox.lock:
                self._inbox.is_finishing = True
                self._inbox.wake()

    def wait(self) -> None:
        """Wait for the end that `finish` has asked for, and for the callbacks."""
        if not (self._is_own_thread() or self.is_inherited()):
            self._has_ended.wait()  # unlike `join`, this can be repeated after Ctrl-C
            self._thread.join()
            self._callbacks.wait()

    def abort(self) -> None:
        """End a private pool at once, with its calls. A running pool's calls go on."""
        self._inbox.is_aborted = self._is_private
        self.finish()
        if self._is_private and not self.is_inherited():
            self._has_ended.wait()

    def leave(self) -> None:
        """The interpreter exits. The calls of a running pool go on without it, once they are stored."""
        self.finish()
        if self._is_private or self._loop.is_idle():
            self.wait()
        else:
            self.flush()

    def _request_cancellation(self, futures: Futures | None) -> Future[Futures]:
        withdrawn: Future[Futures] = Future()
        if futures != [] and not (self.is_inherited() or sys.is_finalizing()):
            with self._inbox.lock:
                if not self._inbox.is_closed:
                    self._inbox.cancellations.append(Cancellation(futures, withdrawn))
                    self._inbox.wake()
                    return withdrawn
        withdrawn.set_result([])
        return withdrawn

    def _run(self) -> None:
        try:
            self._loop.run()
        finally:
            self._callbacks.call(exiting.active.discard, self)
            self._callbacks.finish()
            self._has_ended.set()

    def _is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def _refuse_inherited(self) -> None:
        if self.is_inherited():
            raise RuntimeError("this Executor belongs to the parent process; make a new one after a fork")


def _mark_cancelled(withdrawn: Future[Futures]) -> None:
    for future in withdrawn.result():
        future._mark_cancelled()
