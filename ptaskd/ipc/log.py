"""The pool's own log: every process appends one line for each event, and the supervisor rotates the file."""

import os
import time
from contextlib import suppress

from ptaskd.errors import with_real_paths
from ptaskd.model.escaping import printable
from ptaskd.system.files import open_private

ERROR, WARNING, INFO, DEBUG = 3, 4, 6, 7
MAX_SIZE = 8 << 20
_MOST_UNWRITTEN = 1 << 16


class Log:
    """With `echo`, lines also go to stderr; there they carry priorities if stderr is the journal.

    A log that cannot be written stops nothing. Warnings wait in memory until there is room.
    """

    def __init__(self, path: str, echo: bool = False) -> None:
        self._path = path
        self._echo = echo
        self._journal = echo and os.environ.get("JOURNAL_STREAM") == "{0.st_dev}:{0.st_ino}".format(os.fstat(2))
        self._file: int | None = None
        self._second = 0
        self._stamp = ""
        self._unwritten = b""
        self._deferred: list[str] = []

    def defer(self, message: str) -> None:
        """A plain line of level DEBUG that waits for the next `write` or `flush`, so that short tasks share one."""
        self._deferred.append(message)

    def flush(self) -> None:
        if self._deferred:
            messages, self._deferred = self._deferred, []
            self._write_lines(messages, DEBUG)

    def write(self, message: str, level: int = INFO) -> None:
        self.flush()
        self._write_lines([printable(with_real_paths(message))], level)

    def _write_lines(self, messages: list[str], level: int) -> None:
        if (second := int(time.time())) != self._second:
            self._second, self._stamp = second, time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))
            self.close()  # so that every process follows a rotation within a second
        lines = _join(f"{self._stamp} ", messages)
        if self._echo:
            with suppress(OSError):
                os.write(2, _join(f"<{level}>", messages) if self._journal else lines)
        pending = self._unwritten + lines
        try:
            if self._file is None:
                self._file = open_private(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            self._unwritten = pending[os.write(self._file, pending) :]
        except OSError:
            if level <= WARNING and len(pending) < _MOST_UNWRITTEN:
                self._unwritten = pending

    def rotate(self) -> None:
        """Past MAX_SIZE the log becomes `ptaskd.log.1`, in place of the one before."""
        with suppress(OSError):
            if os.path.getsize(self._path) > MAX_SIZE:
                os.rename(self._path, f"{self._path}.1")
                self.close()
                self.write("the log goes on here; the lines before are in ptaskd.log.1")

    def after_fork(self) -> None:
        self._file, self._unwritten = None, b""

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None


def _join(prefix: str, messages: list[str]) -> bytes:
    return (prefix + f"\n{prefix}".join(messages) + "\n").encode()
