"""ptaskd reload"""

import click

from ptaskd.cli.output import say
from ptaskd.cli.pool import pool_paths
from ptaskd.ipc import control
from ptaskd.ipc.slots import Slots


@click.command()
def reload() -> None:
    """Take up new settings and code, leaving running tasks alone.

    \b
    Example:
      echo 'workers = 8' > ptaskd.toml && ptaskd reload
    """
    (paths := pool_paths()).check()
    Slots(paths).refuse_other_machine()
    for notice in (*control.ask(paths, {"do": "reload"})["notices"], "reloaded"):
        say(notice)
