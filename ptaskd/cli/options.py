"""The arguments and flags that several commands take."""

import sys
from collections.abc import Callable, Iterable
from functools import reduce, wraps
from typing import Any, TypeVar

import click

from ptaskd.cli.help import OptionGroup
from ptaskd.errors import NoSuchTask, UnknownName
from ptaskd.model import units
from ptaskd.model.options import OPTIONS
from ptaskd.model.task import Reason, Selection, State

Function = TypeVar("Function", bound=Callable[..., Any])

_SELECTION = OptionGroup(
    "Selecting tasks",
    "Select tasks by an ID such as 7, a RANGE such as 3-9, an exact NAME, or 'last' for the tasks of your latest "
    "submit. You can give several. These options narrow that selection, or select among all tasks if you gave none.",
)
_TASK = OptionGroup(
    "Task options",
    "An attempt is one run of a task. A duration is written as 90 (seconds), 200ms, 10s, 5m, 1h30m or 7d.",
)


class Duration(click.ParamType):  # type: ignore[type-arg]
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return units.duration(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def complete(what: str) -> Callable[[click.Context, click.Parameter, str], list[Any]]:
    """A callback that completes "ids", "names", "queues", "states" or "reasons" in the shell."""

    def candidates(context: click.Context, _parameter: click.Parameter, incomplete: str) -> list[Any]:
        from ptaskd.cli.commands import completion

        return completion.candidates(what, context, incomplete)

    return candidates


def stack(*decorators: Callable[[Any], Any]) -> Callable[[Function], Function]:
    return lambda function: reduce(lambda inner, decorate: decorate(inner), reversed(decorators), function)


def task_options(*names: str, without: Iterable[str] = ()) -> Callable[[Function], Function]:
    """Add the flags for the named options of a task, or for all options if none is named."""
    return stack(*(_flag(name) for name in names or OPTIONS if name not in without))


def _flag(name: str) -> Callable[[Any], Any]:
    option = OPTIONS[name]
    what = {"name": "names", "queue": "queues", "after": "ids", "after_any": "ids"}.get(name)
    return _TASK.option(
        f"--{option.flag or name.replace('_', '-')}",
        name,
        metavar=option.metavar,
        is_flag=None if option.metavar else True,  # with False, click would make the value optional, and refuse "-5"
        multiple=option.repeatable,
        help=f"{option.help} Repeatable." if option.repeatable else option.help,
        shell_complete=complete(what) if what else None,
    )


def given_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that the user gave."""
    return {name: value for name, value in flags.items() if value not in (None, ()) and value is not False}


def correct_names(command: Callable[..., None]) -> Callable[..., None]:
    """Make the error for an unknown name show the whole command that was probably meant."""

    @wraps(command)
    def run(**parameters: Any) -> None:
        try:
            command(**parameters)
        except UnknownName as error:
            words = sys.argv[1:]
            after_command = _place_of_command(words) + 1
            meant = error.meant
            if not meant and " " in error.name and parameters.get("command", "") is None:
                meant = ["--command", error.name]
            if not meant or words[after_command:].count(error.name) != 1:
                raise
            from shlex import join

            place = words.index(error.name, after_command)
            words[place : place + 1] = meant
            if "state" not in parameters and (len(meant) > 1 or meant == ["--all"]):  # it takes one task, and no filter
                words[after_command - 1] = "list"
            raise NoSuchTask(f"{error.problem}; did you mean: ptaskd {join(words)}") from None

    return run


def _place_of_command(words: list[str]) -> int:
    name = click.get_current_context().info_name
    return words.index(name) if name in words else -1


selection_options = stack(
    correct_names,
    click.argument("which", metavar="[ID|RANGE|NAME|last]...", nargs=-1, shell_complete=complete("ids")),
    _SELECTION.option(
        "--state",
        metavar="STATE",
        multiple=True,
        shell_complete=complete("states"),
        help=f"Select only the tasks in this state: {', '.join(State)}. Repeatable.",
    ),
    _SELECTION.option(
        "--reason",
        metavar="REASON",
        multiple=True,
        shell_complete=complete("reasons"),
        help=f"Select only the tasks that failed for this reason: {', '.join(Reason)}. Repeatable.",
    ),
    _SELECTION.option(
        "--queue", metavar="QUEUE", shell_complete=complete("queues"), help="Select only the tasks of this queue."
    ),
    _SELECTION.option(
        "--name",
        metavar="PATTERN",
        shell_complete=complete("names"),
        help="Select only the tasks whose name matches this pattern, such as 'test-*'.",
    ),
    _SELECTION.option("--all", is_flag=True, help="Select every task."),
)
runner_options = stack(
    click.option(
        "-n", "-j", "--workers", metavar="N", help="How many tasks run at once. [default: the number of usable CPUs]"
    ),
    click.option("--shell", metavar="PROGRAM", help="The shell that runs each line. [default: bash]"),
    click.option(
        "--handler",
        metavar="CMD",
        help="Take each line as data for the command CMD, instead of running it. The line replaces {} in CMD, or "
        "else becomes its last argument.",
    ),
    click.option(
        "--call",
        metavar="MODULE:FUNCTION",
        help="Take each line as data for this Python function, such as work:handle for the function handle in work.py.",
    ),
    task_options("timeout", "retries", "retry_delay"),
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
dry_run_option = click.option(
    "--dry-run", is_flag=True, help="List the tasks that this would affect, and change nothing."
)
queue_argument = click.argument("queue", required=False, shell_complete=complete("queues"))


def pop_selection(flags: dict[str, Any], older_than: float | None = None) -> Selection | None:
    """Remove the flags of `selection_options` from `flags`, and return what they select."""
    from ptaskd.client.selection import parse_selection

    filters: Any = {name: flags.pop(name) for name in ("state", "reason", "queue", "name", "all")}
    return parse_selection(flags.pop("which"), filters, older_than, flags.pop("since", None))
