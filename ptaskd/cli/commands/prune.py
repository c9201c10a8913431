"""ptaskd prune"""

from typing import Any

import click

from ptaskd.cli.help import Command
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


@click.command(cls=Command)
@selection_options
@click.option(
    "--older-than",
    metavar="DURATION",
    type=Duration(),
    help="Delete only the tasks that ended more than this long ago, such as 12h or 7d.",
)
@click.option(
    "--host",
    metavar="NAME",
    help="Instead of deleting tasks, forget a stopped host that shared the pool's PostgreSQL database.",
)
@dry_run_option
def prune(older_than: float | None, host: str | None, dry_run: bool, **flags: Any) -> None:
    """Delete tasks that have ended, to free disk space.

    \b
    Examples:
      ptaskd prune --state succeeded --older-than 7d
      ptaskd prune --all --dry-run

    Their output is deleted with them. A task is kept as long as a queued or running task depends on it. To have the
    pool prune by itself, set 'keep', 'keep_failed' or 'max_disk' in ptaskd.toml.

    \b
    More examples:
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
