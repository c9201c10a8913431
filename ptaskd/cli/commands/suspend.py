"""ptaskd suspend"""

from typing import Any

import click

from ptaskd.cli.options import dry_run_option, pop_selection, selection_options
from ptaskd.cli.pool import open_session
from ptaskd.cli.tables import report_change
from ptaskd.client.selection import require_selection
from ptaskd.model.requests import Action


@click.command()
@selection_options
@dry_run_option
def suspend(dry_run: bool, **flags: Any) -> None:
    """Stop the processes of running tasks, until unsuspend.

    The tasks keep their workers and resources, and their timeouts stand still.
    To keep queued tasks from starting, use pause.

    \b
    Examples:
      ptaskd suspend 7
      ptaskd suspend --name 'train-*'
    """
    chosen = require_selection(pop_selection(flags), "suspend")
    with open_session() as session:
        ids = session.request(chosen, Action.SUSPEND, dry_run=dry_run)
        report_change(session, ids, "suspend", "suspended", dry_run)
