"""ptaskd edit"""

from typing import Any

import click

from ptaskd.cli.edit_flags import edit_options, given_changes
from ptaskd.cli.options import dry_run_option, pop_selection, selection_options
from ptaskd.cli.output import say
from ptaskd.cli.pool import open_session
from ptaskd.cli.tables import report_change
from ptaskd.client.selection import require_selection
from ptaskd.model.task import State
from ptaskd.report.text import plural


@click.command()
@selection_options
@edit_options
@dry_run_option
def edit(dry_run: bool, **flags: Any) -> None:
    """Change the command or options of tasks.

    Of a running task, only --timeout and --max-memory can change. After an id or a name, --name and --queue are
    the new values. Without one they select, and --set-name and --set-queue change. An empty value, as in
    --on-finish '', takes away a hook, a niceness or one kind of dependency, and 0 takes away a limit.

    \b
    Examples:
      ptaskd edit 7 --timeout 12h
      ptaskd edit 7 --command 'make -j2' --name build
      ptaskd edit --queue thumbs --state queued --priority 5
    """
    if flags["which"]:  # after an id, --name and --queue are new values and not filters
        for key in ("name", "queue"):
            if flags[f"set_{key}"] is None:
                flags[f"set_{key}"], flags[key] = flags[key], None
    chosen = require_selection(pop_selection(flags), "edit")
    with open_session(strict=True) as session:
        may_run = not chosen.states or State.RUNNING in chosen.states
        running = session.select(chosen._replace(states=(State.RUNNING,))) if may_run else []
        edited = session.edit(chosen, given_changes(flags), dry_run, say)
        report_change(session, edited, "edit", "edited", dry_run)
    if left_out := set(running).difference(edited):
        say(f"left out {plural(len(left_out), 'running task')}, of which only --timeout and --max-memory can change")
