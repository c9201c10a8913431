"""An error that repeats, such as a full disk, is logged once when it begins and once when it is over."""

import time

from ptaskd.ipc.log import ERROR, WARNING, Log

_OVER_AFTER = 2.0


class RepeatedErrors:
    """Callers report every failure. The error counts as over when none has been reported for two seconds."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._reported_at = self._current_reported_at = 0.0
        self.current: str | None = None
        """The message of the error that is going on. Another takes its place only once it is no longer reported."""

    def report(self, message: str) -> None:
        self._reported_at = time.monotonic()
        if self.current is None:
            self._log.write(f"{message}; the pool keeps what it has accepted, and keeps trying", ERROR)
        elif message != self.current:
            if self._reported_at < self._current_reported_at + _OVER_AFTER:
                return
            self._log.write(f"the trouble goes on, with another cause: {message}", ERROR)
        self.current, self._current_reported_at = message, self._reported_at

    def expire(self) -> float | None:
        """Forget an error that is over. Returns the seconds until the current one may be over."""
        if self.current is None:
            return None
        if (left := self._reported_at + _OVER_AFTER - time.monotonic()) > 0:
            return left
        self.current = None
        self._log.write("the trouble is over, and the pool goes on", WARNING)
        return None
