"""ptaskd scale"""

import click

from ptaskd.cli.output import say
from ptaskd.cli.pool import pool_paths
from ptaskd.ipc.slots import Slots
from ptaskd.report.text import plural


@click.command()
@click.argument("workers", metavar="N", type=int)
def scale(workers: int) -> None:
    """Change the number of workers. Surplus ones finish their task.

    \b
    Example:
      ptaskd scale 8
    """
    from ptaskd.client import Client

    Slots(paths := pool_paths()).refuse_other_machine()
    Client(paths.directory).scale(workers)
    say(f"scaled to {plural(workers, 'worker')}")
