"""Turning buffered calls into tasks, many in one transaction."""

import sys
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from ptaskd.client.executor.connection import Connection
from ptaskd.client.executor.pickling import Payload, Pickled
from ptaskd.client.submission import current_environment
from ptaskd.config.paths import working_directory
from ptaskd.errors import UsageError
from ptaskd.intake.drafts import Drafter, portable_path
from ptaskd.model.calls import Call, encode_command
from ptaskd.model.task import Draft, Kind


class Submitter:
    """Calls get the directory and the environment that the process has when this is made."""

    def __init__(self, connection: Connection, setup: Payload, max_calls: int | None, given: Mapping[str, Any]) -> None:
        self._connection = connection
        self._setup = setup
        self._given = given
        self.needs_only_a_worker = given.keys().isdisjoint(("delay", "at", "needs"))
        self._directory = working_directory()
        self._environment = current_environment()
        self._function = {
            "python": portable_path(sys.executable),
            "version": f"{sys.version_info.major}.{sys.version_info.minor}",
            "setup": setup.digest,
            "max_calls": max_calls,
        }

    def check(self) -> None:
        """Raise what a submit would raise, such as for a queue, a resource or a parent that does not exist."""
        name = self._options.get("name")
        for parent in (*self._options.get("after", ()), *self._options.get("after_any", ())):
            if name and isinstance(parent, str) and fnmatchcase(name, parent):
                raise UsageError(f"the calls would wait for each other, since {parent!r} matches their own name")
        self._connection.session.check_submit([Draft(Kind.DATA, b"", self._options)])

    def submit(self, calls: Sequence[Pickled]) -> list[int]:
        """The store keeps a payload only while a task names it, so each submit offers those of its calls again."""
        session, drafts = self._connection.session, []
        named = {self._setup}
        for label, function, arguments, keys in calls:
            named.add(function)
            if isinstance(arguments, Payload):
                named.add(arguments)
            call = Call(function.digest, arguments.digest if isinstance(arguments, Payload) else arguments)
            drafts.append(Draft(Kind.DATA, encode_command(label, call), self._options, keys=keys or None))
        for payload in named:
            session.store.payloads.put([payload.content], payload.digest)
        return session.submit(drafts, self._environment, self._connection.is_durable)

    @cached_property
    def _options(self) -> dict[str, Any]:
        options = Drafter(self._connection.session.settings, self._given, self._directory).options
        kept = {key: value for key, value in options.items() if key not in ("handler", "call", "ok_exit", "unique")}
        return kept | {"function": self._function}
