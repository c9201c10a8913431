"""The sd_notify protocol: telling systemd how the pool is. Outside a unit it does nothing."""

import os
import socket
import time
from contextlib import suppress


class Notifier:
    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self.active = bool(address)
        ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        microseconds = os.environ.get("WATCHDOG_USEC", "")
        self._interval = int(microseconds) / 3e6 if self.active and ours and microseconds.isdigit() else None
        self._fed_at = 0.0

    def send(self, *assignments: str) -> None:
        if self.active:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
                sender.settimeout(1)
                sender.sendto("\n".join(assignments).encode(), self._address)

    def reloading(self) -> None:
        self.send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def feed_watchdog(self) -> float | None:
        """Returns the seconds until it must be called again."""
        if not self._interval:
            return None
        if (now := time.monotonic()) >= self._fed_at + self._interval:
            self._fed_at = now
            self.send("WATCHDOG=1")
        return self._fed_at + self._interval - now
