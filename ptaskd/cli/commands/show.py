"""ptaskd show"""

import json
import sys

import click

from ptaskd.cli.help import Command
from ptaskd.cli.options import (
    complete,
    correct_names,
    json_option,
)
from ptaskd.cli.output import say, write_lines
from ptaskd.cli.pool import open_session
from ptaskd.client.selection import parse_one
from ptaskd.report import text
from ptaskd.report.details import details


@click.command(cls=Command)
@correct_names
@click.argument("which", metavar="[ID|NAME|last]", required=False, shell_complete=complete("ids"))
@json_option
def show(which: str | None, as_json: bool) -> None:
    """Show the details of one task.

    \b
    Examples:
      ptaskd show 7
      ptaskd show build

    It shows the task's command, its state and each of its attempts (runs). For a queued task, it says what the task
    is waiting for.

    Give the task's ID or its NAME, or 'last' for the task that you submitted last. If several tasks fit, it shows the
    latest of them. With no argument, it shows the pool's latest task.
    """
    with open_session() as session, session.store.snapshot():
        task_id, count = session.select_one(None if which is None else parse_one(which))
        task = session.task(task_id)
        attempts, obstacles = session.store.queries.attempts(task), session.obstacles(task)
        options = session.settings.policy(task.queue, session.store.queries.options(task.id))
    if which is None:
        say(f"the latest task is {task.id}")
    elif count > 1:
        say(f"{which!r} stands for {count:,} tasks, of which the latest is {task.id}")
    if as_json:
        extra = {"history": [attempt.to_json() for attempt in attempts], "obstacles": obstacles}
        write_lines([json.dumps(task.to_json() | extra)])
    else:
        write_lines(details(task, attempts, obstacles, text.wants_colour(sys.stdout), options))
