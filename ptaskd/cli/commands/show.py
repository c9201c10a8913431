"""ptaskd show"""

import json
import sys

import click

from ptaskd.cli.options import (
    complete,
    json_option,
)
from ptaskd.cli.output import write_lines
from ptaskd.cli.pool import open_session
from ptaskd.client.selection import parse_id
from ptaskd.report import text
from ptaskd.report.details import details


@click.command()
@click.argument("which", metavar="ID", shell_complete=complete("ids"))
@json_option
def show(which: str, as_json: bool) -> None:
    """Show one task, its attempts, and why it is not running yet.

    \b
    Example:
      ptaskd show 7
    """
    with open_session() as session, session.store.snapshot():
        task = session.task(parse_id(which))
        attempts, obstacles = session.store.queries.attempts(task), session.obstacles(task)
    if as_json:
        extra = {"history": [attempt.to_json() for attempt in attempts], "obstacles": obstacles}
        write_lines([json.dumps(task.to_json() | extra)])
    else:
        write_lines(details(task, attempts, obstacles, text.wants_colour(sys.stdout)))
