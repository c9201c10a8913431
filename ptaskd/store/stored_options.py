"""The `options` column of a task, and what keeps the first release from mishandling options that it does not know.

Its `edit` would drop them. So a column that has one begins with the key `newer`, and a trigger refuses any update
that removes this key. Its workers would ignore them. That does no harm to a label, but a task whose result depends
on such an option also needs a resource that no host has (`lanes.FENCE`), which this code does not ask for.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ptaskd.model.options import POLICY
from ptaskd.store import schema
from ptaskd.store.migrations import Migrations

_FOR_NEWER_WORKERS = ("max_memory", "max_cpus", "nice", "idle_timeout", "tty", "on_finish")
_NEWER = {"ok_exit": "--ok-exit", "inputs": "'ptaskd map'", "params": "--param"} | {
    key: "--" + key.replace("_", "-") for key in _FOR_NEWER_WORKERS
}
"""The options that the first release does not know, and what a user calls each."""
KEPT_OPTIONS = (
    "function", "handler", "call", "cwd", "env", "berth", "variant", "block", "item_digests", *POLICY, *_NEWER
)  # fmt: skip
"""The options that no statement looks at. The others have columns of their own."""


def encode(options: Mapping[str, Any]) -> str:
    """An edit that takes the last newer option away must leave the key `newer`, or the trigger would refuse it."""
    kept = {key: options[key] for key in KEPT_OPTIONS if key in options and _has_effect(key, options[key])}
    if "on_finish" in kept:
        kept["has_hook"] = True  # see `schema.newer_options`
    is_newer = "newer" in options or "function" in kept or not _NEWER.keys().isdisjoint(kept)
    return json.dumps({"newer": True, **kept} if is_newer else kept)


def is_call(encoded: str) -> bool:
    """Whether these are the options of a task that calls a Python function. It is quicker than parsing them."""
    return encoded.startswith(schema.START_OF_CALL)


def needs_newer_worker(options: Mapping[str, Any]) -> bool:
    fencing = options.keys() & ("function", "block", *_FOR_NEWER_WORKERS)
    return any(_has_effect(key, options[key]) for key in fencing) or any(options.get("ok_exit", ()))


def _has_effect(key: str, value: object) -> bool:
    """A limit of 0, `tty = false` and an empty value are as good as no option. A niceness of 0 is not."""
    if key not in _FOR_NEWER_WORKERS:
        return True
    return value is not None if key == "nice" else bool(value)


def require_support(migrations: Migrations, each_task: Iterable[Mapping[str, Any]]) -> None:
    """Refuse newer options beside a running pool of the first release."""
    checked = None
    for options in each_task:
        if "function" in options:
            migrations.require(schema.CALLS, "ptaskd.Executor")
            return
        if options is not checked and (features := [name for key, name in _NEWER.items() if key in options]):
            migrations.require(schema.NEWER_OPTIONS, features[0])
            return
        checked = options
