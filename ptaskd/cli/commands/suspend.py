"""ptaskd suspend"""

from typing import Any

import click

from ptaskd.cli.help import Command
from ptaskd.cli.options import dry_run_option, pop_selection, selection_options
from ptaskd.cli.pool import open_session
from ptaskd.cli.tables import report_change
from ptaskd.client.selection import require_selection
from ptaskd.model.requests import Action


@click.command(cls=Command)
@selection_options
@dry_run_option
def suspend(dry_run: bool, **flags: Any) -> None:
    """Freeze running tasks, so that they use no CPU for a while.

    \b
    Examples:
      ptaskd suspend 7
      ptaskd suspend --name 'train-*'

    Every process of the tasks stands still until 'ptaskd unsuspend'. The tasks keep their workers, their memory and
    their resources, and the time does not count towards their timeouts. To keep queued tasks from starting, use
    'ptaskd pause'.
    """
    chosen = require_selection(pop_selection(flags), "suspend")
    with open_session() as session:
        ids = session.request(chosen, Action.SUSPEND, dry_run=dry_run)
        report_change(session, ids, "suspend", "suspended", dry_run)
