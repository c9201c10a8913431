"""ptaskd health"""

import json
import sys

import click

from ptaskd.cli.options import json_option
from ptaskd.cli.output import write_lines
from ptaskd.cli.pool import pool_paths
from ptaskd.client.health import read_health
from ptaskd.errors import NotRunning
from ptaskd.model.escaping import printable
from ptaskd.model.health import Check, Health, Problem


@click.command()
@json_option
def health(as_json: bool) -> None:
    """Check that the pool can do its work, within 2 seconds.

    It exits 0 if so; 1, with a sentence for each problem, if not; and 3 if the pool is down.
    A long task or a pause is no problem.

    \b
    Example:
      ptaskd health || echo 'the pool needs a look' | mail root
    """
    try:
        found = read_health(pool_paths())
    except NotRunning as error:
        found = Health(False, [Problem(Check.SUPERVISOR, str(error))])
    sentences = [f"{check}: {printable(message)}" for check, message in found.problems]
    write_lines([json.dumps(found.to_json())] if as_json else sentences or ["OK"])
    sys.exit(0 if found.ok else 1 if found.running else NotRunning.exit_code)
