"""Connecting to PostgreSQL within a deadline. No message from here quotes the URL, which may hold a password."""

import os
import re
import select
import sys
import time
from collections.abc import Generator
from contextlib import suppress
from ipaddress import ip_address
from itertools import cycle
from math import ceil, inf
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, NamedTuple

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_attempts, conninfo_to_dict, make_conninfo, timeout_from_conninfo
from psycopg.pq.abc import PGconn

from ptaskd.config.paths import SETTINGS
from ptaskd.errors import StoreAway, UsageError

Address = dict[str, Any]
"""The keywords of a libpq connection."""

NO_ANSWER = "it does not answer"

_DEFAULTS = {
    "fallback_application_name": "ptaskd",
    "target_session_attrs": "read-write",
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "keepalives_count": 3,
}
_LONGEST_POLL = 86400
_PRINT_ADDRESSES = """
import socket, sys
found = socket.getaddrinfo(sys.argv[1], None, type=socket.SOCK_STREAM)
print(*(number for *_, (number, *_) in found))
"""
_SEARCH_PATH = re.compile(r"(?<!\S)(?:-c\s*|--)search[_-]path=((?:\\.|[^\s\\])*)", re.IGNORECASE)


def parse(url: str, timeout: float) -> Address:
    """Refuse a bare `@` or `/` in a password: its rest would be taken for a host or a database, which errors name."""
    with suppress(psycopg.Error, ValueError):
        address = conninfo_to_dict(url)
        if not any("@" in str(address.get(key, "")) for key in ("host", "port", "dbname")):
            return {**_DEFAULTS, "connect_timeout": ceil(timeout), **address, "client_encoding": "UTF8"}
    raise UsageError(
        f"{SETTINGS}: store is not a valid URL; write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "with each @, / or % in the password as %40, %2F or %25"
    )


def take_search_path(address: Address) -> str | None:
    """Take `search_path` out of the options, for the session to set: a pooler refuses options, or drops them."""
    if not (found := _SEARCH_PATH.findall(address.get("options", ""))):
        return None
    address["options"] = _SEARCH_PATH.sub("", address["options"]).strip()
    return re.sub(r"\\(.)", r"\1", found[-1])


def away(cause: object) -> StoreAway:
    first_line = " ".join(str(cause).strip().partition("\n")[0].split())
    if "unsupported startup parameter" in first_line:
        first_line += "; a pooler refuses options, so give none but search_path, and give that in the URL"
    return StoreAway(f"cannot reach the PostgreSQL store ({first_line}); check the server, and 'store' in {SETTINGS}")


def wait_for(descriptor: int, events: int, deadline: float) -> bool:
    """Whether one of the poll `events` happens by the monotonic time `deadline`."""
    poller = select.poll()
    poller.register(descriptor, events)
    return bool(poller.poll(min(max(0, deadline - time.monotonic()), _LONGEST_POLL) * 1000))


class _Wait(NamedTuple):
    """What a step of connecting waits for, and for how many seconds. The step is then told whether it came."""

    descriptor: int
    events: int
    timeout: float


class Connector:
    """One try to connect, which a caller may leave and resume. It uses no thread, since the supervisor forks.

    With `may_block`, host names are looked up in this process, however long that takes.
    """

    def __init__(self, address: Address, may_block: bool) -> None:
        self.owner = os.getpid()
        self._steps = _connect(address, may_block)
        self._wait: _Wait | None = None
        self._progressed_at = time.monotonic()

    def resume(self, deadline: float = inf, longest_stall: float = inf) -> PGconn | None:
        """The connection, or None if it is not there yet. Raises StoreAway if the try has failed.

        It returns at the monotonic time `deadline`, or once nothing has happened for `longest_stall` seconds.
        """
        try:
            while True:
                wait = self._wait = self._wait or next(self._steps)
                times_out_at = self._progressed_at + wait.timeout
                until = min(times_out_at, deadline, self._progressed_at + longest_stall)
                is_ready = wait_for(wait.descriptor, wait.events, until)
                if not is_ready and time.monotonic() < times_out_at:
                    if time.monotonic() >= until:
                        return None
                    continue
                self._wait = self._steps.send(is_ready)
                self._progressed_at = time.monotonic()
        except StopIteration as done:
            connection: PGconn = done.value
            return connection
        except (psycopg.Error, ValueError, OSError) as error:
            raise away(error) from None

    def abandon(self) -> None:
        """End the try. That drops its socket, or kills its lookup."""
        self._steps.close()


def _connect(address: Address, may_block: bool) -> Generator[_Wait, bool, PGconn]:
    """Try each address of each host in turn. libpq would too, but its non-blocking calls ignore `connect_timeout`."""
    if not may_block:
        address = yield from _resolve_hosts(address)
    timeout, failure = timeout_from_conninfo(address), ""
    for attempt in conninfo_attempts(address):
        connection = pq.PGconn.connect_start(make_conninfo("", **attempt).encode())
        status: int = pq.PollingStatus.WRITING
        while connection.status != pq.ConnStatus.BAD:
            if status == pq.PollingStatus.OK:
                return connection
            events = select.POLLIN if status == pq.PollingStatus.READING else select.POLLOUT
            if not (yield _Wait(connection.socket, events, timeout)):
                failure = "connection timeout expired"
                break
            status = connection.connect_poll()
        else:
            failure = f"connection failed: {connection.error_message.decode(errors='replace')}"
        connection.finish()
    raise away(failure)


def _resolve_hosts(address: Address) -> Generator[_Wait, bool, Address]:
    """`address` with a `hostaddr` for each address of each host name, so that connecting needs no lookup."""
    hosts, numeric, ports = (
        address.get(key, os.environ.get(f"PG{key.upper()}", "")).split(",") for key in ("host", "hostaddr", "port")
    )
    if any(numeric) or not any(map(_is_name, hosts)) or len(ports) not in (1, len(hosts)):
        return address
    found = []
    for host, port in zip(hosts, cycle(ports)):
        numbers = (yield from _look_up(host)) if _is_name(host) else [""]
        found += [(host, number, port) for number in numbers]
    if not found:
        raise away(f"failed to resolve host {','.join(hosts)!r}")
    host_list, number_list, port_list = (",".join(column) for column in zip(*found, strict=True))
    return address | {"host": host_list, "hostaddr": number_list, "port": port_list}


def _is_name(host: str) -> bool:
    with suppress(ValueError):
        ip_address(host)
        return False
    return bool(host) and not host.startswith(("/", "@"))


def _look_up(name: str) -> Generator[_Wait, bool, list[str]]:
    """A lookup cannot be interrupted, and a worker must not miss the end of its lease. So a child does it."""
    command = [sys.executable, "-I", "-S", "-c", _PRINT_ADDRESSES, name]
    with Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL, text=True) as child:
        assert child.stdout
        try:
            yield _Wait(child.stdout.fileno(), select.POLLIN, inf)
            return child.stdout.read().split()
        finally:
            child.kill()
