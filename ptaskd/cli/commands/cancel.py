"""ptaskd cancel"""

from typing import Any

import click

from ptaskd.cli.options import (
    dry_run_option,
    pop_selection,
    selection_options,
)
from ptaskd.cli.pool import open_session
from ptaskd.cli.tables import report_change
from ptaskd.client.selection import require_selection


@click.command()
@selection_options
@dry_run_option
def cancel(dry_run: bool, **flags: Any) -> None:
    """Cancel queued tasks, and end running ones as stop does.

    \b
    Examples:
      ptaskd cancel 3-9
      ptaskd cancel --state queued --name 'test-*' --dry-run
    """
    chosen = require_selection(pop_selection(flags), "cancel")
    with open_session() as session:
        report_change(session, session.cancel(chosen, dry_run), "cancel", "cancelled", dry_run)
