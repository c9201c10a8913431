"""ptaskd retry"""

from typing import Any

import click

from ptaskd.cli.edit_flags import edit_options, given_changes
from ptaskd.cli.help import Command
from ptaskd.cli.options import dry_run_option, pop_selection, selection_options
from ptaskd.cli.pool import open_session
from ptaskd.cli.tables import report_change
from ptaskd.client.selection import require_selection


@click.command(cls=Command)
@selection_options
@click.option(
    "--fresh-env",
    is_flag=True,
    help="Run the tasks with your present environment, instead of the one that they were submitted with.",
)
@edit_options
@dry_run_option
def retry(dry_run: bool, **flags: Any) -> None:
    """Run failed or cancelled tasks again.

    \b
    Examples:
      ptaskd retry 7
      ptaskd retry --state failed

    The tasks keep their ids. Tasks that failed only because they depend on these are queued again too. A task that
    succeeded runs again only if you give its id, a range that includes it, or a name that it alone has.

    You can change the tasks in the same step, with the options of 'ptaskd edit'. Here --name and --queue always
    select tasks.

    \b
    More examples:
      ptaskd retry --reason timeout --timeout 2h
      ptaskd retry 7 --fresh-env
    """
    chosen = require_selection(pop_selection(flags), "retry")
    changes = given_changes(flags)
    with open_session(strict=bool(changes)) as session:
        report_change(session, session.retry(chosen, dry_run, changes), "retry", "retried", dry_run)
