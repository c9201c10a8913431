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

_NEWER = {"ok_exit": "--ok-exit", "inputs": "'ptaskd map'", "params": "--param"}
"""The options that the first release does not know, and what a user calls each."""
KEPT_OPTIONS = ("handler", "call", "cwd", "env", "berth", "variant", "block", "item_digests", *POLICY, *_NEWER)
"""The options that no statement looks at. The others have columns of their own."""


def encode(options: Mapping[str, Any]) -> str:
    kept = {key: options[key] for key in KEPT_OPTIONS if key in options}
    return json.dumps(kept if _NEWER.keys().isdisjoint(kept) else {"newer": True, **kept})


def needs_newer_worker(options: Mapping[str, Any]) -> bool:
    return "block" in options or any(options.get("ok_exit", ()))


def require_support(migrations: Migrations, each_task: Iterable[Mapping[str, Any]]) -> None:
    """Refuse newer options beside a running pool of the first release."""
    checked = None
    for options in each_task:
        if options is not checked and (features := [name for key, name in _NEWER.items() if key in options]):
            migrations.require(schema.NEWER_OPTIONS, features[0])
            return
        checked = options
