"""The work of an executor's background thread. It submits the calls, cancels them and collects them, all in bulk.

There is no timer: the calls that arrive during one transaction go into the next. However the loop ends, no future
that it was given stays open.
"""

import logging
import select
import time
from contextlib import suppress

from ptaskd.client.executor.collector import Collector
from ptaskd.client.executor.connection import Connection
from ptaskd.client.executor.inbox import Cancellation, Futures, Inbox
from ptaskd.client.executor.submitter import Submitter
from ptaskd.errors import CommitInDoubt, PtaskdError, StoreAway, StoreBusy, StoreError

_LOG = logging.getLogger("ptaskd")
_RETRY_EVERY = 0.25
_CHECK_POOL_EVERY = 0.5
_DISCONNECT_AFTER = 2.0
"""An idle executor stops listening, since a server keeps each notification until all listeners have it."""


class Loop:
    def __init__(self, inbox: Inbox, connection: Connection, submitter: Submitter | None) -> None:
        self._inbox = inbox
        self._connection = connection
        self._submitter = submitter
        self._collector = Collector(connection)
        self._error: BaseException | None = None
        self._check_pool_at = 0.0
        self._is_pool_stopped = self._is_store_away = False

    @property
    def error(self) -> BaseException | None:
        """Why no more calls can be made, if that is so."""
        return self._error or self._collector.initializer_error

    def run(self) -> None:
        try:
            self._serve()
        except BaseException as error:
            self._error = error
        self._inbox.close()
        if self._error:
            self._fail_open_futures(self._error)
        self._inbox.discard()
        self._connection.close(stop=self._error is not None)

    def _serve(self) -> None:
        inbox = self._inbox
        while True:
            inbox.clear_wakeups()
            if inbox.is_aborted:
                raise PtaskdError("the Executor's pool was stopped by Ctrl-C")
            if inbox.is_finishing and self.is_idle():
                return
            try:
                if not self._step():
                    self._sleep()
                self._is_store_away = False
            except (StoreAway, StoreBusy) as error:
                if not self._is_store_away:
                    _LOG.warning("ptaskd: %s; the futures wait for the store", error)
                self._is_store_away = True
                self._poll(_RETRY_EVERY)

    def is_idle(self) -> bool:
        return not (self._inbox.calls or self._inbox.followed or self._collector.futures)

    def _step(self) -> bool:
        """Returns whether there is more to do at once."""
        while self._inbox.cancellations and not self._inbox.is_aborted:
            self._cancel(self._inbox.cancellations.popleft())
        private = self._connection.private
        pool_error = private.error if private else None
        has_more = False
        if not self.is_idle():
            self._store_calls()
            self._adopt_followed()
            has_more = self._collector.collect()
        elif private:
            private.forward_output()
        if pool_error and not has_more:  # what had ended before the pool died has now been collected
            raise pool_error
        return has_more or bool(self._inbox.calls) or bool(private and private.error)

    def _store_calls(self) -> None:
        if not (self._submitter and self._inbox.calls):
            return
        self._connection.watch()
        buffered = self._inbox.calls.peek()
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
            with suppress(StoreError):
                self._warn_of_stopped_pool()
        self._inbox.calls.remove(len(buffered))

    def _adopt_followed(self) -> None:
        while self._inbox.followed:
            self._collector.adopt(self._inbox.followed[0])
            self._inbox.followed.popleft()

    def _cancel(self, cancellation: Cancellation) -> None:
        futures = self._waiting_futures() if cancellation.futures is None else cancellation.futures
        for future in futures:
            if future._task is None and not future.done():
                future._is_withdrawn = True
        try:
            with suppress(StoreError):  # then the calls go on, and `cancel` says so
                self._adopt_followed()
                self._collector.withdraw(futures)
        finally:
            cancellation.withdrawn.set_result([future for future in futures if future._is_withdrawn])

    def _sleep(self) -> None:
        private = self._connection.private
        descriptors = private.descriptors if private else ()
        if self._collector.futures:
            self._warn_of_stopped_pool()
            self._connection.watch().wait(None, self._inbox.descriptor, *descriptors)
        elif not (self._inbox.is_finishing or self._poll(_DISCONNECT_AFTER, *descriptors)):
            self._connection.disconnect()
            self._poll(None, *descriptors)

    def _warn_of_stopped_pool(self) -> None:
        if self._connection.private or time.monotonic() < self._check_pool_at:
            return
        self._check_pool_at = time.monotonic() + _CHECK_POOL_EVERY
        session = self._connection.session
        was_stopped, self._is_pool_stopped = self._is_pool_stopped, not session.is_up()
        if self._is_pool_stopped and not was_stopped:
            _LOG.warning(
                "ptaskd: the pool in %s is not running; calls wait for 'ptaskd start'", session.paths.directory
            )

    def _poll(self, timeout: float | None, *descriptors: int) -> bool:
        """Wait for a wake-up, or for one of `descriptors`. Returns False if the time ran out."""
        poller = select.poll()
        for descriptor in (self._inbox.descriptor, *descriptors):
            poller.register(descriptor, select.POLLIN)
        return bool(poller.poll(None if timeout is None else 1000 * timeout))

    def _open_futures(self) -> Futures:
        return [*self._collector.futures.values(), *self._inbox.futures()]

    def _waiting_futures(self) -> Futures:
        """As in ProcessPoolExecutor, a call for which a worker is free does not wait, even while the pool starts."""
        private = self._connection.private
        futures = [future for future in self._open_futures() if not future._is_withdrawn]
        if private and self._submitter and self._submitter.needs_only_a_worker:
            return futures[private.workers :]
        return futures

    def _fail_open_futures(self, cause: BaseException) -> None:
        from ptaskd.client.executor.broken import broken_by

        for future in self._open_futures():
            if not (future.done() or future._is_withdrawn):
                future.set_exception(broken_by(cause))
        self._collector.futures.clear()
