"""A worker-pool daemon for Linux. `Client` and `Executor` are the ways in from Python.

The names in `__all__` are the whole public surface. They load on first use, so that the
command line pays only for what a command needs.
"""

TYPE_CHECKING = False  # not imported from typing, because Ctrl-C during an import here would show a traceback
if TYPE_CHECKING:
    from ptaskd.client import Client
    from ptaskd.client.executor.executor import Executor
    from ptaskd.errors import NoSuchTask, NotRunning, PtaskdError, StoreError, TaskFailed, UsageError, WaitTimeout
    from ptaskd.model.task import Attempt, Logs, Reason, State, Task

__version__ = "0.2.0"
__all__ = [
    "Attempt",
    "Client",
    "Executor",
    "Logs",
    "NoSuchTask",
    "NotRunning",
    "PtaskdError",
    "Reason",
    "State",
    "StoreError",
    "Task",
    "TaskFailed",
    "UsageError",
    "WaitTimeout",
]


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name in __all__:
        for module in ("errors", "model.task", "client", "client.executor.executor"):
            if found := getattr(import_module(f"ptaskd.{module}"), name, None):
                return found
    raise AttributeError(f"module 'ptaskd' has no attribute {name!r}")
