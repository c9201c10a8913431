"""The options of a task, defined once for `submit`, `edit`, JSON lines, settings and `Client`."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime, timedelta
from numbers import Real
from typing import Any, Literal, NamedTuple, TypedDict

from ptaskd.errors import UsageError, suggestion
from ptaskd.model import units
from ptaskd.model.task import MAX_ID, MAX_LINE, Task

MAX_TEXT = 4096
MAX_KEY = 512
MAX_NUMBER = 1_000_000_000
MAX_CPUS = 100_000

Duration = float | str | timedelta
Parser = Callable[[Any], Any]
Parents = int | str | Task | Sequence[int | str | Task]


class TaskOptions(TypedDict, total=False):
    """The keys of `OPTIONS`, for type checkers. None stands for an option that is not given."""

    name: str | None
    queue: str | None
    priority: int | None
    after: Parents | None
    after_any: Parents | None
    delay: Duration | None
    at: datetime | str | None
    timeout: Duration | None
    retries: int | None
    retry_delay: Duration | None
    unique: str | None
    needs: Mapping[str, int] | None
    env: Mapping[str, str] | None
    clean_env: bool | None
    cwd: str | os.PathLike[str] | None
    on_interrupt: Literal["requeue", "fail"] | None
    ok_exit: int | str | Collection[int] | None
    params: Mapping[str, str | float] | None
    max_memory: int | str | None
    max_cpus: float | Literal[""] | None
    nice: int | Literal[""] | None
    idle_timeout: Duration | None
    tty: bool | None
    on_finish: str | None


class Option(NamedTuple):
    parse: Parser
    metavar: str | None
    help: str
    repeatable: bool = False
    flag: str | None = None
    """Its name on the command line, if that is not its key."""


def utf8(value: str) -> bytes:
    """Encode text. Bytes that `os.fsdecode` turned into surrogates become those bytes again."""
    try:
        return value.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise ValueError(f"has {value[error.start]!r}, which is half of a character; give the whole one") from None


def text(value: object, longest: int = MAX_TEXT) -> str:
    """Text that the kernel can take as a path or an argument."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError(f"needs text that is not empty and has no NUL, not {value!r:.80}")
    if len(utf8(value)) > longest:
        raise ValueError(f"is longer than {longest} bytes")
    return value


def label(value: object) -> str:
    """Text that is indexed and shown: a name or a key. Stray bytes become escapes."""
    return utf8(text(value, MAX_KEY)).decode(errors="backslashreplace")


def word(value: object) -> str:
    """The name of a queue or a resource."""
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", value):
        raise ValueError(f"{value!r:.80} is not a name of up to 64 letters, digits, '_' and '-'")
    return value


def whole(least: int, most: int = MAX_NUMBER) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if isinstance(value, str) and re.fullmatch(r"[-+]?\d{1,19}", value):
            value = int(value)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise ValueError(f"{value!r:.80} is not a whole number from {least} to {most}")
        return value

    return parse


def switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{value!r:.80} is neither true nor false")
    return value


def id_range(value: object) -> tuple[int, int] | None:
    """The ids that `7` or `3-9` stands for, or None for anything else."""
    if not (match := re.fullmatch(r"(\d+)(?:-(\d+))?", str(value), re.ASCII)):
        return None
    if len(match[0]) > 80 or not (first := int(match[1])) <= (last := int(match[2] or match[1])) <= MAX_ID:
        raise ValueError(f"{match[0]:.80} is not an id or a range from a lower id to a higher one")
    return first, last


def _parents(value: object) -> list[tuple[int, int] | str]:
    values = value if isinstance(value, list | tuple | range | set) else [value]
    return [id_range(getattr(each, "id", each)) or _glob(each) for each in values]


def _glob(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{value!r:.80} is not an id, a range such as 3-9, or a name")
    return label(value)


def _pairs(value: object, default: str | None = None) -> Mapping[Any, Any]:
    """Accept a mapping, or a list of `KEY=VALUE` words. A KEY without `=` gets the value `default`."""
    if isinstance(value, Mapping):
        return value
    if not isinstance(value, list | tuple) or not all(isinstance(each, str) for each in value):
        raise ValueError('needs an object, such as {"NAME": 1}')
    if default is None and not all("=" in each for each in value):
        raise ValueError("needs the form NAME=VALUE")
    return dict(each.split("=", 1) if "=" in each else (each, default) for each in value)


def _needs(value: object) -> dict[str, int]:
    return {word(name): whole(1)(count) for name, count in _pairs(value, default="1").items()}


def _variables(value: object) -> dict[str, str]:
    variables = {}
    for name, content in _pairs(value).items():
        if "=" in text(name):
            raise ValueError(f"{name!r} is not the name of a variable")
        if type(content) not in (str, int, float) or b"\0" in utf8(str(content)):
            raise ValueError(f"the value of {name} must be a number or text without a NUL")
        variables[name] = str(content)
    return variables


def _params(value: object) -> dict[str, str]:
    params = {}
    for name, content in _pairs(value).items():
        if not isinstance(content, str | Real):
            raise ValueError(f"the value of {name!s:.80} must be text or a number, not {content!r:.80}")
        params[text(name, MAX_KEY)] = str(content).lower() if isinstance(content, bool) else str(content)
    if sum(len(utf8(name + content)) for name, content in params.items()) > MAX_LINE:
        raise ValueError("they are longer than 1 MiB together; put the data in a file and name the file")
    return params


def _exit_codes(value: object) -> list[int]:
    if isinstance(value, str):
        value = [code.strip() for code in value.split(",")]
    codes = value if isinstance(value, list | tuple | range | set | frozenset) else [value]
    if not codes:
        raise ValueError("needs at least one exit code, such as 0,1")
    return sorted({whole(0, 255)(code) for code in codes})


def _cpus(value: object) -> float:
    is_number = type(value) in (int, float) or (isinstance(value, str) and re.fullmatch(r"\d{0,9}\.?\d{1,9}", value))
    if not is_number or not ((cpus := float(str(value))) == 0 or 0.01 <= cpus <= MAX_CPUS):
        raise ValueError(f"{value!r:.80} is not a number of CPUs from 0.01 to {MAX_CPUS}, or 0 for no limit")
    return cpus


def _or_none(parse: Parser) -> Parser:
    """An empty value takes the option away, from a task that is edited or from the defaults of its queue."""
    return lambda value: None if isinstance(value, str) and not value else parse(value)


def _on_interrupt(value: object) -> str:
    if value not in ("requeue", "fail"):
        raise ValueError(f"{value!r:.80} is neither 'requeue' nor 'fail'")
    return str(value)


OPTIONS = {
    "name": Option(label, "NAME", "Give the task a name, by which you can select it later."),
    "queue": Option(word, "QUEUE", "Put the task in this queue. [default: default]"),
    "priority": Option(
        whole(-MAX_NUMBER), "N", "Tasks with a higher priority start first. It may be negative. [default: 0]"
    ),
    "after": Option(
        _parents,
        "TASKS",
        "Start only after these tasks have succeeded. Give an id, a range, a name, a pattern such as 'build-*', "
        "or 'last'.",
        True,
    ),
    "after_any": Option(
        _parents, "TASKS", "Start only after these tasks have ended, whether or not they succeeded.", True
    ),
    "delay": Option(units.duration, "DURATION", "Wait at least this long before starting."),
    "at": Option(units.moment, "TIME", "Do not start before this time, such as 14:30 or 2027-01-31T09:00."),
    "timeout": Option(units.duration, "DURATION", "End an attempt that runs for longer than this. 0 means no limit."),
    "retries": Option(whole(0), "N", "If the task fails, run it again up to this many times. [default: 0]"),
    "retry_delay": Option(
        units.duration,
        "DURATION",
        "Wait this long before the first retry. The wait doubles with each further retry. [default: 1s]",
    ),
    "unique": Option(label, "KEY", "Do not add the task if another with the same key is queued or running."),
    "needs": Option(
        _needs,
        "NAME=N",
        "Wait until this much of a resource is free, such as one GPU, and hold it while running. Resources are "
        "declared in ptaskd.toml.",
        True,
    ),
    "env": Option(_variables, "NAME=VALUE", "Set an environment variable for the task.", True),
    "clean_env": Option(
        switch, None, "Run with the pool's environment instead of yours, so that none of your variables are stored."
    ),
    "cwd": Option(text, "DIR", "Run the task in this directory."),
    "on_interrupt": Option(
        _on_interrupt,
        "requeue|fail",
        "If a stop or a crash of the pool cuts an attempt short, 'requeue' runs the task again, and 'fail' does "
        "not. [default: requeue]",
    ),
    "ok_exit": Option(_exit_codes, "CODES", "Count these exit codes as success, such as 0,1. [default: 0]"),
    "params": Option(
        _params,
        "NAME=VALUE",
        "Record a parameter of the task, which 'ptaskd results' shows as a column.",
        True,
        flag="param",
    ),
    "max_memory": Option(
        _or_none(units.size),
        "SIZE",
        "End an attempt whose processes together use more memory than this, such as 2G. 0 means no limit.",
    ),
    "max_cpus": Option(
        _or_none(_cpus),
        "N",
        "Slow the task down to this many CPUs, such as 0.5 or 4. The pool needs a cgroup of its own, as it has "
        "under its systemd unit.",
    ),
    "nice": Option(
        _or_none(whole(-20, 19)),
        "N",
        "Run at this niceness, from -20 to 19. A higher one leaves more CPU time to other programs.",
    ),
    "idle_timeout": Option(
        _or_none(units.duration), "DURATION", "End an attempt that has printed nothing for this long. 0 means no limit."
    ),
    "tty": Option(
        switch,
        None,
        "Run on a pseudo-terminal, so that the task prints as it would in your terminal. Its stderr becomes "
        "part of its stdout.",
    ),
    "on_finish": Option(
        _or_none(text),
        "CMD",
        "Run this shell line when the task has ended, whether or not it succeeded. It gets the task's JSON on stdin.",
    ),
}
PARSERS = {key: option.parse for key, option in OPTIONS.items()}

POLICY = ("timeout", "retries", "retry_delay", "on_interrupt")
"""The defaults of these options are read when an attempt runs, so a change affects tasks that are already queued."""


def parse_keys(given: Mapping[str, Any], parsers: Mapping[str, Parser], where: str = "") -> dict[str, Any]:
    """Parse each value of `given` with the parser of its key, and leave out those that are None."""
    parsed = {}
    for key, value in given.items():
        if key not in parsers:
            raise UsageError(f"{where}unknown key {key!r:.80}; {suggestion(str(key)[:80], parsers)}")
        if value is not None:
            try:
                parsed[key] = parsers[key](value)
            except ValueError as error:
                raise UsageError(f"{where}{key.replace('_', '-') if where == '--' else key}: {error}") from None
    if "delay" in parsed and "at" in parsed:
        raise UsageError(f"{where}delay and at both set the start; give one of them")
    return parsed


def parse_options(given: Mapping[str, Any]) -> dict[str, Any]:
    return parse_keys(given, PARSERS)


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Merge options, with `above` winning. Variables and params are combined, and a relative `cwd` is joined."""
    merged = {**below, **above}
    for key in ("env", "params"):
        if key in below and key in above:
            merged[key] = {**below[key], **above[key]}
    if "cwd" in below and "cwd" in above:
        merged["cwd"] = os.path.join(below["cwd"], above["cwd"])
    if "at" in above or "delay" in above:
        merged.pop("delay" if "at" in above else "at", None)
    return merged
