"""ErrorThrottle that lasts, such as a full disk: logged once when it begins, and once when it is over."""

import time

from ptaskd.ipc.log import ERROR, WARNING, Log

_OVER_AFTER = 2.0


class ErrorThrottle:
    """Whoever fails reports each try. When the reports stop, the trouble is over."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._reported_at = 0.0
        self.current: str | None = None

    def report(self, message: str) -> None:
        self._reported_at = time.monotonic()
        if self.current is None:
            self.current = message
            self._log.write(f"{message}; the pool keeps what it has accepted, and keeps trying", ERROR)

    def review(self) -> float | None:
        """Returns the seconds until the trouble may be over."""
        if self.current is None:
            return None
        if (left := self._reported_at + _OVER_AFTER - time.monotonic()) > 0:
            return left
        self.current = None
        self._log.write("the trouble is over, and the pool goes on", WARNING)
        return None
