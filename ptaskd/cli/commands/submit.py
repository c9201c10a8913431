"""ptaskd submit"""

import gc
import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from io import BufferedIOBase
from typing import TYPE_CHECKING, Any

import click

from ptaskd.cli.options import (
    given_flags,
    task_options,
)
from ptaskd.cli.output import say, write_lines
from ptaskd.cli.pool import command_line, open_session_to_submit
from ptaskd.cli.submit_arguments import CommandWithArgv
from ptaskd.client.session import Session
from ptaskd.client.submission import collect, make_drafter
from ptaskd.errors import StoreAway, UsageError
from ptaskd.intake import lines
from ptaskd.model.task import Draft, Task

if TYPE_CHECKING:
    from ptaskd.store.waits import Totals


def _complete_file(_context: click.Context, _parameter: click.Parameter, incomplete: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    return [CompletionItem(incomplete, type="file")]


@click.command(cls=CommandWithArgv)
@click.argument("line", metavar="['SHELL LINE' | [--] CMD ARG...]", nargs=-1, shell_complete=_complete_file)
@click.option(
    "--file",
    metavar="FILE",
    type=click.File("rb"),
    help="Add a task for each line of FILE, or of stdin if FILE is -. If any line is bad, no task is added.",
)
@click.option(
    "-0",
    "--null",
    is_flag=True,
    help="With --file, read items that end in a NUL byte instead of lines, as 'find -print0' writes them.",
)
@task_options()
@click.option(
    "--wait", is_flag=True, help="Wait for the task, print its output as it comes, and exit with its exit code."
)
def submit(line: tuple[str, ...], file: BufferedIOBase | None, null: bool, wait: bool, **flags: Any) -> None:
    """Add a task to the pool, and print its id.

    \b
    Examples:
      ptaskd submit sleep 2
      ptaskd submit --name build 'make -j2 > build.log'

    Give either one quoted SHELL LINE, which a shell runs, or a program CMD and its arguments ARG, which no shell
    reads again. Put the options before the program. The task runs in your present directory, with your environment.
    If the pool keeps its tasks in PostgreSQL, the task gets the pool's environment instead.

    The id is printed once the task is safely on disk. If the pool is stopped, the task runs after the next 'ptaskd
    start'.

    \b
    More examples:
      ptaskd submit --after build --retries 3 -- rsync -a out/ backup/
      ptaskd submit --file commands.txt
    """
    argv = click.get_current_context().obj
    if len(line) + (argv is not None) + (file is not None) != 1:
        raise UsageError(
            "give one of a command, a quoted shell line or --file, as in: " + command_line("submit", "sleep", "2")
        )
    if null and file is None:
        raise UsageError("-0 is about the items of a file; add --file, or put -- before a program that takes -0")
    with open_session_to_submit() as session:
        drafter = make_drafter(session, given_flags(flags))
        if file is None:
            drafts = collect([drafter.draft(line[0] if line else argv)])
        else:
            gc.disable()  # the collector would scan all the drafts again and again, and find no garbage
            drafts = collect(draft for some in lines.read(drafter, file, null) for draft in some)
            gc.freeze()
            gc.enable()
        if not wait:
            write_lines(map(str, session.submit(drafts)))
            explain_delay(session, drafts)
            return
        from ptaskd.store.waits import Waits

        totals = Waits(session.store).totals()
        ids = session.submit(drafts)
        try:
            explain_delay(session, drafts)
            if file is None and _has_input():
                say("stdin is not passed on to the task; put the data in a file, and redirect it in the command")
            sys.exit(_follow(session, sorted(set(ids)), totals))
        except KeyboardInterrupt:
            if ids:
                which = str(ids[0]) if len(ids) == 1 else f"{min(ids)}-{max(ids)}"
                say(
                    f"the work goes on; follow it with 'ptaskd logs -f {which}', or end it with 'ptaskd cancel {which}'"
                )
            raise


def explain_delay(session: Session, drafts: Sequence[Draft]) -> None:
    """The tasks are stored by now, so a store that has gone away is no failure."""
    with suppress(StoreAway):
        if not session.is_up():
            say("the pool is stopped; the work is queued, and runs after 'ptaskd start'")
        if paused := session.store.stats.paused():
            for queue in sorted({draft.options["queue"] for draft in drafts}.intersection(paused)):
                say(f"queue {queue} is paused; the work is queued, and runs after 'ptaskd resume {queue}'")


def _has_input() -> bool:
    """Whether stdin is a pipe or a file, and not a terminal or /dev/null."""
    mode = os.fstat(0).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def _follow(session: Session, ids: list[int], totals: "Totals") -> int:
    """Stream the tasks' output, and return the exit code of the first that fails. The ids go to stderr."""
    from ptaskd.cli.commands.logs import write_output
    from ptaskd.cli.commands.wait import report_failures
    from ptaskd.client.logs import read_output
    from ptaskd.client.wait import Waiter
    from ptaskd.report.text import MOST_NAMED

    if sys.stderr.isatty() and ids:
        say(f"task {ids[0]}" if len(ids) == 1 else f"tasks {ids[0]}-{ids[-1]}")
    with Waiter(session, most_failures=MOST_NAMED) as waiter:
        waiter.track(ids, totals)
        write_output(read_output(session, ids, waiter=waiter), flush=True)
        result = waiter.until_ended()
    report_failures(result)
    if result.tasks:
        return _exit_code(result.tasks[0])
    return 1 if result.pruned else 0


def _exit_code(task: Task) -> int:
    return task.exit_code or (128 + task.signal if task.signal else 1)
