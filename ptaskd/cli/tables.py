"""Printing a table of tasks, for `list` and for a dry run."""

import sys
from collections.abc import Iterable

from ptaskd.cli.output import say, write_lines
from ptaskd.client.session import Session
from ptaskd.model.task import Task
from ptaskd.report import text
from ptaskd.report.table import table
from ptaskd.report.text import plural


def write_table(tasks: Iterable[Task], last_id: int) -> None:
    if last_id:
        write_lines(table(tasks, last_id, text.width_of(sys.stdout), text.wants_colour(sys.stdout)))
    else:
        say("no tasks")


def report_change(session: Session, ids: list[int], verb: str, past: str, dry_run: bool) -> None:
    """Say how many tasks were changed. A dry run lists them too."""
    if dry_run and ids:
        write_table(session.tasks(ids), ids[-1])
    say(f"{f'would {verb}' if dry_run else past} {plural(len(ids), 'task')}")
