"""The steps that `restart` shares with `start` and `stop`."""

from collections.abc import Sequence
from typing import Any

import click

from ptaskd.cli.options import (
    Duration,
    stack,
)
from ptaskd.cli.output import is_personal, say
from ptaskd.cli.pool import named_directory
from ptaskd.config.paths import Paths
from ptaskd.config.settings import Launch
from ptaskd.errors import UsageError
from ptaskd.ipc.slots import SUPERVISOR, Slots
from ptaskd.model.task import DEFAULT_QUEUE
from ptaskd.report.text import plural

stop_options = stack(
    click.option(
        "--grace",
        metavar="DURATION",
        type=Duration(),
        help="How long a running task has to exit after the signal TERM, before it gets KILL. [default: the setting "
        "'grace', or 10s]",
    ),
    click.option("--drain", is_flag=True, help="Wait for the running tasks to finish, instead of ending them."),
)


def own_slot(paths: Paths, command: str) -> int | None:
    """The caller's slot, if it runs inside this pool.

    A task inherits PTASKD_DIR, and so could stop its own pool by accident. It must therefore name it with -C or -u.
    """
    from ptaskd.pool.process_membership import slot_of_caller

    own = slot_of_caller(Slots(paths))
    if own is not None and (launch := Launch.load(paths)) and launch.batch:
        raise UsageError(
            f"a task cannot {command} its own batch; name another pool with -C, or fail under 'run --fail-fast'"
        )
    if own not in (None, SUPERVISOR) and not named_directory():
        raise UsageError(
            f"this task would {command} the pool that runs it, in {paths.directory}; "
            f"name the pool that you mean, as in 'ptaskd -C . {command}'"
        )
    return own


def start_pool(
    paths: Paths,
    flags: dict[str, Any],
    *,
    no_handler: bool = False,
    scale: int | None = None,
    foreground: bool = False,
    socket_activated: Sequence[int] = (),
) -> bool:
    """Returns False if the pool was running already."""
    from ptaskd.daemon import personal, preflight, start

    def report(notices: list[str]) -> None:
        for notice in notices:
            say(notice)
        settings = (Launch.load(paths) or Launch()).settings(paths)
        fifo = settings.queues[DEFAULT_QUEUE].fifo
        if is_personal():
            personal.link_fifo(fifo)
        if not foreground:
            say(f"started {plural(settings.workers, 'worker')}; write lines to {fifo}")

    return start.start(
        paths, preflight.StartOptions(flags, no_handler, scale, list(socket_activated)), foreground, report, say
    )


def start_user_unit(paths: Paths) -> bool:
    """Have systemd start the personal pool. Returns False if it was running already."""
    from ptaskd.daemon import personal

    slots = Slots(paths)
    if slots.holder(SUPERVISOR) is not None and not slots.note(SUPERVISOR).get("stopping"):
        return False
    personal.start_unit()
    say("started the user unit ptaskd.service")
    return True
