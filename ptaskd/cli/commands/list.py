"""ptaskd list"""

import json
import sys
from typing import Any

import click

from ptaskd.cli.help import Command
from ptaskd.cli.options import (
    Duration,
    json_option,
    pop_selection,
    selection_options,
)
from ptaskd.cli.output import say, write_lines
from ptaskd.cli.pool import open_session
from ptaskd.cli.tables import write_table
from ptaskd.model.task import Selection

_QUEUED_SHOWN, _ENDED_SHOWN = 50, 20


@click.command("list", cls=Command)
@selection_options
@click.option(
    "--since",
    metavar="DURATION",
    type=Duration(),
    help="List only the tasks that are queued or running, or that ended within this time, such as 12h.",
)
@json_option
def list_tasks(as_json: bool, **flags: Any) -> None:
    """List tasks and their states.

    \b
    Examples:
      ptaskd list
      ptaskd list --state failed

    Without a selection, it shows the running tasks, the first 50 that are queued and the last 20 that have ended.
    With --json it leaves none out, and prints one object a line. 'ptaskd ls' is the same command.

    \b
    More examples:
      ptaskd list --since 12h
      ptaskd list --json | jq -r .command
    """
    chosen = pop_selection(flags)
    with open_session() as session:
        if as_json:
            write_lines(json.dumps(task.to_json()) for task in session.tasks(session.select(chosen or Selection())))
        elif chosen is not None:
            ids = session.select(chosen)
            write_table(session, session.tasks(ids), ids[-1] if ids else 0)
        else:
            with session.store.snapshot():
                tasks = session.store.queries.running() + session.store.queries.next_and_latest(
                    _QUEUED_SHOWN, _ENDED_SHOWN
                )
                hidden = sum(session.store.stats.counts().values()) - len(tasks)
            tasks.sort(key=lambda task: task.id)
            write_table(session, tasks, tasks[-1].id if tasks else 0)
            if hidden:
                sys.stdout.flush()
                say(f"and {hidden:,} more; 'ptaskd list --all' shows every task")
