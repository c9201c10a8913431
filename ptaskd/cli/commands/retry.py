"""ptaskd retry"""

from typing import Any

import click

from ptaskd.cli.edit_flags import edit_options, given_changes
from ptaskd.cli.options import dry_run_option, pop_selection, selection_options
from ptaskd.cli.pool import open_session
from ptaskd.cli.tables import report_change
from ptaskd.client.selection import require_selection


@click.command()
@selection_options
@click.option("--fresh-env", is_flag=True, help="Run with your present environment, not the one of the submit.")
@edit_options
@dry_run_option
def retry(dry_run: bool, **flags: Any) -> None:
    """Queue ended tasks again, under the same ids.

    Tasks that failed only for depending on them come too. A task that succeeded is retried only when
    it is named by id, or by a name that it alone has. The options of 'ptaskd edit' change the selected tasks in
    the same step; here --name and --queue always select.

    \b
    Examples:
      ptaskd retry --state failed
      ptaskd retry --reason timeout --timeout 2h
      ptaskd retry 7 --fresh-env
    """
    chosen = require_selection(pop_selection(flags), "retry")
    changes = given_changes(flags)
    with open_session(strict=bool(changes)) as session:
        report_change(session, session.retry(chosen, dry_run, changes), "retry", "retried", dry_run)
