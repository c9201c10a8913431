"""wait."""

import sys
from typing import Any

import click

from ptaskd.cli.shared import Duration, say, selection, selection_options, session
from ptaskd.client.tracking import Verdict
from ptaskd.client.wait import Waiter
from ptaskd.model.task import Selection
from ptaskd.report import text
from ptaskd.report.progress import Bar


@click.command()
@selection_options
@click.option("--timeout", metavar="D", type=Duration(), help="Give up after D, with exit 124.")
def wait(timeout: float | None, **flags: Any) -> None:
    """Wait until tasks have ended. Exits 1 if any did not succeed.

    With no selection it waits until nothing is open, and answers for all that ended since the last
    such wait. Scripts that share a pool should wait by selection.

    \b
    Examples:
      ptaskd wait
      ptaskd wait --name 'build-*' --timeout 10m
    """
    chosen, bar = selection(flags), Bar(sys.stderr)
    with session() as pool:
        try:
            with Waiter(pool, timeout, bar.update if bar.shown else None, text.MOST_NAMED) as waiter:
                verdict = waiter.wait(chosen)
        finally:
            bar.clear()
        name_unsuccessful(verdict)
        if chosen and chosen.name and not verdict.pruned and not pool.select(Selection(name=chosen.name)):
            say(f"no task is named {chosen.name!r}, so there was nothing to wait for")
    sys.exit(1 if verdict.failed or verdict.pruned else 0)


def name_unsuccessful(verdict: Verdict) -> None:
    for line in text.name_failures(verdict.tasks, verdict.failed):
        say(line)
    if verdict.pruned:
        say(verdict.pruned_message)
