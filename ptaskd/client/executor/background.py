"""An executor's background thread. It alone uses the store: it submits the calls, cancels them and collects them.

However the thread ends, every future that it was given is done by then. Its waits are only for the store, never for
the caller's code, which runs in the callback thread.
"""

import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from ptaskd.client.executor import exiting
from ptaskd.client.executor.buffer import SubmitBuffer
from ptaskd.client.executor.callbacks import CallbackThread
from ptaskd.client.executor.collector import Collector
from ptaskd.client.executor.connection import Connection
from ptaskd.client.executor.future import TaskFuture
from ptaskd.client.executor.notices import Notice
from ptaskd.client.executor.pickling import Pickled
from ptaskd.client.executor.submitter import Submitter
from ptaskd.errors import CommitInDoubt, PtaskdError, StoreAway, StoreBusy

CANCEL_TIMEOUT = 10.0
"""A `cancel` that the store has not answered by then returns False."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
"""The end of a task wakes the thread. It looks for starts, and retries the store, more rarely as nothing happens."""

Futures = list[TaskFuture[Any]]


class _Cancellation(NamedTuple):
    futures: Futures | None
    """None stands for all."""
    withdrawn: Future[Futures]


class Background:
    def __init__(self, connection: Connection, submitter: Submitter | None) -> None:
        self._connection = connection
        self._submitter = submitter
        self._collector = Collector(connection)
        self._buffer = SubmitBuffer()
        self._cancellations: deque[_Cancellation] = deque()
        self._followed: deque[TaskFuture[Any]] = deque()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        """Nothing is handed to the thread once it has ended. Reentrant, since the garbage collector may call here."""
        self._is_finishing = self._is_aborted = self._has_ended = False
        self._error: BaseException | None = None
        self._pool_notice, self._store_notice = Notice(), Notice()
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._is_closed = threading.Event()
        self._callbacks = CallbackThread()
        self._thread = threading.Thread(target=self._run, name="ptaskd executor", daemon=True)
        exiting.active.add(self)
        self._callbacks.start()
        self._thread.start()

    # For any thread

    def is_inherited(self) -> bool:
        return os.getpid() != self._pid

    def is_open(self) -> bool:
        return not (self._is_finishing or self._has_ended or self.is_inherited())

    def check_open(self) -> None:
        if cause := self._error or self._collector.initializer_error:
            from ptaskd.client.executor.broken import broken_by

            raise broken_by(cause)
        if exiting.has_begun:
            raise RuntimeError("cannot schedule new futures after interpreter shutdown")
        if self._is_finishing:
            raise RuntimeError("cannot schedule new futures after shutdown")
        self._refuse_inherited()

    def submit(self, future: TaskFuture[Any], pickled: Pickled) -> None:
        if not self._is_own_thread():
            self._buffer.wait_for_room()
        with self._lock:
            self.check_open()
            if self._buffer.add(future, pickled):
                self._wake()

    def follow(self, future: TaskFuture[Any]) -> None:
        with self._lock:
            self.check_open()
            self._followed.append(future)
            self._wake()

    def flush(self) -> None:
        """Wait until each call that was submitted so far is stored, or has failed."""
        self._refuse_inherited()
        self._buffer.wait_until_stored()

    def cancel(self, futures: Futures | None) -> None:
        """Cancel those that have not started. Their callbacks run in this thread, as in the standard library."""
        if futures == [] or self.is_inherited() or sys.is_finalizing():
            return
        withdrawn: Future[Futures] = Future()
        with self._lock:
            if self._has_ended:
                return
            self._cancellations.append(_Cancellation(futures, withdrawn))
            self._wake()
        try:
            with suppress(TimeoutError):
                withdrawn.result(0 if self._is_own_thread() else CANCEL_TIMEOUT)
        finally:
            withdrawn.add_done_callback(_mark_cancelled)

    def run_callback(self, callback: Callable[[Any], object], future: object) -> None:
        if self._is_own_thread():
            self._callbacks.call(callback, future)
        else:
            callback(future)

    def finish(self) -> None:
        """Take no more calls, and end once all futures are done."""
        if not self.is_inherited():
            with self._lock:
                self._is_finishing = True
                self._wake()

    def wait(self) -> None:
        """Wait for the end that `finish` has asked for."""
        if not self._is_own_thread():
            self._is_closed.wait()  # unlike `join`, this can be repeated after Ctrl-C
            self._thread.join()
            self._callbacks.wait()

    def abort(self) -> None:
        """End a private pool at once, with its calls. A running pool's calls go on."""
        self._is_aborted = self._connection.private is not None
        self.finish()
        if self._is_aborted and not self.is_inherited():
            self._is_closed.wait()

    def leave(self) -> None:
        """The interpreter exits. The calls of a running pool go on without it."""
        self.finish()
        if self._connection.private or self._is_closed.is_set():
            self.wait()
        else:
            self.flush()

    def _is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def _refuse_inherited(self) -> None:
        if self.is_inherited():
            raise RuntimeError("this Executor belongs to the parent process; make a new one after a fork")

    def _wake(self) -> None:
        if not self._has_ended:
            os.eventfd_write(self._wakeup, 1)

    # The thread itself

    def _run(self) -> None:
        error = None
        try:
            self._serve()
        except BaseException as raised:
            error = raised
        try:
            self._end(error)
            self._connection.close(stop=error is not None)
        finally:
            self._callbacks.finish(lambda: exiting.active.discard(self))
            self._is_closed.set()

    def _serve(self) -> None:
        active_at = time.monotonic()
        while not self._is_aborted:
            with suppress(BlockingIOError):
                os.eventfd_read(self._wakeup)
            is_finishing, open_before = self._is_finishing, len(self._collector.futures)
            pause = min(max((time.monotonic() - active_at) / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            try:
                has_more = self._step()
                if is_finishing and self._is_idle():
                    return
                if has_more or len(self._collector.futures) != open_before:
                    active_at, pause = time.monotonic(), _SHORTEST_PAUSE
                if not has_more:
                    self._sleep(pause, is_stalled=time.monotonic() > active_at + _LONGEST_PAUSE)
                self._store_notice.withdraw()
            except (StoreAway, StoreBusy) as error:
                if is_finishing and self._is_idle():
                    return
                self._store_notice.give(f"{error}; the futures wait for the store")
                self._poll(pause)
        raise PtaskdError("the Executor's pool was stopped by Ctrl-C")

    def _is_idle(self) -> bool:
        return not (self._buffer or self._followed or self._collector.futures)

    def _step(self) -> bool:
        """Returns whether there is more to do at once."""
        self._connection.open()
        while self._cancellations:
            self._cancel(self._cancellations.popleft())
        if self._buffer:
            self._store_calls()
        self._adopt_followed()
        private = self._connection.private
        pool_error = private.error if private else None
        has_more = self._collector.collect()
        if pool_error and not has_more:  # what had ended before the pool died has now been collected
            raise pool_error
        return has_more or bool(self._buffer) or bool(private and private.error)

    def _store_calls(self) -> None:
        assert self._submitter is not None
        buffered = self._buffer.peek()
        calls = [call for call in buffered if not call.future._is_withdrawn]
        try:
            tasks = self._submitter.submit([call.pickled for call in calls]) if calls else []
        except (PtaskdError, OSError) as error:
            if isinstance(error, StoreAway | StoreBusy) and not isinstance(error, CommitInDoubt):
                raise
            for call in calls:
                call.future.set_exception(error.with_traceback(None))
        else:
            for task, call in zip(tasks, calls, strict=True):
                call.future._task = task
                self._collector.futures[task] = call.future
        self._buffer.remove(len(buffered))

    def _adopt_followed(self) -> None:
        while self._followed:
            self._collector.adopt(self._followed[0])
            self._followed.popleft()

    def _cancel(self, cancellation: _Cancellation) -> None:
        futures = self._open_futures() if cancellation.futures is None else cancellation.futures
        for future in futures:
            if future._task is None and not future.done():
                future._is_withdrawn = True
        try:
            self._adopt_followed()
            self._collector.withdraw(futures)
        finally:
            cancellation.withdrawn.set_result([future for future in futures if future._is_withdrawn])

    def _open_futures(self) -> Futures:
        return [*self._collector.futures.values(), *self._followed, *(call.future for call in self._buffer.peek())]

    def _sleep(self, pause: float, is_stalled: bool) -> None:
        session, private = self._connection.session, self._connection.private
        descriptors = (self._wakeup, *(private.descriptors if private else ()))
        if not self._collector.futures:
            self._poll(None, *descriptors)
            return
        if is_stalled and not private:
            if session.is_up():
                self._pool_notice.withdraw()
            else:
                where = session.paths.directory
                self._pool_notice.give(f"the pool in {where} is not running; the futures wait for 'ptaskd start'")
        self._connection.watcher.wait(pause, *descriptors)

    def _poll(self, timeout: float | None, *descriptors: int) -> None:
        poller = select.poll()
        for descriptor in (self._wakeup, *descriptors):
            poller.register(descriptor, select.POLLIN)
        poller.poll(None if timeout is None else 1000 * timeout)

    def _end(self, error: BaseException | None) -> None:
        with self._lock:
            self._error = None if self._is_aborted else error
            self._is_finishing = self._has_ended = True
            os.close(self._wakeup)
        if error is not None:
            from ptaskd.client.executor.broken import broken_by

            for future in self._open_futures():
                if not (future.done() or future._is_withdrawn):
                    future.set_exception(broken_by(error))
        self._collector.futures.clear()
        self._followed.clear()
        self._buffer.remove(len(self._buffer))
        while self._cancellations:
            self._cancellations.popleft().withdrawn.set_result([])


def _mark_cancelled(withdrawn: Future[Futures]) -> None:
    for future in withdrawn.result():
        future._mark_cancelled()
