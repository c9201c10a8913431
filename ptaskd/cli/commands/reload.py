"""ptaskd reload"""

import click

from ptaskd.cli.help import Command
from ptaskd.cli.output import say
from ptaskd.cli.pool import pool_paths
from ptaskd.ipc import control
from ptaskd.ipc.slots import Slots


@click.command(cls=Command)
def reload() -> None:
    """Apply changes to ptaskd.toml without disturbing running tasks.

    \b
    Example:
      ptaskd reload

    After an upgrade of ptaskd, this also moves the pool to the new code. If the new settings have an error, the pool
    keeps the old ones.
    """
    (paths := pool_paths()).check()
    Slots(paths).refuse_other_machine()
    for notice in (*control.ask(paths, {"do": "reload"})["notices"], "reloaded"):
        say(notice)
