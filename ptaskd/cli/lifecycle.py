"""start, stop, restart, reload and scale."""

from typing import Any

import click

from ptaskd import control
from ptaskd.cli.shared import Duration, given, pool_paths, runner_options, say, stack, task_options
from ptaskd.config import Launch, parse_settings
from ptaskd.errors import NotRunning, PtaskdError
from ptaskd.paths import Paths
from ptaskd.report.text import plural
from ptaskd.slots import SUPERVISOR, Slots
from ptaskd.task import DEFAULT_QUEUE

_stop_options = stack(
    click.option("--grace", metavar="D", type=Duration(), help="The time between TERM and KILL. [default: 10s]"),
    click.option("--drain", is_flag=True, help="Let running tasks finish instead."),
)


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
    from ptaskd.daemon.starting import lent_fifos

    paths, flags = pool_paths(here=True), given(flags)
    parse_settings(paths, {}, flags)
    if not _start(paths, flags, no_handler, None, foreground, lent_fifos()):
        ignored = [f"--{name.replace('_', '-')}" for name in given(flags | {"no_handler": no_handler})]
        ignored += ["--foreground"] * foreground
        say("already started" + (f"; ignored {', '.join(ignored)}" if ignored else ""))


@click.command()
@_stop_options
def stop(grace: float | None, drain: bool) -> None:
    """Stop the pool. Tasks that it cuts short are queued again.

    \b
    Examples:
      ptaskd stop
      ptaskd stop --drain
    """
    from ptaskd.daemon import stopping

    try:
        (paths := pool_paths()).check()
    except NotRunning:
        say("already stopped: there is no pool here")
        return
    say("stopped" if stopping.stop(paths, grace, drain) else "already stopped")


@click.command()
@_stop_options
def restart(grace: float | None, drain: bool) -> None:
    """Stop, then start with the flags and scale that the pool had.

    \b
    Example:
      ptaskd restart --drain
    """
    from ptaskd.config import read_settings_file
    from ptaskd.daemon import stopping
    from ptaskd.execution.check import check_runners

    (paths := pool_paths()).check()
    launch, slots = Launch.load(paths) or Launch(), Slots(paths)
    if slots.holder(SUPERVISOR) is not None and slots.note(SUPERVISOR).get("systemd"):
        raise PtaskdError("systemd runs this pool; use 'systemctl restart' on its unit")
    settings = launch._replace(file=read_settings_file(paths)).settings(paths)
    check_runners(paths, settings)  # a bad file or a missing handler must not leave the pool stopped
    stopping.stop(paths, grace, drain)
    if not _start(paths, dict(launch.flags), False, launch.scale, False, []):
        say("already started")


@click.command()
def reload() -> None:
    """Take up new settings and code, leaving running tasks alone.

    \b
    Example:
      echo 'workers = 8' > ptaskd.toml && ptaskd reload
    """
    (paths := pool_paths()).check()
    for notice in (*control.ask(paths, {"do": "reload"})["notices"], "reloaded"):
        say(notice)


@click.command()
@click.argument("workers", metavar="N", type=int)
def scale(workers: int) -> None:
    """Change the number of workers. Surplus ones finish their task.

    \b
    Example:
      ptaskd scale 8
    """
    from ptaskd.client import Client

    Client(pool_paths().directory).scale(workers)
    say(f"scaled to {plural(workers, 'worker')}")


def _start(
    paths: Paths,
    flags: dict[str, Any],
    no_handler: bool,
    scale: int | None,
    foreground: bool,
    lent: list[int],
) -> bool:
    from ptaskd.daemon import preparing, starting

    def report(notices: list[str]) -> None:
        for notice in notices:
            say(notice)
        if not foreground:
            settings = (Launch.load(paths) or Launch()).settings(paths)
            say(f"started {plural(settings.workers, 'worker')}; write lines to {settings.queues[DEFAULT_QUEUE].fifo}")

    return starting.start(paths, preparing.Wishes(flags, no_handler, scale, lent), foreground, report)
