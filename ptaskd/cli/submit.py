"""submit."""

import sys
from io import BufferedIOBase
from typing import Any

import click

from ptaskd.cli.shared import given, say, session, task_options, write_lines
from ptaskd.client import drafter
from ptaskd.client.session import Session
from ptaskd.errors import UsageError
from ptaskd.intake import lines
from ptaskd.task import Task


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
            ids = pool.submit([maker.draft(line[0] if line else argv)])
        else:
            ids = pool.submit(draft for some in lines.read(maker, file, null) for draft in some)
        if not wait:
            write_lines(map(str, ids))
        if not pool.is_up():
            say("the pool is stopped; the work is queued, and runs after 'ptaskd start'")
        if wait:
            sys.exit(_follow(pool, sorted(set(ids))))


def _follow(pool: Session, ids: list[int]) -> int:
    """Stdout is the tasks' own here, so the ids go to stderr. Returns the code of the first that fails."""
    from ptaskd.cli.logs import write_pieces
    from ptaskd.cli.wait import name_unsuccessful
    from ptaskd.client.logs import pieces

    if sys.stderr.isatty() and ids:
        say(f"task {ids[0]}" if len(ids) == 1 else f"tasks {ids[0]}-{ids[-1]}")
    write_pieces(pieces(pool, ids, follow=True), flush=True)
    failed = pool.store.queries.unsuccessful(ids)
    name_unsuccessful(pool, failed)
    return next((_exit_code(task) for task in pool.tasks(failed[:1])), 0)


def _exit_code(task: Task) -> int:
    return task.exit_code or (128 + task.signal if task.signal else 1)
