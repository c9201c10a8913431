"""ptaskd start"""

import os
from typing import Any

import click

from ptaskd.cli.help import Command
from ptaskd.cli.lifecycle import start_pool, start_user_unit
from ptaskd.cli.options import (
    given_flags,
    runner_options,
    task_options,
)
from ptaskd.cli.output import is_personal, say
from ptaskd.cli.pool import pool_paths
from ptaskd.config.paths import personal_directory
from ptaskd.config.settings import parse_settings
from ptaskd.errors import UsageError
from ptaskd.pool import requirements


@click.command(cls=Command)
@runner_options
@task_options("on_interrupt")
@click.option(
    "--no-handler",
    is_flag=True,
    help="Take new lines as shell commands again, after an earlier start with --handler or --call.",
)
@click.option(
    "--fifo", metavar="PATH", help="The FIFO (named pipe) from which the pool reads lines. [default: queue.fifo]"
)
@click.option("--foreground", is_flag=True, help="Stay in the foreground, and also print the pool's log to stderr.")
def start(foreground: bool, no_handler: bool, **flags: Any) -> None:
    """Start a pool of workers in this directory.

    \b
    Examples:
      ptaskd start -n 4
      ptaskd start --handler 'gzip --'

    The pool runs in the background, and this command returns once its workers are ready. Give it work with 'ptaskd
    submit', or write lines to the file queue.fifo. Each line is a shell command, unless you start the pool with
    --handler or --call.

    The task options given here are defaults for the pool's tasks. An option overrides the same setting in
    ptaskd.toml.
    """
    from ptaskd.daemon import personal
    from ptaskd.daemon.start import activated_fifos

    if is_personal():
        os.makedirs(personal_directory(), 0o700, exist_ok=True)
    paths, flags = pool_paths(here=True), given_flags(flags)
    parse_settings(paths, {}, flags)
    for warning in requirements.check(paths.directory):
        say(warning)
    typed = [f"--{name.replace('_', '-')}" for name in given_flags(flags | {"no_handler": no_handler})]
    if is_personal() and not foreground and personal.has_unit():
        if typed:
            raise UsageError(
                f"systemd starts your pool, and cannot pass on {', '.join(typed)}; "
                f"put the settings in {paths.settings}, and run 'ptaskd start'"
            )
        started = start_user_unit(paths)
    else:
        scale = personal.last_scale(paths) if is_personal() and "workers" not in flags else None
        started = start_pool(
            paths, flags, no_handler=no_handler, scale=scale, foreground=foreground, socket_activated=activated_fifos()
        )
    if not started:
        ignored = [*typed, "--foreground"] if foreground else typed
        say(f"already started in {paths.directory}" + (f"; ignored {', '.join(ignored)}" if ignored else ""))
