"""How the workers of an Executor's private pool send it what its calls print, as they print it."""

import os
import select
from contextlib import suppress

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.execution.capture import Capture
from ptaskd.execution.launcher import Launcher
from ptaskd.ipc import private_channel as channel

_MILLISECONDS_TO_WAIT = 20


class ForwardingLauncher(Launcher):
    """Unless the record is `temporary`, output is also kept for `logs`."""

    is_private = True
    takes_input = False

    def __init__(self, paths: Paths, settings: Settings, temporary: bool) -> None:
        super().__init__(paths, settings)
        self._temporary = temporary

    def capture(self, directory: str, stream: str) -> Capture:
        return ForwardingCapture(directory, stream, keep=not self._temporary)


class ForwardingCapture(Capture):
    def __init__(self, directory: str, stream: str, keep: bool) -> None:
        super().__init__(directory, stream, None)
        self._keep = keep

    def write(self, data: bytes) -> None:
        if self._keep:
            super().write(data)
        kind, writer = channel.OUTPUT[self._stream], channel.WRITER.pack(os.getpid())
        with suppress(ConnectionError):  # the Executor has gone, and the pool is about to stop
            for start in range(0, len(data), channel.LONGEST_BODY):
                os.writev(channel.DESCRIPTOR, (kind, data[start : start + channel.LONGEST_BODY], writer))

    def is_full(self) -> bool:
        """A call prints no faster than the Executor reads. Its worker meanwhile goes on watching its timeout."""
        poller = select.poll()
        poller.register(channel.DESCRIPTOR, select.POLLOUT)
        return not poller.poll(_MILLISECONDS_TO_WAIT)
