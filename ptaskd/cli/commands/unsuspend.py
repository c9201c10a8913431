"""ptaskd unsuspend"""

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
def unsuspend(dry_run: bool, **flags: Any) -> None:
    """Let suspended tasks continue.

    \b
    Examples:
      ptaskd unsuspend 7
      ptaskd unsuspend --name 'train-*'

    It undoes 'ptaskd suspend'. The tasks go on from where they were.
    """
    chosen = require_selection(pop_selection(flags), "unsuspend")
    with open_session() as session:
        ids = session.request(chosen, Action.UNSUSPEND, dry_run=dry_run)
        report_change(session, ids, "unsuspend", "unsuspended", dry_run)
