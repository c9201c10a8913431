"""A worker's Python processes: which one takes a call, and when each is ended.

`--call` has one, and so has each Executor. A few are kept, so that executors whose calls alternate do not start a
process for each call.
"""

import os
import sys
import time
from collections.abc import Callable
from math import inf

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.execution.call import POOL_DIRECTORY, Interpreter, Startup
from ptaskd.execution.environment import TaskEnvironment, pool_variables
from ptaskd.execution.process_options import ProcessOptions
from ptaskd.model.calls import INLINE_LIMIT, MAX_PAYLOAD, decode_call
from ptaskd.model.task import Claim

_MOST_INTERPRETERS = 4
_IDLE_LIMIT = 60.0
_IDLE_LIMIT_WITH_ITEMS = 1.0
"""A process that was granted a GPU may hold its memory, which the next task to be granted it will need."""
_REAP_AFTER = 2.5
_FOR_TARGETS = ""

PayloadPath = Callable[[str], str]
"""Finds the file of a payload by its digest."""


def python_for_targets(paths: Paths, settings: Settings) -> str:
    """The interpreter of `--call`. Links are not resolved, since a virtualenv is known by the path of its link."""
    return os.path.join(paths.base, settings.python) if settings.python else sys.executable


class Interpreters:
    """A private pool's executor shows tracebacks itself, and its processes are needed for as long as it lives."""

    def __init__(self, paths: Paths, settings: Settings, null: int, is_private: bool) -> None:
        self.due_at = inf
        """The monotonic time at which to call `drop_idle`."""
        self._paths = paths
        self._settings = settings
        self._null = null
        self._is_private = is_private
        self._options = {
            "inline_limit": INLINE_LIMIT,
            "result_limit": MAX_PAYLOAD,
            "durable": settings.durable,
            "prints_tracebacks": not is_private,
        }
        self._kept: dict[str, Interpreter] = {}
        """By the digest of their executor's setup. The one that was used last comes last."""
        self._last: Interpreter | None = None

    def call_target(
        self,
        target: str,
        item: bytes | None,
        environment: TaskEnvironment,
        entries: list[bytes],
        options: ProcessOptions | None,
    ) -> Interpreter:
        """Prepare a call of `MODULE:FUNCTION`, or with no item only its import."""
        interpreter = self._find(_FOR_TARGETS, environment, options)
        if interpreter is None:
            python = python_for_targets(self._paths, self._settings)
            variables = pool_variables(self._paths) | environment.granted
            startup = Startup(python, None, os.fsencode(self._paths.base), variables, self._settings.max_calls, options)
            interpreter = self._start(_FOR_TARGETS, startup, environment)
        load = None if target in interpreter.loaded else target
        interpreter.prepare(load, target, item, environment, entries)
        return interpreter

    def call_function(
        self,
        claim: Claim,
        environment: TaskEnvironment,
        entries: list[bytes],
        payload_path: PayloadPath,
        options: ProcessOptions | None,
    ) -> Interpreter:
        """Prepare an Executor's call. `runtime.functions` describes the request."""
        executor = claim.options["function"]
        function, arguments = decode_call(claim.command)
        if isinstance(arguments, str):
            arguments = self._in_callee(payload_path(arguments))
        item = arguments, self._in_callee(self._paths.call_result(claim.id, claim.token))
        interpreter, load = self._find(executor["setup"], environment, options), None
        if interpreter is None or function not in interpreter.loaded:
            files = (self._in_callee(payload_path(digest)) for digest in (function, executor["setup"]))
            load = function, *files, item, self._options
        if interpreter is None:
            startup = Startup(
                executor["python"],
                executor["version"],
                environment.cwd,
                environment.variables,
                executor["max_calls"],
                options,
            )
            interpreter = self._start(executor["setup"], startup, environment)
        interpreter.prepare(load, function, item, environment, entries)
        return interpreter

    def drop_idle(self, now: float) -> None:
        """End the processes that have been idle for too long. It does not wait for them, but reaps them next time."""
        self.due_at = inf
        for key, interpreter in list(self._kept.items()):
            limit = self._idle_limit(key, interpreter)
            if now < interpreter.idle_since + limit:
                self.due_at = min(self.due_at, min(now, interpreter.idle_since) + limit)
            elif interpreter.is_usable():
                interpreter.expect_end()
                self.due_at = min(self.due_at, now + _REAP_AFTER)
            else:
                self._drop(key)

    def drop_all(self) -> None:
        for interpreter in self._kept.values():
            interpreter.expect_end()  # so that they exit side by side
        for key in list(self._kept):
            self._drop(key)

    def _idle_limit(self, key: str, interpreter: Interpreter) -> float:
        if key == _FOR_TARGETS:
            return inf
        if interpreter.holds_items:
            return _IDLE_LIMIT_WITH_ITEMS
        return inf if self._is_private else _IDLE_LIMIT

    def _find(self, key: str, environment: TaskEnvironment, options: ProcessOptions | None) -> Interpreter | None:
        interpreter = self._kept.get(key)
        if interpreter is not self._last:
            self._drop_holders()
            if interpreter := self._kept.pop(key, None):
                self._kept[key] = self._last = interpreter
        if interpreter and not (
            interpreter.is_usable() and interpreter.granted == environment.granted and interpreter.options == options
        ):
            self._drop(key)
            return None
        return interpreter

    def _drop_holders(self) -> None:
        for key, interpreter in list(self._kept.items()):
            if interpreter.holds_items:
                self._drop(key)

    def _start(self, key: str, startup: Startup, environment: TaskEnvironment) -> Interpreter:
        if len(self._kept) >= _MOST_INTERPRETERS:
            self._drop(next(iter(self._kept)))
        self._kept[key] = self._last = Interpreter(startup, environment, self._null, self._paths.root)
        self.due_at = min(self.due_at, time.monotonic() + self._idle_limit(key, self._last))
        return self._last

    def _drop(self, key: str) -> None:
        self._kept.pop(key).close()

    def _in_callee(self, path: str) -> str:
        return POOL_DIRECTORY + path.removeprefix(self._paths.root)
