"""The flags with which `edit` and `retry` change a task."""

from typing import Any

from ptaskd.cli.help import OptionGroup
from ptaskd.cli.options import complete, given_flags, stack, task_options
from ptaskd.errors import UsageError

_EDIT = OptionGroup("Edit options", "These change the selected tasks, and so do the task options.")

edit_options = stack(
    _EDIT.option(
        "--command",
        metavar="LINE",
        help="Replace the task's command with this shell line. In a queue that takes data, replace its line of data.",
    ),
    _EDIT.option("--set-name", metavar="NAME", help="Give the task a new name."),
    _EDIT.option(
        "--set-queue", metavar="QUEUE", shell_complete=complete("queues"), help="Move the task to another queue."
    ),
    task_options(without=("name", "queue")),
    _EDIT.option(
        "--no-after", is_flag=True, help="Remove all of the task's dependencies, so that it waits for no other task."
    ),
    _EDIT.option("--no-tty", is_flag=True, help="Undo --tty, so that the task runs without a terminal."),
)


def given_changes(flags: dict[str, Any]) -> dict[str, Any]:
    """What the flags of `edit_options` ask for, by the keywords of `Client.edit`."""
    changes = {name.removeprefix("set_"): value for name, value in given_flags(flags).items()}
    for key in ("after", "after_any"):
        if changes.get(key) == ("",):
            changes[key] = []
    if changes.pop("no_tty", False):
        if "tty" in changes:
            raise UsageError("--tty and --no-tty contradict each other; give one of them")
        changes["tty"] = False
    return changes
