"""The pool's own log: every process appends one line for each event, and the supervisor rotates the file."""

import io
import json
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress

from ptaskd.errors import with_real_paths
from ptaskd.model.escaping import printable
from ptaskd.model.units import show_time
from ptaskd.system.files import open_private

ERROR, WARNING, INFO, DEBUG = 3, 4, 6, 7
MAX_SIZE = 8 << 20
_MOST_UNWRITTEN = 1 << 16
_LONGEST_JSON_MESSAGE = 3600
"""A character takes up to 12 bytes in JSON, and the journal splits a line at 48 KiB."""
_LEVEL_NAMES = {ERROR: "error", WARNING: "warning", INFO: "info", DEBUG: "debug"}

Fields = Mapping[str, object]
"""Further keys of a line in JSON. The message must say the same, since a line of text has only that."""
_NO_FIELDS: Fields = {}


class Log:
    """With `echo`, lines also go to stderr; there they carry priorities if stderr is the journal.

    A log that cannot be written stops nothing. Warnings wait in memory until there is room.
    Without a `log_format`, each message takes the one that the pool last started or reloaded with.
    """

    def __init__(self, path: str, echo: bool = False, log_format: str | None = None) -> None:
        self._path = path
        self.echo = echo
        self._journal = echo and os.environ.get("JOURNAL_STREAM") == "{0.st_dev}:{0.st_ino}".format(os.fstat(2))
        self._is_json = log_format == "json"
        self._follows_pool = log_format is None
        self._launch_version = (0, 0)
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

    def write(self, message: str, level: int = INFO, fields: Fields = _NO_FIELDS, to_file: bool = True) -> None:
        if self._follows_pool:
            self._read_format()
        self.flush()
        self._write_lines([printable(with_real_paths(message))], level, fields, to_file)

    def rotate(self) -> None:
        """Past MAX_SIZE the log becomes `ptaskd.log.1`, in place of the one before."""
        with suppress(OSError):
            if os.path.getsize(self._path) > MAX_SIZE:
                os.rename(self._path, f"{self._path}.1")
                self.close()
                self.write("the log goes on here; the lines before are in ptaskd.log.1")

    def take_over_stderr(self) -> None:
        """Where stderr carries JSON lines, whatever else Python prints there becomes such a line too."""
        if self.echo and self._is_json:
            import traceback

            sys.stderr = _Stderr(self)
            sys.excepthook = lambda _type, error, _traceback: self.write(
                "".join(traceback.format_exception(error)), ERROR, to_file=False
            )

    def after_fork(self) -> None:
        """A worker may finish its task long after a reload has changed the format."""
        self._file, self._unwritten, self._follows_pool = None, b"", True

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _read_format(self) -> None:
        path = os.path.join(os.path.dirname(self._path), "launch.json")
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # a damaged file changes nothing
            status = os.stat(path)
            if (version := (status.st_ino, status.st_mtime_ns)) != self._launch_version:
                with open(path, "rb", opener=open_private) as file:
                    self._is_json = json.load(file)["file"].get("log_format") == "json"
                self._launch_version = version

    def _write_lines(self, messages: list[str], level: int, fields: Fields = _NO_FIELDS, to_file: bool = True) -> None:
        if (second := int(now := time.time())) != self._second:
            self._second, self._stamp = second, show_time(second)
            self.close()  # so that every process follows a rotation within a second
        if self._is_json:
            messages = _as_json(messages, now, level, fields)
        lines = _join("" if self._is_json else f"{self._stamp} ", messages)
        if self.echo:
            with suppress(OSError):
                os.write(2, _join(f"<{level}>", messages) if self._journal else lines)
        if to_file:
            self._append(lines, level)

    def _append(self, lines: bytes, level: int) -> None:
        pending = self._unwritten + lines
        try:
            if self._file is None:
                self._file = open_private(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            self._unwritten = pending[os.write(self._file, pending) :]
        except OSError:
            if level <= WARNING and len(pending) < _MOST_UNWRITTEN:
                self._unwritten = pending


class _Stderr(io.TextIOBase):
    """Echoes each line that is printed to it as a warning."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._unfinished = ""

    def write(self, text: str) -> int:
        lines, _, self._unfinished = (self._unfinished + text).rpartition("\n")
        if lines:
            self._log.write(lines.removeprefix("ptaskd: "), WARNING, to_file=False)
        return len(text)


def _as_json(messages: list[str], now: float, level: int, fields: Fields) -> list[str]:
    stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(int(now))) + f".{int(now % 1 * 1000):03}Z"
    common = {"time": stamp, "level": _LEVEL_NAMES[level], "pid": os.getpid()}
    return [json.dumps({**common, "message": _shorten(message), **fields}) for message in messages]


def _shorten(message: str) -> str:
    half = _LONGEST_JSON_MESSAGE // 2
    return message if len(message) <= _LONGEST_JSON_MESSAGE else f"{message[:half]} ... {message[-half:]}"


def _join(prefix: str, messages: list[str]) -> bytes:
    return (prefix + f"\n{prefix}".join(messages) + "\n").encode()
