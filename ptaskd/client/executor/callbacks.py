"""The thread that runs the callbacks of futures. Another one sets the results, so a callback may wait for one."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

_LOG = logging.getLogger("concurrent.futures")


class CallbackThread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="ptaskd callbacks", daemon=True)
        self._pending: SimpleQueue[tuple[Callable[[Any], object], object] | None] = SimpleQueue()
        self._has_ended = threading.Event()

    def call(self, callback: Callable[[Any], object], future: object) -> None:
        self._pending.put((callback, future))

    def finish(self) -> None:
        """End the thread after the callbacks that are pending."""
        self._pending.put(None)

    def wait(self) -> None:
        if threading.current_thread() is not self:
            self._has_ended.wait()  # unlike `join`, this can be repeated after Ctrl-C
            self.join()

    def run(self) -> None:
        while self._run_next():
            pass
        self._has_ended.set()

    def _run_next(self) -> bool:
        if (pending := self._pending.get()) is None:
            return False
        callback, future = pending
        try:
            callback(future)
        except BaseException:
            _LOG.exception("exception calling callback for %r", future)
        return True
