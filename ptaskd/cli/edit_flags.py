"""The flags with which `edit` and `retry` change a task."""

from typing import Any

import click

from ptaskd.cli.options import complete, given_flags, stack, task_options
from ptaskd.errors import UsageError

edit_options = stack(
    click.option("--command", metavar="LINE", help="A new shell line, or a new data item."),
    click.option("--set-name", metavar="NAME", help="A new name."),
    click.option("--set-queue", metavar="Q", shell_complete=complete("queues"), help="Another queue."),
    task_options(without=("name", "queue")),
    click.option("--no-after", is_flag=True, help="Drop the dependencies."),
    click.option("--no-tty", is_flag=True, help="Run on pipes again."),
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
