"""Reading the metrics of a pool, for `ptaskd metrics` and the dashboard alike."""

from collections.abc import Mapping

from ptaskd.client.session import Session
from ptaskd.config.paths import Paths
from ptaskd.report.metrics import metric_lines


def read_metrics(paths: Paths, labels: Mapping[str, str]) -> list[str]:
    """The lines of the Prometheus text format. Raises StoreError if the store cannot be read."""
    with Session(paths) as session, session.store.snapshot():
        status, stats = session.status(), session.store.stats
        return list(metric_lines(status, stats.queues(), stats.respawns(), labels))
