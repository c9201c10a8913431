"""Printing a table of tasks, for `list` and for a dry run."""

import sys
from collections.abc import Iterable
from functools import partial

from ptaskd.cli.output import say, write_lines
from ptaskd.client.obstacles import read_obstacles
from ptaskd.client.session import Session
from ptaskd.model.task import Task
from ptaskd.report import text
from ptaskd.report.table import table
from ptaskd.report.text import plural


def write_table(session: Session, tasks: Iterable[Task], last_id: int) -> None:
    if last_id:
        obstacles = partial(read_obstacles, session)
        write_lines(table(tasks, last_id, obstacles, text.width_of(sys.stdout), text.wants_colour(sys.stdout)))
    else:
        say("no tasks")


def report_change(session: Session, ids: list[int], verb: str, past: str, dry_run: bool) -> None:
    """Say how many tasks were changed. A dry run lists them too."""
    if dry_run and ids:
        write_table(session, session.tasks(ids), ids[-1])
    say(f"{f'would {verb}' if dry_run else past} {plural(len(ids), 'task')}")
