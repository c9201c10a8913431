"""ptaskd health"""

import json
import sys

import click

from ptaskd.cli.help import Command
from ptaskd.cli.options import json_option
from ptaskd.cli.output import for_this_pool, write_lines
from ptaskd.cli.pool import pool_paths
from ptaskd.client.health import read_health
from ptaskd.errors import NotRunning
from ptaskd.model.escaping import printable
from ptaskd.model.health import Check, Health, Problem

_SECONDS_TO_FIND_POOL = 0.1


@click.command(cls=Command)
@json_option
def health(as_json: bool) -> None:
    """Check that the pool is able to do its work.

    \b
    Examples:
      ptaskd health
      ptaskd health || echo 'the pool needs a look' | mail root

    It answers within 2 seconds. If all is well, it prints OK and exits 0. Otherwise it prints a sentence for each
    problem and exits 1, or 3 if the pool is not running. A long task or a paused queue does not count as a problem.
    """
    try:
        found = read_health(pool_paths(repair_timeout=_SECONDS_TO_FIND_POOL))
    except NotRunning as error:
        found = Health(False, [Problem(Check.SUPERVISOR, str(error))])
    sentences = [f"{check}: {printable(for_this_pool(message))}" for check, message in found.problems]
    write_lines([json.dumps(found.to_json())] if as_json else sentences or ["OK"])
    sys.exit(0 if found.ok else 1 if found.running else NotRunning.exit_code)
