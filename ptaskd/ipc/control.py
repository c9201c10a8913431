"""The control socket: one request and one reply, each a line of JSON, between a command and the supervisor."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ptaskd.config.paths import Paths
from ptaskd.errors import NotRunning, PtaskdError, UsageError, describe
from ptaskd.system.files import remove

Message = dict[str, Any]


def ask(paths: Paths, request: Message, timeout: float | None = None) -> Message:
    """Send a request and return the reply. Raises the supervisor's error, NotRunning, or TimeoutError."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, _address(paths) as address:
            connection.settimeout(timeout)
            connection.connect(address)
            connection.sendall(json.dumps(request).encode() + b"\n")
            with connection.makefile("rb") as replies:
                reply: Message = json.loads(replies.readline())
    except (FileNotFoundError, ConnectionError, ValueError):
        raise NotRunning(f"the pool in {paths.directory} is not running; run 'ptaskd start' there") from None
    return accepted(reply)


def refusal(error: Exception) -> Message:
    return {"error": describe(error), "exit_code": getattr(error, "exit_code", PtaskdError.exit_code)}


def accepted(reply: Message) -> Message:
    """Return `reply`, or raise the error that it carries."""
    if "error" in reply:
        raise (UsageError if reply["exit_code"] == UsageError.exit_code else PtaskdError)(reply["error"])
    return reply


def listen(paths: Paths) -> socket.socket:
    """Only the holder of the supervisor's lock may call this."""
    remove(paths.control)
    listener = socket.socket(socket.AF_UNIX)
    with _address(paths) as address:
        listener.bind(address)
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


def answer(connection: socket.socket, reply: Message) -> None:
    with connection, suppress(OSError):
        connection.sendall(json.dumps(reply).encode() + b"\n")


@contextmanager
def _address(paths: Paths) -> Iterator[str]:
    """A socket's path may have 107 bytes at most, so we reach it through a descriptor of its directory."""
    directory = os.open(paths.state, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{os.path.basename(paths.control)}"
    finally:
        os.close(directory)
