"""ptaskd scale"""

import click

from ptaskd.cli.help import Command
from ptaskd.cli.output import say
from ptaskd.cli.pool import pool_paths
from ptaskd.ipc.slots import Slots
from ptaskd.report.text import plural


@click.command(cls=Command)
@click.argument("workers", metavar="N", type=int)
def scale(workers: int) -> None:
    """Change how many tasks the pool runs at once.

    \b
    Example:
      ptaskd scale 8

    N is the new number of workers. When you lower it, each surplus worker finishes its task before it exits.
    """
    from ptaskd.client import Client

    Slots(paths := pool_paths()).refuse_other_machine()
    Client(paths.directory).scale(workers)
    say(f"scaled to {plural(workers, 'worker')}")
