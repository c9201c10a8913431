"""ptaskd run"""

import os
import shlex
from functools import partial
from typing import Any

import click

from ptaskd.cli.batch import batch_options, end_on_interrupt, make_options, run_batch
from ptaskd.cli.help import Command
from ptaskd.cli.options import given_flags, runner_options, task_options
from ptaskd.errors import UsageError
from ptaskd.model.options import PARSERS, parse_keys

_FOR_TASKS = ("ok_exit", "max_memory", "max_cpus", "nice", "idle_timeout", "tty", "on_finish")


@click.command(cls=Command, context_settings={"allow_extra_args": True})
@click.argument("file", required=False, type=click.Path(allow_dash=True, readable=False))
@runner_options
@task_options(*_FOR_TASKS)
@click.option(
    "-0",
    "--null",
    is_flag=True,
    help="Read items that end in a NUL byte instead of lines, as 'find -print0' writes them.",
)
@click.option(
    "--script/--lines",
    default=None,
    help="Read FILE as a task script, or as one task a line. [default: a script if it defines register_tasks]",
)
@batch_options
def run(**flags: Any) -> None:
    """Run the commands in a file, in parallel.

    \b
    Examples:
      ptaskd run commands.txt -n 4
      ptaskd run commands.txt --record run1 --resume

    It needs no pool. It prints each task's output when that task ends, and exits 0 only if every task succeeded.

    Each line of FILE is one shell command. With --handler or --call, each line is data for that program or function
    instead. Give - as FILE to read stdin, which is also the default with those two options.

    FILE may also be a task script: a bash script that defines the function register_tasks, which calls 'run_task NAME
    CMD ARG...' once for each task.

    \b
    More examples:
      ptaskd run tasks.sh -n 4
      find . -name '*.log' -print0 | ptaskd run -0 --handler 'gzip --'
    """
    end_on_interrupt()
    from ptaskd.batch.file import open_file

    if others := click.get_current_context().args:
        raise UsageError(_advice_for_several([flags["file"], *others], flags))
    if flags["file"] is None:
        if flags["handler"] is None and flags["call"] is None:
            raise UsageError("run needs a FILE of tasks; name one, or - for stdin")
        flags["file"] = "-"
    for_tasks = parse_keys(given_flags({name: flags.pop(name) for name in _FOR_TASKS}), PARSERS, "--")
    options = make_options(flags, for_tasks)
    run_batch(options, partial(open_file, options))


def _advice_for_several(words: list[str], flags: dict[str, Any]) -> str:
    """The error for several FILEs. After `run --handler CMD *.tmp`, the user most likely means the names as items."""
    cause = f"run reads its tasks from one FILE, and was given {len(words):,}"
    listed = shlex.join(words) if len(words) <= 5 else f"{shlex.join(words[:2])} ..."
    for name in ("handler", "call"):
        if flags[name]:
            command = f"printf '%s\\0' {listed} | ptaskd run -0 --{name} {shlex.quote(flags[name])} -"
            return f"{cause}; to make each name an item, write: {command}"
    if all(map(os.path.exists, words)):
        return f"{cause}; to run the lines of all, write: cat {listed} | ptaskd run -"
    return f"{cause}; to run a command, write: echo {shlex.quote(listed)} | ptaskd run -"
