"""A pool imports all that it will need as it starts, since an upgrade may replace the files under it."""

from importlib import import_module

from ptaskd.config.settings import Settings
from ptaskd.pool.gates import closed_load_gate

_IMPORTED_LATE = (
    "ptaskd.system.cpus",
    "ptaskd.store.changes",
    "ptaskd.store.payloads",
    "ptaskd.store.calls",
    "difflib",
)
"""The modules that code shared with commands imports only on use, so that commands start quickly."""


def preload(settings: Settings) -> None:
    """Import the late modules. Call it before the first worker is forked, so that workers share the memory."""
    for name in _IMPORTED_LATE:
        import_module(name)
    if settings.schedules:  # even with `every` here, the definition in force may be another host's `cron`
        import_module("cronsim")
        import_module("zoneinfo")
    closed_load_gate(settings._replace(max_load=None))  # it imports psutil if these settings need it
