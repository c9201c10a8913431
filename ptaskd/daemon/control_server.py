"""The supervisor's end of the control socket. A client that is slow to send its request blocks nobody."""

import json
import os
import select
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ptaskd.config.paths import Paths
from ptaskd.ipc import control

Unanswered = tuple[int, control.Message | None]
"""A connection's descriptor, and its request if that has been read."""


class ControlServer:
    def __init__(self, paths: Paths, poller: select.epoll, inherited: int | None) -> None:
        self._paths = paths
        self._poller = poller
        self._listener = socket.socket(fileno=inherited) if inherited else control.listen(paths)
        self._listener.setblocking(False)
        self._listener.set_inheritable(False)
        self._unread: dict[int, socket.socket] = {}
        self._deferred: list[tuple[socket.socket, control.Message]] = []
        poller.register(self._listener, select.EPOLLIN)

    def is_out_of_descriptors(self) -> bool:
        """Whether this process has no descriptor left with which to accept a connection."""
        try:
            os.close(os.dup(self.fileno()))
        except OSError:
            return True
        return False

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
        again, self._deferred = self._deferred, []
        yield from again
        for descriptor in self._unread.keys() & readable:
            connection = self._unread.pop(descriptor)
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

    def defer(self, connection: socket.socket, request: control.Message) -> None:
        """The next `collect` yields this request again."""
        self._deferred.append((connection, request))

    def unanswered(self) -> list[Unanswered]:
        deferred = [(connection.fileno(), request) for connection, request in self._deferred]
        return [*deferred, *((descriptor, None) for descriptor in self._unread)]

    def adopt(self, unanswered: Iterable[Unanswered]) -> None:
        """Go on with the connections that were open before a reload."""
        for descriptor, request in unanswered:
            if request is None:
                self._await_request(socket.socket(fileno=descriptor))
            else:
                self.defer(socket.socket(fileno=descriptor), request)

    def close(self) -> None:
        for each in (self._listener, *self._unread.values(), *(connection for connection, _ in self._deferred)):
            each.close()

    def _await_request(self, connection: socket.socket) -> None:
        self._unread[connection.fileno()] = connection
        self._poller.register(connection, select.EPOLLIN)
