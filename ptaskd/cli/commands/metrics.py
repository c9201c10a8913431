"""ptaskd metrics"""

import click

from ptaskd.cli.output import write_lines
from ptaskd.cli.pool import pool_paths
from ptaskd.client.metrics import read_metrics
from ptaskd.errors import StoreError
from ptaskd.report.metrics import parse_labels


@click.command()
@click.option("--label", "labels", metavar="K=V", multiple=True, help="Add a label to every sample. Repeatable.")
def metrics(labels: tuple[str, ...]) -> None:
    """Print figures in the Prometheus text format.

    If the store cannot be read, it prints the figures that say so, and exits 1.

    \b
    Example:
      ptaskd metrics --label pool=web > web.new; mv web.new web.prom
    """
    common = parse_labels(labels)
    errors: list[str] = []
    write_lines(read_metrics(pool_paths(), common, errors.append))
    if errors:
        raise StoreError(errors[0])
