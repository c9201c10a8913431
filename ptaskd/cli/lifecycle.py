"""start, stop, restart, reload and scale."""

import os
from typing import Any

import click

from ptaskd.cli.shared import Duration, given, pool_paths, runner_options, say, stack, task_options
from ptaskd.config.paths import Paths
from ptaskd.config.settings import Launch, parse_settings
from ptaskd.errors import NotRunning, PtaskdError, UsageError
from ptaskd.ipc import control
from ptaskd.ipc.slots import OUT_OF_REACH, SUPERVISOR, Slots
from ptaskd.model.task import DEFAULT_QUEUE
from ptaskd.pool import requirements
from ptaskd.report.text import plural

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
    from ptaskd.daemon.start import activated_fifos

    paths, flags = pool_paths(here=True), given(flags)
    parse_settings(paths, {}, flags)
    for warning in requirements.check(paths.directory):
        say(warning)
    if not _start(paths, flags, no_handler, None, foreground, activated_fifos()):
        ignored = [f"--{name.replace('_', '-')}" for name in given(flags | {"no_handler": no_handler})]
        ignored += ["--foreground"] * foreground
        say(f"already started in {paths.directory}" + (f"; ignored {', '.join(ignored)}" if ignored else ""))


@click.command()
@_stop_options
def stop(grace: float | None, drain: bool) -> None:
    """Stop the pool. Tasks that it cuts short are queued again.

    \b
    Examples:
      ptaskd stop
      ptaskd stop --drain
    """
    from ptaskd.daemon import stop as stopping

    try:
        (paths := pool_paths()).check()
    except NotRunning:
        say("already stopped: there is no pool here")
        return
    requirements.check_kernel()
    if (own := _own_slot(paths, "stop")) is None:
        say("stopped" if stopping.stop(paths, grace, drain, say) else "already stopped")
    else:
        stopping.stop_from_inside(paths, grace, drain, own, say)
        say(f"the pool stops when {'on_finish' if own == SUPERVISOR else 'this task'} has ended")


@click.command()
@_stop_options
def restart(grace: float | None, drain: bool) -> None:
    """Stop, then start with the flags and scale that the pool had.

    \b
    Example:
      ptaskd restart --drain
    """
    from ptaskd.config.settings import read_settings_file
    from ptaskd.daemon import stop as stopping
    from ptaskd.execution.check import check_runners
    from ptaskd.pool.worker.boot import allow_descriptors

    (paths := pool_paths()).check()
    for warning in requirements.check(paths.directory):
        say(warning)
    launch, slots = Launch.load(paths) or Launch(), Slots(paths)
    slots.refuse_other_machine()
    if slots.holder(SUPERVISOR) == OUT_OF_REACH:
        raise PtaskdError("the pool runs in another PID namespace, and would move into this one; restart it there")
    if (own := _own_slot(paths, "restart")) == SUPERVISOR:
        raise UsageError("on_finish cannot restart its own pool, which would run it again; use 'ptaskd reload'")
    if launch.batch:
        raise UsageError(f"{paths.directory} holds the record of a batch, which only 'ptaskd run' can start")
    if slots.holder(SUPERVISOR) is not None and slots.note(SUPERVISOR).get("systemd"):
        raise PtaskdError("systemd runs this pool; use 'systemctl restart' on its unit")
    if own is not None:
        _take_environment_of(slots.holder(own))
    settings = launch._replace(file=read_settings_file(paths)).settings(paths)
    check_runners(paths, settings)  # a bad file or a missing handler must not leave the pool stopped
    allow_descriptors(settings.workers)
    if own is None:
        stopping.stop(paths, grace, drain, say)
    else:
        stopping.stop_from_inside(paths, grace, drain, own, say)
        stopping.kill_supervisor(paths)
    if not _start(paths, dict(launch.flags), False, launch.scale, False, []):
        say(f"already started in {paths.directory}")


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


def _own_slot(paths: Paths, command: str) -> int | None:
    """The caller's slot, if it runs inside this pool. A task inherits PTASKD_DIR, so only -C shows that it means it."""
    from ptaskd.pool.ownership import slot_of_caller

    own = slot_of_caller(Slots(paths))
    if own is not None and (launch := Launch.load(paths)) and launch.batch:
        raise UsageError(
            f"a task cannot {command} its own batch; name another pool with -C, or fail under 'run --fail-fast'"
        )
    if own not in (None, SUPERVISOR) and not click.get_current_context().find_root().params.get("directory"):
        raise UsageError(
            f"this task would {command} the pool that runs it, in {paths.directory}; "
            f"name the pool that you mean, as in 'ptaskd -C . {command}'"
        )
    return own


def _take_environment_of(worker: int | None) -> None:
    """A pool that a task restarts keeps its own environment, and does not pass that task's on to all others."""
    from ptaskd.pool.ownership import environment_of
    from ptaskd.system.process import TOKEN_VARIABLE

    if worker and (environment := environment_of(worker)):
        environment.pop(TOKEN_VARIABLE, None)
        for name in os.environ.keys() - environment.keys() - {TOKEN_VARIABLE}:  # the daemon erases the token itself
            del os.environ[name]
        os.environ.update(environment)


def _start(
    paths: Paths,
    flags: dict[str, Any],
    no_handler: bool,
    scale: int | None,
    foreground: bool,
    socket_activated: list[int],
) -> bool:
    from ptaskd.daemon import preflight
    from ptaskd.daemon import start as starting

    def report(notices: list[str]) -> None:
        for notice in notices:
            say(notice)
        if not foreground:
            settings = (Launch.load(paths) or Launch()).settings(paths)
            say(f"started {plural(settings.workers, 'worker')}; write lines to {settings.queues[DEFAULT_QUEUE].fifo}")

    return starting.start(
        paths, preflight.StartOptions(flags, no_handler, scale, socket_activated), foreground, report, say
    )
