"""Finding and opening the pool that a command is about."""

import os
import shlex
from typing import TYPE_CHECKING

import click

from ptaskd.cli.output import is_personal, pool_option, say
from ptaskd.config.paths import REPAIR_TIMEOUT, Paths, find_pool, personal_directory, working_directory
from ptaskd.system import startup

if TYPE_CHECKING:
    from ptaskd.client.session import Session


def named_directory() -> str | None:
    """The pool's directory, if -u or -C names it."""
    return personal_directory() if is_personal() else click.get_current_context().find_root().params.get("directory")


def command_line(*words: str) -> str:
    """A command for the same pool as this one, as the user would type it."""
    return shlex.join(["ptaskd", *pool_option(), *words])


def pool_paths(here: bool = False, repair_timeout: float = REPAIR_TIMEOUT) -> Paths:
    """The pool that -u, -C or PTASKD_DIR names. The default is the nearest, or with `here` the current directory.

    If root names a pool of another user, this process becomes that user.
    """
    named = named_directory() or os.environ.get("PTASKD_DIR")
    paths = Paths(named or ".") if named or here else find_pool(working_directory(), repair_timeout)
    paths.wait_for_repair(repair_timeout)
    if named and os.geteuid() == 0 and os.path.isdir(paths.directory):
        owner = os.lstat(paths.state if os.path.lexists(paths.state) else paths.directory)
        if owner.st_uid != 0:
            startup.become(owner.st_uid, owner.st_gid)
    return paths


def open_session(strict: bool = False) -> "Session":
    from ptaskd.client.session import Session

    session = Session(pool_paths(), strict)
    session.store.reservations.on_wait = say
    return session


def open_session_to_submit() -> "Session":
    """With -u, this starts the pool if it is down. A pool that is being stopped stays stopped."""
    if not is_personal():
        return open_session(strict=True)
    from ptaskd.daemon import personal
    from ptaskd.ipc.slots import SUPERVISOR, Slots
    from ptaskd.model.task import DEFAULT_QUEUE

    slots = Slots(paths := pool_paths())
    if not os.path.lexists(paths.state) or slots.holder(SUPERVISOR) is None:
        for message in personal.start_in_new_process():
            say(message)
    elif slots.note(SUPERVISOR).get("stopping"):
        say("the pool is stopping; what is queued runs after 'ptaskd start', or after the next submit")
    session = open_session(strict=True)
    personal.link_fifo(session.settings.queues[DEFAULT_QUEUE].fifo)
    return session
