"""ptaskd list"""

import json
import sys
from typing import Any

import click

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


@click.command("list")
@selection_options
@click.option("--since", metavar="D", type=Duration(), help="Only tasks that are open, or ended in the last D.")
@json_option
def list_tasks(as_json: bool, **flags: Any) -> None:
    """List the selected tasks, or what is open and what ended lately.

    With --json it prints every match, one object a line.

    \b
    Examples:
      ptaskd list --since 12h
      ptaskd list --state failed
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
