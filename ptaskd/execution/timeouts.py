"""When an attempt has run out of time. Times are monotonic."""

from math import inf

from ptaskd.model.units import show_duration

IMPORT_LIMIT = 600.0


class Timeouts:
    """The timeout and the idle timeout, or the limit of an import. All of them stand still during a suspension."""

    suspended_at: float | None = None

    def __init__(self, timeout: float | None, idle_timeout: float | None, now: float, importing: bool) -> None:
        self.timeout = timeout
        self._idle_timeout = idle_timeout
        self._importing = importing
        self._began_at = self.printed_at = now

    @property
    def due_at(self) -> float:
        if self.suspended_at is not None:
            return inf
        if self._importing:
            return self._began_at + IMPORT_LIMIT
        return min(self._began_at + (self.timeout or inf), self.printed_at + (self._idle_timeout or inf))

    def explain(self) -> str:
        """The error of an attempt that is past `due_at`."""
        if self._importing:
            return f"its import ran past the limit of {show_duration(IMPORT_LIMIT)}"
        if self.timeout and self.due_at == self._began_at + self.timeout:
            return f"it ran past its timeout of {show_duration(self.timeout)}"
        return f"it printed nothing for its idle timeout of {show_duration(self._idle_timeout or 0)}"

    def end_import(self, now: float) -> None:
        self._importing, self._began_at, self.printed_at = False, now, now

    def unsuspend(self, now: float) -> None:
        if self.suspended_at is not None:
            pause, self.suspended_at = now - self.suspended_at, None
            self._began_at += pause
            self.printed_at = min(now, self.printed_at + pause)
