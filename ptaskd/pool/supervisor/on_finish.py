"""The `on_finish` hook: the supervisor hands each ended task to a command, one at a time and at least once."""

import os
import signal
import time
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ptaskd.errors import describe
from ptaskd.execution.child import outcome_of
from ptaskd.execution.command import default_shell
from ptaskd.execution.environment import pool_variables
from ptaskd.ipc.log import ERROR, WARNING
from ptaskd.model.units import show_duration
from ptaskd.pool.pool import Pool
from ptaskd.store import HookEvent, Store
from ptaskd.system import libc

TIMEOUT = 60.0
PAUSES = (1, 4, 16, 64, 256, 1024)
"""The seconds before each new try of a command that failed. After the last it is given up."""
_STDERR_EXCERPT = 200


class _Run(NamedTuple):
    event: HookEvent
    pid: int
    stderr: int
    deadline: float


class Hook:
    def __init__(self, pool: Pool, store: Store) -> None:
        self._pool = pool
        self._store = store
        self._run: _Run | None = None
        self._result: tuple[HookEvent, str | None] | None = None
        """The event of a run that has ended, and its error. It is kept until the store has recorded it."""

    @property
    def is_running(self) -> bool:
        return self._run is not None

    def handle_exit(self, pid: int, status: int) -> None:
        """The supervisor has reaped a child, which may be the command."""
        if self._run is None or self._run.pid != pid:
            return
        with open(self._run.stderr, "rb") as stderr:
            stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - _STDERR_EXCERPT))
            excerpt = os.fsdecode(stderr.read()).strip()
        error = outcome_of(os.waitstatus_to_exitcode(status)).error
        if error and excerpt:
            error = f"{error} ({excerpt})"
        self._result, self._run = (self._run.event, error), None

    def advance(self) -> float | None:
        """Record the last run and start the next. Returns the seconds until there is more to do."""
        if (command := self._pool.settings.on_finish) is None:
            return None
        if self._run:
            if (left := self._run.deadline - time.monotonic()) > 0:
                return left
            self.kill()
            return None
        if self._result:
            self._record_result(*self._result)
            self._result = None
        event = self._store.outbox.take(2 * TIMEOUT)
        if not isinstance(event, HookEvent):
            return event
        try:
            self._run = self._spawn(command, event)
        except OSError as error:
            self._result = event, describe(error)
        return TIMEOUT if self._run else 0

    def kill(self) -> None:
        """Kill the running command. It is our child and unreaped, so its group cannot be another's."""
        if self._run:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._run.pid, signal.SIGKILL)

    def _spawn(self, command: str, event: HookEvent) -> _Run:
        paths, shell = self._pool.paths, os.fsencode(default_shell())
        environment = libc.Environment([b"%s=%s" % pair for pair in pool_variables(paths).items()], 0)
        with ExitStack() as files:
            stdin = files.enter_context(open(libc.memfd_create("task"), "w+b"))
            null = files.enter_context(open(os.devnull, "wb"))
            stdin.write(event.payload.encode() + b"\n")
            stdin.seek(0)
            stderr = libc.memfd_create("stderr")
            descriptors = (stdin.fileno(), null.fileno(), stderr)
            argv = [shell, b"-c", os.fsencode(command)]
            try:
                pid = libc.spawn(shell, argv, environment, os.fsencode(paths.directory), descriptors)
            except OSError:
                os.close(stderr)
                raise
            return _Run(event, pid, stderr, time.monotonic() + TIMEOUT)

    def _record_result(self, event: HookEvent, error: str | None) -> None:
        failed = f"on_finish failed for task {event.task}: {error}"
        if error and event.tries < len(PAUSES):
            self._store.outbox.put_back(event._replace(tries=event.tries + 1), PAUSES[event.tries])
            self._pool.log.write(f"{failed}; the next try is in {show_duration(PAUSES[event.tries])}", WARNING)
            return
        self._store.outbox.discard(event)
        if error:
            self._pool.log.write(f"{failed}; that was the last try", ERROR)
