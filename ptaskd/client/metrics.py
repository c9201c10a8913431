"""Reading the metrics of a pool, for `ptaskd metrics` and the dashboard alike."""

from collections.abc import Callable, Mapping

from ptaskd.client.session import Session
from ptaskd.client.status import read_status_with
from ptaskd.config.paths import Paths
from ptaskd.model.health import Check
from ptaskd.report.metrics import metric_lines


def read_metrics(
    paths: Paths, labels: Mapping[str, str], on_store_error: Callable[[str], None] = lambda _: None
) -> list[str]:
    """The lines of the Prometheus text format. If the store cannot be read, they say so and lack its figures."""
    with Session(paths) as session:
        stats = session.store.stats
        status, details = read_status_with(
            session.paths, session.settings, session.store, lambda: (stats.queues(), stats.respawns())
        )
    if details is None:
        on_store_error(next(message for check, message in status.health.problems if check is Check.STORE))
    queues, respawns = details or ([], None)
    return list(metric_lines(status, queues, respawns, labels))
