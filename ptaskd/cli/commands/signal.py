"""ptaskd signal"""

from typing import Any

import click

from ptaskd.cli.help import Command
from ptaskd.cli.options import dry_run_option, pop_selection, selection_options
from ptaskd.cli.pool import command_line, open_session
from ptaskd.cli.tables import report_change
from ptaskd.client.requests import SIGNALS, parse_signal
from ptaskd.errors import UsageError
from ptaskd.model.requests import Action


def _complete_signal(_context: click.Context, _parameter: click.Parameter, incomplete: str) -> list[str]:
    return [name for name in SIGNALS if name.startswith(incomplete.upper())]


def _is_name(word: str) -> bool:
    return word.removeprefix("SIG") in SIGNALS


@click.command(cls=Command, context_settings={"ignore_unknown_options": True})  # so that -9 and -USR1 work, as for kill
@click.argument("given", metavar="SIGNAL", shell_complete=_complete_signal)
@selection_options
@dry_run_option
def signal(given: str, dry_run: bool, **flags: Any) -> None:
    """Send a signal to running tasks.

    \b
    Examples:
      ptaskd signal USR1 7
      ptaskd signal INT --name 'train-*'

    SIGNAL is a name or a number. It goes to the whole process group of each task. A task that dies of it has failed,
    and runs again if it has a retry left. To end a task for good, use 'ptaskd cancel'.
    """
    which = flags["which"]
    if which and _is_name(which[-1]) and not _is_name(given) and not given.startswith("-"):
        raise UsageError(f"the signal comes first: {command_line('signal', which[-1], given, *which[:-1])}")
    number = parse_signal(given.removeprefix("-"))
    if (chosen := pop_selection(flags)) is None:
        meant = f"TERM {given}" if given.isdigit() else f"{given} 7"
        raise UsageError(f"give a signal and then the tasks, as in 'ptaskd signal {meant}'")
    with open_session() as session:
        report_change(session, session.request(chosen, Action.SIGNAL, number, dry_run), "signal", "signalled", dry_run)
