"""What the commands have in common: finding the pool, selections, task options and messages."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ptaskd.config.paths import Paths, find_pool
from ptaskd.model import units
from ptaskd.model.options import OPTIONS
from ptaskd.model.task import Selection, State, printable
from ptaskd.system import startup

if TYPE_CHECKING:
    from ptaskd.client.session import Session

Function = TypeVar("Function", bound=Callable[..., Any])


def say(message: str) -> None:
    with suppress(OSError):
        print(f"ptaskd: {printable(message)}", file=sys.stderr, flush=True)


def write_lines(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{line}\n" for line in lines)


def pool_paths(here: bool = False) -> Paths:
    """The pool that is named, or else the nearest; with `here`, the current directory's."""
    named = click.get_current_context().find_root().params.get("directory") or os.environ.get("PTASKD_DIR")
    paths = Paths(named or ".") if named or here else find_pool(os.getcwd())
    paths.await_repair()
    if named and os.geteuid() == 0 and os.path.isdir(paths.directory):
        owner = os.lstat(paths.state if os.path.lexists(paths.state) else paths.directory)
        if owner.st_uid != 0:
            startup.become(owner.st_uid, owner.st_gid)
    return paths


def session(strict: bool = False) -> "Session":
    from ptaskd.client.session import Session

    return Session(pool_paths(), strict)


class Duration(click.ParamType):  # type: ignore[type-arg]
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return units.duration(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def complete(what: str) -> Callable[[click.Context, click.Parameter, str], list[Any]]:
    def candidates(context: click.Context, _parameter: click.Parameter, incomplete: str) -> list[Any]:
        from ptaskd.cli import completion

        return completion.candidates(what, pool_paths, context, incomplete)

    return candidates


def stack(*decorators: Callable[[Any], Any]) -> Callable[[Function], Function]:
    return lambda function: reduce(lambda inner, decorate: decorate(inner), reversed(decorators), function)


def task_options(*names: str, without: Iterable[str] = ()) -> Callable[[Function], Function]:
    """The flags of some options of a task, or of all, from their one definition."""
    return stack(*(_flag(name) for name in names or OPTIONS if name not in without))


def _flag(name: str) -> Callable[[Any], Any]:
    option = OPTIONS[name]
    what = {"queue": "queues", "after": "ids", "after_any": "ids"}.get(name)
    return click.option(
        f"--{name.replace('_', '-')}",
        metavar=option.metavar,
        is_flag=option.metavar is None or None,  # with False, click makes the value optional and refuses "-5"
        multiple=option.repeatable,
        help=option.help + " Repeatable." * option.repeatable,
        shell_complete=complete(what) if what else None,
    )


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that the user gave."""
    return {name: value for name, value in flags.items() if value not in (None, ()) and value is not False}


selection_options = stack(
    click.argument("which", metavar="[ID|RANGE]...", nargs=-1, shell_complete=complete("ids")),
    click.option(
        "--state",
        metavar="S",
        multiple=True,
        shell_complete=complete("states"),
        help=f"One of {', '.join(State)}.",
    ),
    click.option("--queue", metavar="Q", shell_complete=complete("queues"), help="Only tasks of this queue."),
    click.option("--name", metavar="GLOB", help="Only tasks whose name matches."),
    click.option("--all", is_flag=True, help="Every task."),
)
runner_options = stack(
    click.option("-n", "-j", "--workers", metavar="N", help="How many tasks run at once. [default: the CPUs]"),
    click.option("--shell", metavar="SH", help="The shell for command lines. [default: bash]"),
    click.option("--handler", metavar="CMD", help="Lines are data for CMD, in place of {} or as its last word."),
    click.option("--call", metavar="MOD:FUNC", help="Lines are data for this Python function."),
    task_options("timeout", "retries", "retry_delay"),
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def selection(flags: dict[str, Any], older_than: float | None = None) -> Selection | None:
    """Takes the flags of `selection_options` out of `flags`."""
    from ptaskd.client import selection as selecting

    filters: Any = {name: flags.pop(name) for name in ("state", "queue", "name", "all")}
    return selecting.selection(flags.pop("which"), filters, older_than)
