"""Connecting to PostgreSQL within a deadline. No message from here quotes the URL, which may hold a password."""

import re
import time
from contextlib import suppress
from math import ceil
from threading import Thread
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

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
_SEARCH_PATH = re.compile(r"(?<!\S)(?:-c\s*|--)search[_-]path=((?:\\.|[^\s\\])*)", re.IGNORECASE)


def parse(url: str, timeout: float) -> Address:
    """A bare `@` or `/` in a password would make a host or a database of its rest, and errors name those."""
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


class Dial(Thread):
    """One try to connect. It goes on in the background, so a caller may stop waiting and ask again later."""

    def __init__(self, address: Address) -> None:
        super().__init__(daemon=True)
        self.began = time.monotonic()
        self._address = address
        self._result: psycopg.Connection[Any] | Exception | None = None
        self.start()

    def run(self) -> None:
        try:
            self._result = psycopg.connect(**self._address)
        except (psycopg.Error, ValueError, OSError) as error:
            self._result = error

    def answer(self, deadline: float | None) -> psycopg.Connection[Any] | None:
        """None if it is still trying at the monotonic time `deadline`. Raises StoreAway if it has failed."""
        self.join(None if deadline is None else max(0, deadline - time.monotonic()))
        if isinstance(self._result, Exception):
            raise away(self._result)
        return self._result
