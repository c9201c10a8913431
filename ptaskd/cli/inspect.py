"""list and show."""

import json
import sys
from collections.abc import Iterable
from typing import Any

import click

from ptaskd.cli.shared import complete, json_option, say, selection, selection_options, session, write_lines
from ptaskd.client import selection as selecting
from ptaskd.model.task import Selection, Task
from ptaskd.report import text
from ptaskd.report.details import details
from ptaskd.report.table import table

_QUEUED_SHOWN, _ENDED_SHOWN = 50, 20


@click.command("list")
@selection_options
@json_option
def list_tasks(as_json: bool, **flags: Any) -> None:
    """List the selected tasks, or what is open and what ended lately.

    With --json it prints every match, one object a line.

    \b
    Examples:
      ptaskd list --state failed
      ptaskd list --json | jq -r .command
    """
    chosen = selection(flags)
    with session() as pool:
        if as_json:
            write_lines(json.dumps(task.to_json()) for task in pool.tasks(pool.select(chosen or Selection())))
        elif chosen is not None:
            ids = pool.select(chosen)
            write_table(pool.tasks(ids), ids[-1] if ids else 0)
        else:
            with pool.store.snapshot():
                tasks = pool.store.queries.running() + pool.store.queries.lately(_QUEUED_SHOWN, _ENDED_SHOWN)
                hidden = sum(pool.store.stats.counts().values()) - len(tasks)
            write_table(sorted(tasks, key=lambda task: task.id), max((task.id for task in tasks), default=0))
            if hidden:
                sys.stdout.flush()
                say(f"and {hidden:,} more; 'ptaskd list --all' shows every task")


def write_table(tasks: Iterable[Task], last_id: int) -> None:
    if last_id:
        write_lines(table(tasks, last_id, text.width_of(sys.stdout), text.wants_colour(sys.stdout)))
    else:
        say("no tasks")


@click.command()
@click.argument("which", metavar="ID", shell_complete=complete("ids"))
@json_option
def show(which: str, as_json: bool) -> None:
    """Show one task, its attempts, and why it is not running yet.

    \b
    Example:
      ptaskd show 7
    """
    with session() as pool, pool.store.snapshot():
        task = pool.task(selecting.one(which))
        attempts, obstacles = pool.store.queries.attempts(task), pool.obstacles(task)
    if as_json:
        extra = {"history": [attempt.to_json() for attempt in attempts], "obstacles": obstacles}
        write_lines([json.dumps(task.to_json() | extra)])
    else:
        write_lines(details(task, attempts, obstacles, text.wants_colour(sys.stdout)))
