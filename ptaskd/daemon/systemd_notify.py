"""The sd_notify protocol: telling systemd how the pool is. Outside a unit it does nothing."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

_STATUS_INTERVAL = 1.0
_STOP_EXTENSION_MICROSECONDS = 30_000_000


class Notifier:
    """A detached pool sends nothing, since a socket in its environment belongs to the service that started it."""

    def __init__(self, foreground: bool) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "") if foreground else ""
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self.active = bool(address)
        ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        microseconds = os.environ.get("WATCHDOG_USEC", "")
        self._interval = int(microseconds) / 3e6 if self.active and ours and microseconds.isdigit() else None
        self._fed_at = self._status_at = float("-inf")

    def send(self, *assignments: str) -> None:
        if self.active:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(1)
                sender.connect(self._address)  # or a full socket would count as writable
                sender.send("\n".join(assignments).encode())

    def send_reloading(self) -> None:
        self.send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def send_status(self, summary: Callable[[], str], stopping: bool) -> float | None:
        """Send the status text, at most once a second, and keep asking for time while the pool stops.

        Returns the seconds until it must be called again.
        """
        if not self.active:
            return None
        if (left := self._status_at - time.monotonic()) > 0:
            return left
        assignments = [f"STATUS={summary()}"]
        if stopping:
            assignments.append(f"EXTEND_TIMEOUT_USEC={_STOP_EXTENSION_MICROSECONDS}")
        self.send(*assignments)
        self._status_at = time.monotonic() + _STATUS_INTERVAL
        return _STATUS_INTERVAL if stopping else None

    def feed_watchdog(self) -> float | None:
        """Returns the seconds until it must be called again."""
        if not self._interval:
            return None
        if (now := time.monotonic()) >= self._fed_at + self._interval:
            self._fed_at = now
            self.send("WATCHDOG=1")
        return self._fed_at + self._interval - now
