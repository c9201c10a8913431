"""ptaskd wait"""

import sys
from typing import Any

import click

from ptaskd.cli.help import Command
from ptaskd.cli.options import (
    Duration,
    pop_selection,
    selection_options,
)
from ptaskd.cli.output import say
from ptaskd.cli.pool import open_session
from ptaskd.client.wait import Waiter
from ptaskd.client.wait_result import WaitResult
from ptaskd.model.task import Selection
from ptaskd.report import text
from ptaskd.report.progress import Bar


@click.command(cls=Command)
@selection_options
@click.option(
    "--timeout",
    metavar="DURATION",
    type=Duration(),
    help="Stop waiting after this time, such as 30s or 10m, and exit 124. The tasks go on.",
)
def wait(timeout: float | None, **flags: Any) -> None:
    """Wait until tasks have ended.

    \b
    Examples:
      ptaskd wait
      ptaskd wait --name 'build-*' --timeout 10m

    It exits 0 if all of the selected tasks succeeded, and 1 if any did not.

    Without a selection, it waits until no task is queued or running. It then exits 1 if any task has failed since the
    last time you ran it that way. A script that shares its pool with others should select its own tasks.
    """
    chosen, bar = pop_selection(flags), Bar(sys.stderr)
    with open_session() as session:
        try:
            with Waiter(session, timeout, bar.update if bar.shown else None, text.MOST_NAMED) as waiter:
                result = waiter.wait(chosen)
        finally:
            bar.clear()
        report_failures(result)
        if result.failed:
            say(f"{text.plural(result.failed, 'task')} did not succeed: {text.group_by_cause(result.causes)}")
        if chosen and chosen.name and not result.pruned and not session.select(Selection(name=chosen.name)):
            say(f"no task is named {chosen.name!r}, so there was nothing to wait for")
    sys.exit(1 if result.failed or result.pruned else 0)


def report_failures(result: WaitResult) -> None:
    for line in text.name_failures(result.tasks, result.failed):
        say(line)
    if result.pruned:
        say(result.pruned_message)
