"""The keys of `ptaskd.toml`, each with the parser of its value. A parser raises ValueError.

`descriptions.py` says what each key means.
"""

import re
from typing import Any

from ptaskd.model import handler, options, units
from ptaskd.model.options import POLICY, Parser

MAX_WORKERS = 4096
MAX_SCHEDULES = 1000
_SHORTEST_PERIOD = 0.1
_LEAST_MAX_DISK = 1 << 20


def _tables(value: object) -> dict[str, Any]:
    if not isinstance(value, dict) or not all(isinstance(table, dict) for table in value.values()):
        raise ValueError("needs a table for each name, such as [queues.NAME], [resources.NAME] or [schedules.NAME]")
    return {options.word(name): table for name, table in value.items()}


def _items(value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or not value or len({str(item) for item in value}) < len(value):
        raise ValueError('needs a list of different items, such as ["0", "1"]')
    return tuple(options.text(str(item)) for item in value)


def _matching(pattern: str, message: str) -> Parser:
    def parse(value: object) -> str:
        if not isinstance(value, str) or not re.fullmatch(pattern, value):
            raise ValueError(message)
        return value

    return parse


def _fifo_mode(value: object) -> int:
    message = 'needs a quoted mode that lets the owner and at most a group write, such as "0620"'
    return int(_matching("0?6[0246]0", message)(value), 8)


def _load(value: object) -> float:
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?", value):
        value = float(value)
    if not isinstance(value, int | float) or isinstance(value, bool) or not value > 0:
        raise ValueError(f"{value!r:.80} is not a number above zero")
    return min(value, options.MAX_NUMBER)


def _lease(value: object) -> float:
    if (seconds := units.duration(value)) < 1:
        raise ValueError("must be at least 1s")
    return seconds


def _disk_size(value: object) -> int:
    if (size := units.size(value)) < _LEAST_MAX_DISK:
        raise ValueError('must be at least 1M; give a unit, as in "20G", or leave it out for no limit')
    return size


def _period(value: object) -> float:
    if (seconds := units.duration(value)) < _SHORTEST_PERIOD:
        raise ValueError("must be at least 100ms")
    return seconds


def _command(value: object) -> object:
    if not all(isinstance(word, str) for word in (value if isinstance(value, list) else [value])):
        raise ValueError('needs a shell line or a list of words, such as "./backup.sh" or ["rsync", "-a", "a", "b"]')
    return value


def _no_fixed_time(_value: object) -> None:
    raise ValueError('names one moment, and a schedule has many; for a time of day, write cron = "30 2 * * *"')


def _schedules(value: object) -> dict[str, Any]:
    if len(tables := _tables(value)) > MAX_SCHEDULES:
        raise ValueError(f"a pool has at most {MAX_SCHEDULES:,}; let one schedule submit several tasks")
    return tables


RUNNERS = {"handler", "call"}
INHERITED = (*POLICY, "fifo_mode", "fifo_group", "allow_shared_shell", "require_newline")
_LINE_KEYS: dict[str, Parser] = {
    "fifo": options.text,
    "handler": lambda value: handler.check(options.text(value, 1 << 16)),
    "call": _matching(r"[\w.-]+:[\w.]+", "needs the form MODULE:FUNCTION, such as work:handle for work.py"),
    "fifo_mode": _fifo_mode,
    "fifo_group": lambda value: options.text(str(value) if type(value) is int else value),
    "allow_shared_shell": options.switch,
    "require_newline": options.switch,
}
QUEUE_KEYS: dict[str, Parser] = {
    **_LINE_KEYS,
    **{key: parse for key, parse in options.PARSERS.items() if key != "queue"},
    "limit": options.whole(1),
    "rate": units.spacing,
}
RESOURCE_KEYS: dict[str, Parser] = {
    "items": _items,
    "amount": options.whole(1),
    "share": options.whole(1),
    "env": _matching(r"[A-Za-z_][A-Za-z0-9_]*", "needs the name of a variable"),
}
SCHEDULE_KEYS: dict[str, Parser] = {
    **options.PARSERS,
    "at": _no_fixed_time,
    "command": _command,
    "cron": options.text,
    "every": _period,
    "timezone": options.text,
    "overlap": options.switch,
    "catch_up": options.switch,
}
TOP_KEYS: dict[str, Parser] = {
    **_LINE_KEYS,
    **{key: options.PARSERS[key] for key in POLICY},
    "workers": options.whole(1, MAX_WORKERS),
    "shell": options.text,
    "python": options.text,
    "max_calls": options.whole(1),
    "grace": units.duration,
    "on_finish": options.text,
    "max_load": _load,
    "min_free_memory": units.size,
    "max_output": units.size,
    "keep": units.duration,
    "keep_failed": units.duration,
    "max_disk": _disk_size,
    "log_format": _matching("text|json", 'needs "text" or "json"'),
    "store": _matching(r"postgres(ql)?://[^\0]*", "needs a postgresql:// URL; leave it out for SQLite"),
    "host": options.label,
    "lease": _lease,
    "queues": _tables,
    "resources": _tables,
    "schedules": _schedules,
}
