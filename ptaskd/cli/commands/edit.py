"""ptaskd edit"""

from typing import Any

import click

from ptaskd.cli.edit_flags import edit_options, given_changes
from ptaskd.cli.help import Command
from ptaskd.cli.options import dry_run_option, pop_selection, selection_options
from ptaskd.cli.output import say
from ptaskd.cli.pool import open_session
from ptaskd.cli.tables import report_change
from ptaskd.client.selection import require_selection
from ptaskd.model.task import State
from ptaskd.report.text import plural


@click.command(cls=Command)
@selection_options
@edit_options
@dry_run_option
def edit(dry_run: bool, **flags: Any) -> None:
    """Change the command or the options of tasks.

    \b
    Examples:
      ptaskd edit 7 --timeout 12h
      ptaskd edit 7 --command 'make -j2' --name build

    While a task is running, only its --timeout and its --max-memory can change.

    If you give an id or a name, --name and --queue are the task's new name and queue. Otherwise they select the
    tasks, and you set new values with --set-name and --set-queue.

    To remove a limit, set it to 0. To remove the value of --on-finish, --nice, --after or --after-any, give an empty
    one.

    \b
    More examples:
      ptaskd edit --queue thumbs --state queued --priority 5
      ptaskd edit 7 --on-finish ''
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
