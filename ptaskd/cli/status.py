"""status and metrics."""

import json
import sys

import click

from ptaskd.cli.shared import json_option, say, session, write_lines
from ptaskd.client.status import status as status_of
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
        with session() as pool:
            found = status_of(pool.paths, pool.settings, pool.store)
        lines = list(status_lines(found, text.width_of(sys.stdout), text.wants_colour(sys.stdout)))
    except NotRunning as error:
        found, lines = Status(None, [], None, None, None, None, None, [str(error)]), ["NOK"]
    for warning in found.warnings:
        say(warning)
    write_lines([json.dumps(found.to_json())] if as_json else lines)
    sys.exit(0 if found.running else NotRunning.exit_code)


@click.command()
@click.option("--label", "labels", metavar="K=V", multiple=True, help="Add a label to every sample. Repeatable.")
def metrics(labels: tuple[str, ...]) -> None:
    """Print figures in the Prometheus text format.

    \b
    Example:
      ptaskd metrics --label pool=web > web.new && mv web.new web.prom
    """
    from ptaskd.report.metrics import metrics as metric_lines
    from ptaskd.report.metrics import parse_labels

    common = parse_labels(labels)
    with session() as pool, pool.store.snapshot():
        found, figures = status_of(pool.paths, pool.settings, pool.store), pool.store.stats
        lines = list(metric_lines(found, figures.queues(), figures.respawns(), common))
    write_lines(lines)
