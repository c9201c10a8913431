"""ptaskd status"""

import json
import sys

import click

from ptaskd.cli.options import (
    json_option,
)
from ptaskd.cli.output import say, write_lines
from ptaskd.cli.pool import open_session
from ptaskd.errors import NotRunning
from ptaskd.model.status import Status
from ptaskd.report import text
from ptaskd.report.status import status_lines


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the workers and the counts. Exits 3 if the pool is down.

    \b
    Example:
      ptaskd status --json | jq .counts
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
