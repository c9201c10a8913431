"""cancel, retry, edit, pause, resume and prune."""

from typing import Any

import click

from ptaskd.cli.inspect import write_table
from ptaskd.cli.shared import Duration, complete, given, say, selection, selection_options, session, task_options
from ptaskd.client.selection import required
from ptaskd.client.session import Session
from ptaskd.report.text import plural

_dry_run = click.option("--dry-run", is_flag=True, help="List what would change, and change nothing.")
_queue = click.argument("queue", required=False, shell_complete=complete("queues"))


@click.command()
@selection_options
@_dry_run
def cancel(dry_run: bool, **flags: Any) -> None:
    """Cancel queued tasks, and end running ones as stop does.

    \b
    Examples:
      ptaskd cancel 3-9
      ptaskd cancel --state queued --name 'test-*' --dry-run
    """
    chosen = required(selection(flags), "cancel")
    with session() as pool:
        _report(pool, pool.cancel(chosen, dry_run), "cancel", "cancelled", dry_run)


@click.command()
@selection_options
@_dry_run
def retry(dry_run: bool, **flags: Any) -> None:
    """Queue ended tasks again, under the same ids.

    Tasks that failed only for depending on them come too. A task that succeeded is retried only when
    it is named by id.

    \b
    Example:
      ptaskd retry --state failed
    """
    chosen = required(selection(flags), "retry")
    with session() as pool:
        _report(pool, pool.retry(chosen, dry_run), "retry", "retried", dry_run)


@click.command()
@selection_options
@click.option("--command", metavar="LINE", help="A new shell line, or a new data item.")
@click.option("--set-name", metavar="NAME", help="A new name.")
@click.option("--set-queue", metavar="Q", shell_complete=complete("queues"), help="Another queue.")
@task_options(without=("name", "queue"))
@_dry_run
def edit(dry_run: bool, set_name: str | None, set_queue: str | None, **flags: Any) -> None:
    """Change the command or options of tasks that are not running.

    After an id, --name and --queue are the new values. Without one they select, and --set-name and
    --set-queue change. An empty --after '' or --after-any '' removes those dependencies.

    \b
    Examples:
      ptaskd edit 7 --command 'make -j2' --name build
      ptaskd edit --queue thumbs --state queued --priority 5
    """
    new = {"name": set_name, "queue": set_queue}
    for key in new if flags["which"] else ():
        if new[key] is None:
            new[key], flags[key] = flags[key], None
    chosen = required(selection(flags), "edit")
    changes = given(flags | new)
    for key in ("after", "after_any"):
        if changes.get(key) == ("",):
            changes[key] = []
    with session(strict=True) as pool:
        _report(pool, pool.edit(chosen, changes, dry_run), "edit", "edited", dry_run)


@click.command()
@_queue
def pause(queue: str | None) -> None:
    """Start no more tasks, of one queue or of all. Running ones go on.

    \b
    Example:
      ptaskd pause thumbs
    """
    with session() as pool:
        pool.set_paused(queue, True)
    say(f"paused {f'queue {queue}' if queue else 'every queue'}")


@click.command()
@_queue
def resume(queue: str | None) -> None:
    """Go on starting tasks, of one queue or of all.

    \b
    Example:
      ptaskd resume thumbs
    """
    with session() as pool:
        pool.set_paused(queue, False)
    say(f"resumed {f'queue {queue}' if queue else 'every queue'}")


@click.command()
@selection_options
@click.option("--older-than", metavar="D", type=Duration(), help="Only tasks that ended more than D ago.")
@_dry_run
def prune(older_than: float | None, dry_run: bool, **flags: Any) -> None:
    """Delete ended tasks and their output, and give the space back.

    A task that an open one depends on stays.

    \b
    Example:
      ptaskd prune --state succeeded --older-than 7d
    """
    chosen = required(selection(flags, older_than), "prune")
    with session() as pool:
        _report(pool, pool.prune(chosen, dry_run), "prune", "pruned", dry_run)


def _report(pool: Session, ids: list[int], verb: str, past: str, dry_run: bool) -> None:
    if dry_run and ids:
        write_table(pool.tasks(ids), ids[-1])
    say(f"{f'would {verb}' if dry_run else past} {plural(len(ids), 'task')}")
