"""ptaskd status"""

import json
import sys

import click

from ptaskd.cli.help import Command
from ptaskd.cli.options import (
    json_option,
)
from ptaskd.cli.output import say, write_lines
from ptaskd.cli.pool import open_session
from ptaskd.errors import NotRunning
from ptaskd.model.status import Status
from ptaskd.report import text
from ptaskd.report.status import status_lines


@click.command(cls=Command)
@json_option
def status(as_json: bool) -> None:
    """Show the pool's workers, and how many tasks are in each state.

    \b
    Examples:
      ptaskd status
      ptaskd status --json | jq .counts

    It exits 0 if the pool is running, and 3 if it is not.
    """
    try:
        with open_session() as session:
            found = session.status()
        lines = list(status_lines(found, text.width_of(sys.stdout), text.wants_colour(sys.stdout)))
    except NotRunning as error:
        found, lines = Status.without_pool(str(error)), ["NOK"]
    for warning in found.warnings:
        say(warning)
    write_lines([json.dumps(found.to_json())] if as_json else lines)
    sys.exit(0 if found.running else NotRunning.exit_code)
