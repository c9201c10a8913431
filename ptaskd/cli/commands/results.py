"""ptaskd results"""

import gc
import sys
from typing import Any

import click

from ptaskd.cli.options import json_option, pop_selection, selection_options
from ptaskd.cli.output import say, write_lines
from ptaskd.cli.pool import open_session
from ptaskd.client.results import read_results
from ptaskd.errors import UsageError
from ptaskd.model.task import Selection
from ptaskd.report import text
from ptaskd.report.results import csv_lines, json_lines, table_lines


@click.command()
@selection_options
@click.option("--sort", metavar="[-]KEY", multiple=True, help="Sort by this column; with -, highest first. Repeatable.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def results(sort: tuple[str, ...], as_csv: bool, as_json: bool, **flags: Any) -> None:
    """Compare tasks by their params and the values they printed.

    Each task is a row. If the last line of its stdout is a JSON object, such as {"loss": 0.25}, its keys are
    columns. With no selection it shows all tasks.

    \b
    Examples:
      ptaskd results --name sweep --sort loss
      ptaskd results --sort -accuracy --csv > results.csv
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
