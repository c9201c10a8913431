"""ptaskd results"""

import gc
import sys
from typing import Any

import click

from ptaskd.cli.help import Command
from ptaskd.cli.options import json_option, pop_selection, selection_options
from ptaskd.cli.output import say, write_lines
from ptaskd.cli.pool import open_session
from ptaskd.client.results import read_results
from ptaskd.errors import UsageError
from ptaskd.model.task import Selection
from ptaskd.report import text
from ptaskd.report.results import csv_lines, json_lines, table_lines


@click.command(cls=Command)
@selection_options
@click.option(
    "--sort",
    metavar="[-]KEY",
    multiple=True,
    help="Sort by the column KEY, lowest first. With a - before KEY, the highest comes first. Repeatable.",
)
@click.option("--csv", "as_csv", is_flag=True, help="Print the table as CSV.")
@json_option
def results(sort: tuple[str, ...], as_csv: bool, as_json: bool, **flags: Any) -> None:
    """Show a table that compares the results of tasks.

    \b
    Examples:
      ptaskd results --name sweep --sort loss
      ptaskd results --sort -accuracy --csv > results.csv

    Each task is a row. Its parameters, from --param or from the named inputs of 'ptaskd map', are columns. If the
    last line of its stdout is a JSON object, such as {"loss": 0.25}, the keys of that object are columns too. Without
    a selection, the table has all tasks.
    """
    if as_csv and as_json:
        raise UsageError("--csv and --json each choose the format; give one of them")
    chosen = pop_selection(flags) or Selection()
    gc.disable()  # the collector would scan all the rows again and again, and find no garbage
    with open_session() as session:
        found = read_results(session, session.select(chosen), sort, say)
    if as_json:
        write_lines(json_lines(found))
    elif as_csv:
        write_lines(csv_lines(found, sys.stdout.isatty()))
    elif found.rows:
        write_lines(table_lines(found, sys.stdout.isatty(), text.wants_colour(sys.stdout)))
    else:
        say("no tasks")
