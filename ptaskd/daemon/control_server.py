"""The supervisor's end of the control socket. A client that is slow to speak holds nobody up."""

import json
import select
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ptaskd.config.paths import Paths
from ptaskd.ipc import control

Unanswered = tuple[int, control.Message | None]
"""A connection's descriptor, and its request if that has been read."""


class Requests:
    def __init__(self, paths: Paths, poller: select.epoll, inherited: int | None) -> None:
        self._paths = paths
        self._poller = poller
        self._listener = socket.socket(fileno=inherited) if inherited else control.listen(paths)
        self._listener.setblocking(False)
        self._listener.set_inheritable(False)
        self._silent: dict[int, socket.socket] = {}
        self._put_off: list[tuple[socket.socket, control.Message]] = []
        poller.register(self._listener, select.EPOLLIN)

    def fileno(self) -> int:
        return self._listener.fileno()

    def listen_again(self) -> None:
        """Make a new socket in place of one whose file was deleted."""
        old, self._listener = self._listener, control.listen(self._paths)
        self._poller.unregister(old)
        old.close()
        self._poller.register(self._listener, select.EPOLLIN)

    def collect(self, readable: list[int]) -> Iterator[tuple[socket.socket, control.Message]]:
        """The requests that have come in, each with the connection to answer on."""
        again, self._put_off = self._put_off, []
        yield from again
        for descriptor in self._silent.keys() & readable:
            connection = self._silent.pop(descriptor)
            self._poller.unregister(connection)
            try:
                request = json.loads(connection.recv(4096, socket.MSG_DONTWAIT))
            except (OSError, ValueError):
                connection.close()
            else:
                yield connection, request
        if self.fileno() in readable:  # last, since it may reuse the number of a readable one that was closed
            with suppress(OSError):
                self._await_request(self._listener.accept()[0])

    def put_off(self, connection: socket.socket, request: control.Message) -> None:
        """The next `collect` yields this request again."""
        self._put_off.append((connection, request))

    def unanswered(self) -> list[Unanswered]:
        put_off = [(connection.fileno(), request) for connection, request in self._put_off]
        return [*put_off, *((descriptor, None) for descriptor in self._silent)]

    def adopt(self, unanswered: Iterable[Unanswered]) -> None:
        """Go on with the connections that were open before a reload."""
        for descriptor, request in unanswered:
            if request is None:
                self._await_request(socket.socket(fileno=descriptor))
            else:
                self.put_off(socket.socket(fileno=descriptor), request)

    def close(self) -> None:
        for each in (self._listener, *self._silent.values(), *(connection for connection, _ in self._put_off)):
            each.close()

    def _await_request(self, connection: socket.socket) -> None:
        self._silent[connection.fileno()] = connection
        self._poller.register(connection, select.EPOLLIN)
