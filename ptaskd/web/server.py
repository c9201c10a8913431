"""Listening on an address, and serving the dashboard until a signal ends the process."""

import errno
import ipaddress
import os
import re
import secrets
import signal
import socket
from types import FrameType

import uvicorn

from ptaskd.config.paths import Paths
from ptaskd.errors import PtaskdError, UsageError
from ptaskd.web.app import create_app

_ADDRESS = re.compile(r"(?:(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:\[\]/]*)):)?(?P<port>[0-9]{1,5})")
_REMEDIES = {
    errno.EADDRINUSE: "choose another port with --listen, or let port 0 pick a free one",
    errno.EADDRNOTAVAIL: "give an address of this machine, such as 127.0.0.1",
    errno.EACCES: "choose a port above 1023",
}


class Server(uvicorn.Server):
    """It accepts connections from the moment that it is made, and answers them once `serve_forever` is called."""

    def __init__(self, paths: Paths, listen: str, allow_changes: bool) -> None:
        host, port = _parse_address(listen)
        self._socket = _listen(host, port, listen)
        bound, port = self._socket.getsockname()[:2]
        address, token = ipaddress.ip_address(bound), secrets.token_hex(16)
        self.is_loopback = address.is_loopback
        names = {"localhost", host} if self.is_loopback else {"localhost", host, socket.gethostname(), socket.getfqdn()}
        shown = socket.gethostname() if address.is_unspecified else f"[{bound}]" if address.version == 6 else bound
        self.url = f"http://{shown}:{port}/{token}/"
        config = uvicorn.Config(
            create_app(paths, token, names, allow_changes),
            access_log=False,  # each path holds the token
            log_level="error",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
        )
        super().__init__(config)

    def serve_forever(self) -> None:
        self.run([self._socket])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Leave at once, without waiting for requests. A change is one transaction, so none is left half done."""
        os._exit(128 + sig if sig == signal.SIGINT else 0)


def _parse_address(text: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(text)
    if not match or int(match["port"]) > 65535:
        raise UsageError(f"--listen: {text!r:.80} is not an address, such as 127.0.0.1:8642, [::1]:8642 or 8642")
    return match["ipv6"] or match["host"] or "127.0.0.1", int(match["port"])


def _listen(host: str, port: int, given: str) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise UsageError(f"--listen: the host {host!r:.80} is unknown; give an address, such as 127.0.0.1") from None
    family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        number = error.errno or 0
        remedy = _REMEDIES.get(number, "give another address with --listen")
        raise PtaskdError(f"cannot listen on {given}: {os.strerror(number)}; {remedy}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
