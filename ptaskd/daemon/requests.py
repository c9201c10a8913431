"""The supervisor's end of the control socket. A client that is slow to speak holds nobody up."""

import json
import select
import socket
from collections.abc import Iterator
from contextlib import suppress

from ptaskd import control
from ptaskd.paths import Paths


class Requests:
    def __init__(self, paths: Paths, poller: select.epoll, inherited: int | None) -> None:
        self._poller = poller
        self._listener = socket.socket(fileno=inherited) if inherited else control.listen(paths)
        self._listener.setblocking(False)
        self._listener.set_inheritable(False)
        self._silent: dict[int, socket.socket] = {}
        poller.register(self._listener, select.EPOLLIN)

    def fileno(self) -> int:
        return self._listener.fileno()

    def collect(self, readable: list[int]) -> Iterator[tuple[socket.socket, control.Message]]:
        """The requests that have come in, each with the connection to answer on."""
        if self.fileno() in readable:
            with suppress(OSError):
                connection, _ = self._listener.accept()
                self._silent[connection.fileno()] = connection
                self._poller.register(connection, select.EPOLLIN)
        for descriptor in self._silent.keys() & readable:
            connection = self._silent.pop(descriptor)
            self._poller.unregister(connection)
            try:
                request = json.loads(connection.recv(4096, socket.MSG_DONTWAIT))
            except (OSError, ValueError):
                connection.close()
            else:
                yield connection, request

    def close(self) -> None:
        for each in (self._listener, *self._silent.values()):
            each.close()
