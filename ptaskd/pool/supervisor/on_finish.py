"""The `on_finish` hooks: the supervisor hands each ended task to a command, one at a time and at least once.

The pool's hook runs in the pool's directory and environment, and a task's own in those of the task.
"""

import json
import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ptaskd.errors import describe
from ptaskd.execution.child import outcome_of
from ptaskd.execution.command import default_shell
from ptaskd.execution.environment import TaskEnvironment, pool_variables
from ptaskd.ipc.log import ERROR, WARNING
from ptaskd.model.task import Claim, Kind
from ptaskd.model.units import show_duration
from ptaskd.pool.pool import Pool
from ptaskd.store import HookEvent, Store
from ptaskd.system import libc

TIMEOUT = 60.0
PAUSES = (1, 4, 16, 64, 256, 1024)
"""The seconds before each new try of a command that failed. After the last it is given up."""
_STDERR_EXCERPT = 200
_LOOK_EVERY = 0.25
"""With no hook of its own, a busy pool looks for those of its tasks only this often."""


class _Call(NamedTuple):
    command: str
    directory: bytes
    variables: dict[bytes, bytes]
    payload: str
    """The task's JSON."""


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
        self._look_at = 0.0
        self.has_work = True
        """Whether a hook runs or may be due. One that waits to be tried again does not count."""
        self.on_first_failure: Callable[[str], None] = lambda _message: None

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

    def advance(self, at_once: bool = False) -> float | None:
        """Record the last run and start the next. Returns the seconds until there is more to do."""
        if self._run:
            if (left := self._run.deadline - time.monotonic()) > 0:
                return left
            self.kill()
            return None
        has_pool_hook = self._pool.settings.on_finish is not None
        if not (at_once or has_pool_hook) and (left := self._look_at - time.monotonic()) > 0:
            return left
        self.has_work = True
        if self._result:
            self._record_result(*self._result)
            self._result = None
        with self._store.transaction():  # so that no event is taken and then left unread
            event = self._store.outbox.take(2 * TIMEOUT, has_pool_hook)
            if not isinstance(event, HookEvent):
                self.has_work, self._look_at = False, time.monotonic() + _LOOK_EVERY
                return event
            call = self._prepare(event)
        try:
            self._run = self._spawn(call, event)
        except OSError as error:
            self._result = event, describe(error)
        return TIMEOUT if self._run else 0

    def kill(self) -> None:
        """Kill the running command. It is our child and unreaped, so its group cannot be another's."""
        if self._run:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._run.pid, signal.SIGKILL)

    def _prepare(self, event: HookEvent) -> _Call:
        paths, settings = self._pool.paths, self._pool.settings
        if event.payload is not None:
            return _Call(settings.on_finish or "", os.fsencode(paths.directory), pool_variables(paths), event.payload)
        task, options, stored = self._store.outbox.read_task(event, paths.directory)
        kept = {key: value for key, value in options.items() if key in ("cwd", "env")}
        claim = Claim(task.id, task.attempts, "", 0, task.queue, Kind.SHELL, b"", kept, stored, {})
        environment = TaskEnvironment(paths, settings, claim)
        return _Call(options["on_finish"], environment.cwd, environment.variables, json.dumps(task.to_json()))

    def _spawn(self, call: _Call, event: HookEvent) -> _Run:
        shell, variables = os.fsencode(default_shell()), call.variables | _task_variables(call.payload)
        environment = libc.Environment([b"%s=%s" % pair for pair in variables.items()], 0)
        with ExitStack() as files:
            stdin = files.enter_context(open(libc.memfd_create("task"), "w+b"))
            null = files.enter_context(open(os.devnull, "wb"))
            stdin.write(call.payload.encode() + b"\n")
            stdin.seek(0)
            stderr = libc.memfd_create("stderr")
            descriptors = (stdin.fileno(), null.fileno(), stderr)
            argv = [shell, b"-c", os.fsencode(call.command)]
            try:
                pid = libc.spawn(shell, argv, environment, call.directory, descriptors)
            except OSError:
                os.close(stderr)
                raise
            return _Run(event, pid, stderr, time.monotonic() + TIMEOUT)

    def _record_result(self, event: HookEvent, error: str | None) -> None:
        failed = f"{'--on-finish' if event.payload is None else 'on_finish'} failed for task {event.task}: {error}"
        if error and not event.tries:
            self.on_first_failure(failed)
        if error and event.tries < len(PAUSES):
            self._store.outbox.put_back(event._replace(tries=event.tries + 1), PAUSES[event.tries])
            self._pool.log.write(f"{failed}; the next try is in {show_duration(PAUSES[event.tries])}", WARNING)
            return
        self._store.outbox.discard(event)
        if error:
            self._pool.log.write(f"{failed}; that was the last try", ERROR)


def _task_variables(payload: str) -> dict[bytes, bytes]:
    task = json.loads(payload)
    return {
        b"PTASKD_TASK_ID": b"%d" % task["id"],
        b"PTASKD_TASK_NAME": os.fsencode(task["name"] or ""),
        b"PTASKD_TASK_STATE": os.fsencode(task["state"]),
    }
