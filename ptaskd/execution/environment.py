"""What a task gets: its directory and its environment."""

import os
from functools import cached_property

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.execution import command
from ptaskd.model.task import Claim
from ptaskd.system import libc
from ptaskd.system.process import TOKEN_VARIABLE

_SYSTEMD_VARIABLES = frozenset(
    b"""NOTIFY_SOCKET LISTEN_FDS LISTEN_FDNAMES LISTEN_PID LISTEN_PIDFDID WATCHDOG_PID WATCHDOG_USEC
    INVOCATION_ID JOURNAL_STREAM""".split()
)
_TOKEN = TOKEN_VARIABLE.encode()
_ATTEMPT_VARIABLES = (b"PTASKD_TASK_ID", b"PTASKD_ATTEMPT", b"PTASKD_WORKER", _TOKEN)


def pool_variables(paths: Paths) -> dict[bytes, bytes]:
    """The environment of the pool, as it passes to a task or a hook."""
    return _passed_on(dict(os.environb), paths)


def _passed_on(variables: dict[bytes, bytes], paths: Paths) -> dict[bytes, bytes]:
    private = _SYSTEMD_VARIABLES.union(_ATTEMPT_VARIABLES)
    kept = {name: value for name, value in variables.items() if name not in private}
    return kept | {b"PTASKD_DIR": os.fsencode(paths.directory)}


def attempt_variables(claim: Claim) -> list[bytes]:
    """The `NAME=value` entries that differ for each attempt."""
    return [
        b"PTASKD_TASK_ID=%d" % claim.id,
        b"PTASKD_ATTEMPT=%d" % claim.attempt,
        b"PTASKD_WORKER=%d" % claim.worker,
        b"%s=%s" % (_TOKEN, claim.token.encode()),
    ]


def granted_variables(settings: Settings, claim: Claim) -> dict[bytes, bytes]:
    """Each resource's variable. It is empty for a task that holds none, so that the task cannot use any."""
    variables = {}
    for name, resource in settings.resources.items():
        if resource.env:
            granted = claim.grants.get(name, [])
            variables[resource.env.encode()] = os.fsencode(
                ",".join(granted) if isinstance(granted, list) else str(granted)
            )
    return variables


class TaskEnvironment:
    """A task's directory and variables. They are prepared once, for as long as attempts in a row have the same."""

    def __init__(self, paths: Paths, settings: Settings, claim: Claim) -> None:
        self._source = _source_of(claim)
        self.cwd = os.fsencode(os.path.normpath(os.path.join(paths.base, claim.options.get("cwd", ""))))
        if claim.environment is None:
            variables = pool_variables(paths)
        else:
            entries = (entry.partition(b"=") for entry in claim.environment.split(b"\0") if entry)
            variables = _passed_on({name: value for name, _, value in entries}, paths)
        if not _names_directory(variables.get(b"PWD", b""), self.cwd):
            variables[b"PWD"] = os.path.realpath(self.cwd)
        if claim.options.get("tty"):
            variables = _on_terminal(variables)
        self.given = {os.fsencode(name): os.fsencode(value) for name, value in claim.options.get("env", {}).items()}
        self.granted = granted_variables(settings, claim)
        self.holds_items = any(self.granted.values()) and any(isinstance(each, list) for each in claim.grants.values())
        """Whether it was granted a named item, such as a GPU."""
        self.variables = {
            name: value
            for name, value in (variables | self.granted | self.given).items()
            if name not in _ATTEMPT_VARIABLES
        }
        self.path = self.variables.get(b"PATH", os.fsencode(os.defpath)).split(b":")

    def matches(self, claim: Claim) -> bool:
        return self._source == _source_of(claim)

    @cached_property
    def c_variables(self) -> libc.Environment:
        return _in_c_form(self.variables)

    @cached_property
    def c_variables_after_bash(self) -> libc.Environment | None:
        variables = None if b"PWD" in self.given else command.variables_after_bash(self.variables, self.cwd)
        return None if variables is None else _in_c_form(variables)


def _source_of(claim: Claim) -> tuple[object, ...]:
    """All that a TaskEnvironment is made from. Other options, such as params, may differ for each task."""
    options = claim.options
    return claim.environment, options.get("cwd"), options.get("env"), options.get("tty"), claim.grants


def _on_terminal(variables: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """The variables describe the task's terminal, not the submitter's. A pager would wait for a key for ever."""
    kept = {name: value for name, value in variables.items() if name not in (b"COLUMNS", b"LINES")}
    return kept | {b"TERM": b"xterm-256color", b"PAGER": b"cat", b"GIT_PAGER": b"cat"}


def _in_c_form(variables: dict[bytes, bytes]) -> libc.Environment:
    return libc.Environment([b"%s=%s" % pair for pair in variables.items()], len(_ATTEMPT_VARIABLES) + 1)


def _names_directory(path: bytes, directory: bytes) -> bool:
    try:
        return path.startswith(b"/") and os.path.samefile(path, directory)
    except OSError:
        return False
