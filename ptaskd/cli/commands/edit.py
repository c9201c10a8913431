"""ptaskd edit"""

from typing import Any

import click

from ptaskd.cli.options import (
    complete,
    dry_run_option,
    given_flags,
    pop_selection,
    selection_options,
    task_options,
)
from ptaskd.cli.pool import open_session
from ptaskd.cli.tables import report_change
from ptaskd.client.selection import require_selection


@click.command()
@selection_options
@click.option("--command", metavar="LINE", help="A new shell line, or a new data item.")
@click.option("--set-name", metavar="NAME", help="A new name.")
@click.option("--set-queue", metavar="Q", shell_complete=complete("queues"), help="Another queue.")
@task_options(without=("name", "queue"))
@dry_run_option
def edit(dry_run: bool, set_name: str | None, set_queue: str | None, **flags: Any) -> None:
    """Change the command or options of tasks that are not running.

    After an id, --name and --queue are the new values. Without one they select, and --set-name and
    --set-queue change. An empty --after '' or --after-any '' removes those dependencies.

    \b
    Examples:
      ptaskd edit 7 --command 'make -j2' --name build
      ptaskd edit --queue thumbs --state queued --priority 5
    """
    new = {"name": set_name, "queue": set_queue}
    if flags["which"]:  # after an id, --name and --queue are new values and not filters
        for key in new:
            if new[key] is None:
                new[key], flags[key] = flags[key], None
    chosen = require_selection(pop_selection(flags), "edit")
    changes = given_flags(flags | new)
    for key in ("after", "after_any"):
        if changes.get(key) == ("",):
            changes[key] = []
    with open_session(strict=True) as session:
        report_change(session, session.edit(chosen, changes, dry_run), "edit", "edited", dry_run)
