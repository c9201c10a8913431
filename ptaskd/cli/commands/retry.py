"""ptaskd retry"""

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
def retry(dry_run: bool, **flags: Any) -> None:
    """Queue ended tasks again, under the same ids.

    Tasks that failed only for depending on them come too. A task that succeeded is retried only when
    it is named by id.

    \b
    Example:
      ptaskd retry --state failed
    """
    chosen = require_selection(pop_selection(flags), "retry")
    with open_session() as session:
        report_change(session, session.retry(chosen, dry_run), "retry", "retried", dry_run)
