"""A worker-pool daemon for Linux. `Client` is the way in from Python.

The names in `__all__` are the whole public surface. They load on first use, so that the
command line pays only for what a command needs.
"""

from importlib import import_module

TYPE_CHECKING = False  # importing `typing` would lengthen the moment in which Ctrl-C still gives a traceback
if TYPE_CHECKING:
    from ptaskd.client import Client
    from ptaskd.errors import (
        NoSuchTask,
        NotRunning,
        PtaskdError,
        StoreError,
        UsageError,
        WaitTimeout,
    )
    from ptaskd.task import Attempt, Logs, Reason, State, Task

__version__ = "0.1.0"
__all__ = [
    "Attempt",
    "Client",
    "Logs",
    "NoSuchTask",
    "NotRunning",
    "PtaskdError",
    "Reason",
    "State",
    "StoreError",
    "Task",
    "UsageError",
    "WaitTimeout",
]


def __getattr__(name: str) -> object:
    if name in __all__:
        for module in ("errors", "task", "client"):
            if found := getattr(import_module(f"ptaskd.{module}"), name, None):
                return found
    raise AttributeError(f"module 'ptaskd' has no attribute {name!r}")
