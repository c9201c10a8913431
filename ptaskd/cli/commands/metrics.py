"""ptaskd metrics"""

import click

from ptaskd.cli.help import Command
from ptaskd.cli.output import write_lines
from ptaskd.cli.pool import pool_paths
from ptaskd.client.metrics import read_metrics
from ptaskd.errors import StoreError
from ptaskd.report.metrics import parse_labels


@click.command(cls=Command)
@click.option(
    "--label", "labels", metavar="NAME=VALUE", multiple=True, help="Add this label to every metric. Repeatable."
)
def metrics(labels: tuple[str, ...]) -> None:
    """Print the pool's metrics in the Prometheus text format.

    \b
    Examples:
      ptaskd metrics
      ptaskd metrics --label pool=web > web.new; mv web.new web.prom

    The second example writes a file for the textfile collector of node_exporter. 'ptaskd web' serves the metrics over
    HTTP.

    If the pool's record of tasks cannot be read, it prints the metrics that say so, and exits 1.
    """
    common = parse_labels(labels)
    errors: list[str] = []
    write_lines(read_metrics(pool_paths(), common, errors.append))
    if errors:
        raise StoreError(errors[0])
