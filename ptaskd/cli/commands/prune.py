"""ptaskd prune"""

from typing import Any

import click

from ptaskd.cli.options import (
    Duration,
    dry_run_option,
    pop_selection,
    selection_options,
)
from ptaskd.cli.output import say
from ptaskd.cli.pool import open_session
from ptaskd.cli.tables import report_change
from ptaskd.client.selection import require_selection


@click.command()
@selection_options
@click.option("--older-than", metavar="D", type=Duration(), help="Only tasks that ended more than D ago.")
@click.option("--host", metavar="NAME", help="Forget this host, which has stopped, and delete no task.")
@dry_run_option
def prune(older_than: float | None, host: str | None, dry_run: bool, **flags: Any) -> None:
    """Delete ended tasks and their output, and give the space back.

    A task that an open one depends on stays.

    \b
    Examples:
      ptaskd prune --state succeeded --older-than 7d
      ptaskd prune --host old-server
    """
    from ptaskd.client.pruning import prune_host

    chosen = pop_selection(flags, older_than)
    if host is not None:
        with open_session() as session:
            prune_host(session, host, chosen, dry_run)
        say(f"{'would forget' if dry_run else 'forgot'} host {host}")
        return
    chosen = require_selection(chosen, "prune")
    with open_session() as session:
        report_change(session, session.prune(chosen, dry_run), "prune", "pruned", dry_run)
