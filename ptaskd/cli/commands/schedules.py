"""ptaskd schedules"""

import json
import sys
from collections.abc import Iterator, Sequence

import click

from ptaskd.cli.help import Command
from ptaskd.cli.options import json_option
from ptaskd.cli.output import say, write_lines
from ptaskd.cli.pool import command_line, open_session
from ptaskd.client.schedules import read_schedules
from ptaskd.config.paths import SETTINGS
from ptaskd.errors import UsageError
from ptaskd.report import text
from ptaskd.report.schedules import Schedule, schedule_notes, show_command, show_next, show_timing

_TITLES = ("NAME", "WHEN", "LAST TASK", "NEXT", "COMMAND")
_NARROWEST_COMMAND = 10


@click.command(cls=Command, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
@json_option
def schedules(as_json: bool) -> None:
    """Show each schedule, its last task and its next time.

    \b
    Examples:
      ptaskd schedules
      ptaskd schedules --json | jq -r .next_at

    A schedule adds a task at regular times. To make one, write a table like this in ptaskd.toml, and run 'ptaskd
    reload':

    \b
      [schedules.backup]
      cron = "30 2 * * *"        # or: every = "15m"
      command = "./backup.sh"
    """
    if words := click.get_current_context().args:
        raise UsageError(_advice(words))
    with open_session(strict=True) as session:
        found = read_schedules(session)
    if as_json:
        write_lines(json.dumps(each) for each in found)
    elif found:
        write_lines(_table(found, text.width_of(sys.stdout), text.wants_colour(sys.stdout)))
        sys.stdout.flush()
        for note in schedule_notes(found):
            say(note)
    else:
        say(f"no schedules; to make one, add [schedules.NAME] to {SETTINGS} and reload")


def _advice(words: Sequence[str]) -> str:
    """Schedules are settings, so the verbs that other programs have for them are all an edit and a reload."""
    cause, reload = f"schedules takes no {words[0]!r:.80}", command_line("reload")
    if words[0] in ("add", "create", "new", "set"):
        return (
            f"{cause}; to add a schedule, write a table [schedules.NAME] in {SETTINGS}, and run '{reload}'; "
            "'ptaskd schedules --help' shows an example"
        )
    if words[0] in ("edit", "remove", "rm", "delete", "disable", "enable", "pause", "resume", "-e", "-r"):
        return f"{cause}; change or delete the table [schedules.NAME] in {SETTINGS}, and run '{reload}'"
    flags = ["--json"] if words[0].lstrip("-").startswith("j") and words[0].startswith("-") else []
    return f"{cause}, and always shows them all; you probably meant: {command_line('schedules', *flags)}"


def _table(found: Sequence[Schedule], width: int | None, colour: bool) -> Iterator[str]:
    rows = [_TITLES, *map(_row, found)]
    widths = [max(map(text.cells, column)) for column in zip(*rows, strict=True)][:-1]
    room = max(width - sum(each + 2 for each in widths), _NARROWEST_COMMAND) if width else None
    for row in rows:
        line = "  ".join([*map(text.pad, row, widths), text.clip(row[-1], room)])
        yield text.paint(line, text.BOLD if colour and row is _TITLES else None)


def _row(schedule: Schedule) -> tuple[str, ...]:
    return schedule["name"], show_timing(schedule), _last(schedule), show_next(schedule), show_command(schedule)


def _last(schedule: Schedule) -> str:
    if (task := schedule["last_task"]) is None:
        return f"{schedule['last_task_id']} pruned" if schedule["last_task_id"] else "-"
    return f"{task['id']} {task['state']}"
