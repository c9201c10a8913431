"""submit."""

import gc
import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from io import BufferedIOBase
from typing import TYPE_CHECKING, Any

import click

from ptaskd.cli.shared import given, say, session, task_options, write_lines
from ptaskd.client import drafter
from ptaskd.client.session import Session, collect
from ptaskd.errors import StoreAway, UsageError
from ptaskd.intake import lines
from ptaskd.model.task import Draft, Task

if TYPE_CHECKING:
    from ptaskd.store.waits import Totals


class KeepsArgv(click.Command):
    """Words after `--` are an argv, even one word, so they are set aside before click sees them."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            args, ctx.obj = args[: args.index("--")], args[args.index("--") + 1 :]
        return super().parse_args(ctx, args)


@click.command(cls=KeepsArgv)
@click.argument("line", metavar="['SHELL LINE' | -- CMD ARG...]", nargs=-1)
@click.option("--file", metavar="F", type=click.File("rb"), help="Take lines from F (- is stdin), all or none.")
@click.option("-0", "--null", is_flag=True, help="The items of F end in NUL, and are kept exactly.")
@task_options()
@click.option("--wait", is_flag=True, help="Stream the output, and exit with the task's code.")
def submit(line: tuple[str, ...], file: BufferedIOBase | None, null: bool, wait: bool, **flags: Any) -> None:
    """Add tasks, and print their ids once they are on disk.

    \b
    Examples:
      ptaskd submit --name build 'make -j2 > build.log'
      ptaskd submit --after build --retries 3 -- rsync -a out/ backup/
      ptaskd submit --file commands.txt
    """
    argv = click.get_current_context().obj
    if len(line) > 1:
        raise UsageError("a shell line is one word; quote it, or put -- before a program and its arguments")
    if len(line) + (argv is not None) + (file is not None) != 1:
        raise UsageError("give one of a quoted shell line, -- and a program with its arguments, or --file")
    if null and file is None:
        raise UsageError("-0 is about the items of a file; add --file")
    with session(strict=True) as pool:
        maker = drafter(pool, given(flags))
        if file is None:
            drafts = collect([maker.draft(line[0] if line else argv)])
        else:
            gc.disable()  # it would pass over all the drafts again and again, and find no garbage
            drafts = collect(draft for some in lines.read(maker, file, null) for draft in some)
            gc.freeze()
            gc.enable()
        if not wait:
            write_lines(map(str, pool.submit(drafts)))
            _explain_delay(pool, drafts)
            return
        from ptaskd.store.waits import Waits

        totals = Waits(pool.store).totals()
        ids = pool.submit(drafts)
        try:
            _explain_delay(pool, drafts)
            if file is None and _has_input():
                say("stdin is not passed on to the task; put the data in a file, and redirect it in the command")
            sys.exit(_follow(pool, sorted(set(ids)), totals))
        except KeyboardInterrupt:
            if ids:
                which = str(ids[0]) if len(ids) == 1 else f"{min(ids)}-{max(ids)}"
                say(
                    f"the work goes on; follow it with 'ptaskd logs -f {which}', or end it with 'ptaskd cancel {which}'"
                )
            raise


def _explain_delay(pool: Session, drafts: Sequence[Draft]) -> None:
    """The tasks are stored by now, so a store that has gone away is no failure."""
    with suppress(StoreAway):
        if not pool.is_up():
            say("the pool is stopped; the work is queued, and runs after 'ptaskd start'")
        if paused := pool.store.stats.paused():
            for queue in sorted({draft.options["queue"] for draft in drafts}.intersection(paused)):
                say(f"queue {queue} is paused; the work is queued, and runs after 'ptaskd resume {queue}'")


def _has_input() -> bool:
    """Whether stdin is a pipe or a file, and not a terminal or /dev/null."""
    mode = os.fstat(0).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def _follow(pool: Session, ids: list[int], totals: "Totals") -> int:
    """Stdout is the tasks' own here, so the ids go to stderr. Returns the code of the first that fails."""
    from ptaskd.cli.logs import write_pieces
    from ptaskd.cli.wait import name_unsuccessful
    from ptaskd.client.logs import pieces
    from ptaskd.client.wait import Waiter
    from ptaskd.report.text import MOST_NAMED

    if sys.stderr.isatty() and ids:
        say(f"task {ids[0]}" if len(ids) == 1 else f"tasks {ids[0]}-{ids[-1]}")
    with Waiter(pool, most_failures=MOST_NAMED) as waiter:
        waiter.track(ids, totals)
        write_pieces(pieces(pool, ids, waiter=waiter), flush=True)
        verdict = waiter.until_ended()
    name_unsuccessful(verdict)
    if verdict.tasks:
        return _exit_code(verdict.tasks[0])
    return 1 if verdict.pruned else 0


def _exit_code(task: Task) -> int:
    return task.exit_code or (128 + task.signal if task.signal else 1)
