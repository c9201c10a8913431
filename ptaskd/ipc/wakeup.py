"""Wake-up pipes: private FIFOs through which any process wakes an idle worker, or the supervisor."""

import os
import select
from contextlib import suppress

from ptaskd.system.descriptors import is_readable
from ptaskd.system.files import is_deleted, open_private


class WakeupPipe:
    """A wake-up is only a hint that there may be work. Sending one never blocks, and it is lost if nobody listens."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None

    def install(self) -> None:
        with suppress(FileExistsError):
            os.mkfifo(self._path, 0o600)

    def fileno(self) -> int:
        if self._descriptor is None:
            self._descriptor = open_private(self._path, os.O_RDWR | os.O_NONBLOCK)
        return self._descriptor

    def wake(self, message: str = "") -> None:
        if self._descriptor is not None and is_deleted(self._descriptor):
            self.close()
        try:  # noqa: SIM105 (this runs in every transaction, and `suppress` is slow)
            os.write(self.fileno(), os.fsencode(message)[:1000] + b"\n" if message else b"\n")
        except (BlockingIOError, FileNotFoundError):
            pass

    def read(self) -> list[str]:
        """The message of each wake-up since the last call. Most are empty."""
        try:
            return os.fsdecode(os.read(self.fileno(), 1 << 16)).splitlines()
        except BlockingIOError:
            return []

    def has_unread(self) -> bool:
        """Whether a wake-up waits for its listener. This leaves it there."""
        with suppress(FileNotFoundError):
            return is_readable(self.fileno())
        return False

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class Broadcast:
    """A wake-up for any number of listeners, through one FIFO. A listener that is killed leaves nothing behind.

    Listeners never read the FIFO, but watch it with an edge-triggered epoll. A sender empties it and writes again.
    """

    def __init__(self, path: str) -> None:
        self._sending = WakeupPipe(path)
        self._listening = WakeupPipe(path)
        self._poller: select.epoll | None = None

    def send(self) -> None:
        with suppress(OSError):  # until someone has listened, there is no FIFO
            self._sending.read()
            self._sending.wake()

    def listen(self) -> int | None:
        """A descriptor that the next wake-up makes readable. None if one may have come since the last call."""
        if self._poller is not None and not is_deleted(self._listening.fileno()):
            return None if self._poller.poll(0) else self._poller.fileno()
        self.stop_listening()
        self._listening.install()
        descriptor, self._poller = self._listening.fileno(), select.epoll()
        self._poller.register(descriptor, select.EPOLLIN | select.EPOLLET)
        return None

    def stop_sending(self) -> None:
        self._sending.close()

    def stop_listening(self) -> None:
        if self._poller is not None:
            self._poller.close()
            self._poller = None
        self._listening.close()
