"""ptaskd start"""

from typing import Any

import click

from ptaskd.cli.lifecycle import start_pool
from ptaskd.cli.options import (
    given_flags,
    runner_options,
    task_options,
)
from ptaskd.cli.output import say
from ptaskd.cli.pool import pool_paths
from ptaskd.config.settings import parse_settings
from ptaskd.pool import requirements


@click.command()
@runner_options
@task_options("on_interrupt")
@click.option("--no-handler", is_flag=True, help="New lines are commands again, not data.")
@click.option("--fifo", metavar="PATH", help="Where lines are written. [default: queue.fifo]")
@click.option("--foreground", is_flag=True, help="Do not detach; the log also goes to stderr.")
def start(foreground: bool, no_handler: bool, **flags: Any) -> None:
    """Start a pool in this directory, and return once it is ready.

    \b
    Examples:
      ptaskd start -n 4
      ptaskd start --handler 'gzip --'
    """
    from ptaskd.daemon.start import activated_fifos

    paths, flags = pool_paths(here=True), given_flags(flags)
    parse_settings(paths, {}, flags)
    for warning in requirements.check(paths.directory):
        say(warning)
    if not start_pool(paths, flags, no_handler=no_handler, foreground=foreground, socket_activated=activated_fifos()):
        ignored = [f"--{name.replace('_', '-')}" for name in given_flags(flags | {"no_handler": no_handler})]
        if foreground:
            ignored.append("--foreground")
        say(f"already started in {paths.directory}" + (f"; ignored {', '.join(ignored)}" if ignored else ""))
