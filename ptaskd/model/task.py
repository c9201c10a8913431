"""A task at each stage: before it is stored (Draft), at a worker (Claim, Outcome), and as users read it (Task)."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime
from enum import StrEnum
from functools import lru_cache
from itertools import groupby
from signal import Signals
from typing import Any, NamedTuple

DEFAULT_QUEUE = "default"
MAX_LINE = 1 << 20
MAX_ID = (1 << 63) - 1
MAX_INPUTS_TEXT = 4096

Grants = Mapping[str, int | list[str]]
"""What an attempt holds of each resource: an amount, or named items."""


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


OPEN = (State.QUEUED, State.RUNNING)
ENDED = (State.SUCCEEDED, State.FAILED, State.CANCELLED)
UNSUCCESSFUL = (State.FAILED, State.CANCELLED)


class Reason(StrEnum):
    """Why a task or an attempt failed."""

    EXIT = "exit"
    SIGNAL = "signal"
    TIMEOUT = "timeout"
    SPAWN = "spawn"
    EXCEPTION = "exception"
    REJECTED = "rejected"
    INTERRUPTED = "interrupted"
    DEPENDENCY = "dependency"
    MEMORY = "memory"


class Kind(StrEnum):
    """How the bytes of a command are run."""

    SHELL = "shell"
    ARGV = "argv"  # the words, joined by NULs
    DATA = "data"  # an item for the task's `handler` or `call`
    SCRIPT = "script"  # words, as for ARGV, for a waiting subshell of a task script


class Draft(NamedTuple):
    """A task before it has an id. With `rejection` set it is stored as failed and never runs."""

    kind: Kind
    command: bytes
    options: Mapping[str, Any]
    rejection: str | None = None
    line: int | None = None
    keys: bytes | None = None
    """For a task that calls a Python function, what a later run on the same record knows its calls by."""


class Assignment(NamedTuple):
    """The next attempt of a task, as the store hands it out. The fields are as stored, and cheap to pass on."""

    id: int
    attempt: int
    token: str
    queue: str
    kind: str
    command: bytes
    options: str
    environment: int | None
    grants: str | None
    priority: int
    is_plain: bool = False
    """Whether it may be reserved: its start needs no commit, and its success makes no other task ready."""
    made_at: float = 0.0
    """The boot time at which the transaction that handed it out began."""


class Claim(NamedTuple):
    """One attempt, as a worker runs it. Its `token` is in the store or the journal before anything is spawned."""

    id: int
    attempt: int
    token: str
    worker: int
    queue: str
    kind: Kind
    command: bytes
    options: Mapping[str, Any]
    environment: bytes | None
    grants: Grants


class Outcome(NamedTuple):
    """How an attempt ended. It succeeded if `reason` is None. A stream that is None here is in files."""

    reason: Reason | None = None
    error: str | None = None
    exit_code: int | None = None
    signal: int | None = None
    cpu_time: float | None = None
    peak_memory: int | None = None
    crashed: bool = False
    stdout: bytes | None = None
    stderr: bytes | None = None
    value: bytes | None = None
    """What a Python function returned or raised, if that is small. A large one is in the file `Paths.call_result`."""


class Selection(NamedTuple):
    """Which tasks a command is about. The fields narrow each other; with none set, all tasks."""

    ids: tuple[int, ...] = ()
    ranges: tuple[tuple[int, int], ...] = ()
    states: tuple[State, ...] = ()
    queue: str | None = None
    name: str | None = None
    older_than: float | None = None
    reasons: tuple[Reason, ...] = ()
    nothing: bool = False
    """An empty list of ids was given, which must not mean all tasks."""
    names: tuple[str, ...] = ()
    """Exact names, or `last`. They add to the ids and ranges, once `store.names.resolve` has looked them up."""
    found: tuple[int, ...] = ()
    """The ids that `names` stood for. Unlike `ids`, they need not exist any more."""
    since: float | None = None
    """Only tasks that are open, or that ended in the last so many seconds."""


class Output(NamedTuple):
    """An attempt's output. It is in `stdout` and `stderr`, or in the files that `token` names."""

    task: int
    attempt: int
    token: str | None
    attempt_ended: bool
    task_open: bool
    stdout: bytes | None
    stderr: bytes | None
    interrupted: bool


class Logs(NamedTuple):
    """What tasks printed, byte for byte."""

    stdout: bytes
    stderr: bytes


@dataclass(frozen=True, slots=True)
class Task:
    """A task as it stood when it was read. Bytes that are not UTF-8 appear as by `os.fsdecode`."""

    id: int
    name: str | None
    queue: str
    command: str | list[str] = field(hash=False)
    cwd: str
    priority: int
    after: list[int] = field(hash=False)
    resources: dict[str, int] = field(hash=False)
    state: State
    reason: Reason | None
    error: str | None
    exit_code: int | None
    signal: int | None
    attempts: int
    worker: int | None
    host: str | None
    submitted_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    params: dict[str, str] = field(default_factory=dict, hash=False)
    inputs: str | None = None
    """The items that `ptaskd map` made it from, with spaces between them, or the item that its handler gets."""
    grants: dict[str, int | list[str]] = field(default_factory=dict, hash=False)
    """What it holds of each resource, or last held: an amount, or named items."""
    suspended: bool = False

    @property
    def command_base64(self) -> str | list[str] | None:
        """The exact bytes of a command that is not UTF-8, in the shape of `command`."""
        from base64 import b64encode

        words = [self.command] if isinstance(self.command, str) else self.command
        if not any(re.search("[\udc80-\udcff]", word) for word in words if not word.isascii()):
            return None
        encoded = [b64encode(os.fsencode(word)).decode() for word in words]
        return encoded[0] if isinstance(self.command, str) else encoded

    def to_json(self) -> dict[str, Any]:
        """The object that `list --json` prints."""
        exact = self.command_base64
        return _to_json(self) | ({"command_base64": exact} if exact else {})


@dataclass(frozen=True, slots=True)
class Attempt:
    """One run of a task. `cpu_time` is in seconds and `peak_memory` in bytes."""

    number: int
    host: str
    worker: int
    started_at: datetime
    finished_at: datetime | None
    reason: Reason | None
    error: str | None
    exit_code: int | None
    signal: int | None
    cpu_time: float | None
    peak_memory: int | None

    def to_json(self) -> dict[str, Any]:
        """The object that `show --json` prints for this attempt."""
        return _to_json(self)


def id_ranges(ids: Iterable[int]) -> Iterator[tuple[int, int]]:
    """The first and the last id of each run of consecutive ones, in order."""
    for _, pairs in groupby(enumerate(sorted(ids)), lambda pair: pair[1] - pair[0]):
        run = [task for _, task in pairs]
        yield run[0], run[-1]


def _to_json(record: Task | Attempt) -> dict[str, Any]:
    return {each.name: _json_value(getattr(record, each.name)) for each in fields(record)}


def _json_value(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat(timespec="microseconds")
    if isinstance(value, list):
        return [_json_value(item) for item in value]
    if isinstance(value, dict):
        return {_json_value(key): _json_value(item) for key, item in value.items()}
    if isinstance(value, str) and not value.isascii():
        return value.encode(errors="surrogateescape").decode(errors="replace")
    return value


def decode_command(kind: str, command: bytes) -> str | list[str]:
    """A stored command as users see it: a string, or an argv."""
    text = os.fsdecode(command)
    return text.split("\0") if kind in (Kind.ARGV, Kind.SCRIPT) else text


def join_inputs(items: Iterable[bytes]) -> str:
    """The `inputs` of a task that is made from these items. It is only a label, so a long one is cut."""
    joined = os.fsdecode(b" ".join(items))
    return joined if len(joined) <= MAX_INPUTS_TEXT else joined[: MAX_INPUTS_TEXT - 1] + "…"


def failure_cause(reason: str | None, exit_code: int | None, signal: int | None) -> str:
    """Why a task did not succeed, in a word or two. Only a cancelled one has no reason."""
    if reason == Reason.EXIT:
        return f"exit {exit_code}"
    if reason == Reason.SIGNAL and signal:
        return next((each.name for each in Signals if each == signal), f"signal {signal}")
    return str(reason or State.CANCELLED)


@lru_cache(maxsize=16)
def parse_json(text: str) -> Any:
    """Stored options or grants. Tasks in a row mostly share theirs, and so get one object. Do not change it."""
    return json.loads(text)
