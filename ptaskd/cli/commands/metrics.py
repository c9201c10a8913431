"""ptaskd metrics"""

import click

from ptaskd.cli.output import write_lines
from ptaskd.cli.pool import open_session
from ptaskd.report.metrics import metric_lines, parse_labels


@click.command()
@click.option("--label", "labels", metavar="K=V", multiple=True, help="Add a label to every sample. Repeatable.")
def metrics(labels: tuple[str, ...]) -> None:
    """Print figures in the Prometheus text format.

    \b
    Example:
      ptaskd metrics --label pool=web > web.new && mv web.new web.prom
    """
    common = parse_labels(labels)
    with open_session() as session, session.store.snapshot():
        status, stats = session.status(), session.store.stats
        lines = list(metric_lines(status, stats.queues(), stats.respawns(), common))
    write_lines(lines)
