"""ptaskd cancel"""

from typing import Any

import click

from ptaskd.cli.help import Command
from ptaskd.cli.options import (
    dry_run_option,
    pop_selection,
    selection_options,
)
from ptaskd.cli.pool import open_session
from ptaskd.cli.tables import report_change
from ptaskd.client.selection import require_selection


@click.command(cls=Command)
@selection_options
@dry_run_option
def cancel(dry_run: bool, **flags: Any) -> None:
    """Cancel tasks that are queued or running.

    \b
    Examples:
      ptaskd cancel 7
      ptaskd cancel --state queued --name 'test-*' --dry-run

    A queued task never starts. A running task gets the signal TERM, and KILL if it outlasts the pool's grace period.
    'ptaskd retry' queues a cancelled task again.
    """
    chosen = require_selection(pop_selection(flags), "cancel")
    with open_session() as session:
        report_change(session, session.cancel(chosen, dry_run), "cancel", "cancelled", dry_run)
