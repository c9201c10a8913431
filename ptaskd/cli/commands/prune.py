"""ptaskd prune"""

from typing import Any

import click

from ptaskd.cli.options import (
    Duration,
    dry_run_option,
    pop_selection,
    selection_options,
)
from ptaskd.cli.pool import open_session
from ptaskd.cli.tables import report_change
from ptaskd.client.selection import require_selection


@click.command()
@selection_options
@click.option("--older-than", metavar="D", type=Duration(), help="Only tasks that ended more than D ago.")
@dry_run_option
def prune(older_than: float | None, dry_run: bool, **flags: Any) -> None:
    """Delete ended tasks and their output, and give the space back.

    A task that an open one depends on stays.

    \b
    Example:
      ptaskd prune --state succeeded --older-than 7d
    """
    chosen = require_selection(pop_selection(flags, older_than), "prune")
    with open_session() as session:
        report_change(session, session.prune(chosen, dry_run), "prune", "pruned", dry_run)
