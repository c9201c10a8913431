"""Finding and opening the pool that a command is about."""

import os
from typing import TYPE_CHECKING

import click

from ptaskd.cli.output import say
from ptaskd.config.paths import Paths, find_pool
from ptaskd.system import startup

if TYPE_CHECKING:
    from ptaskd.client.session import Session


def pool_paths(here: bool = False) -> Paths:
    """The pool that -C or PTASKD_DIR names. The default is the nearest pool, or with `here` the current directory.

    If root names a pool of another user, this process becomes that user.
    """
    named = click.get_current_context().find_root().params.get("directory") or os.environ.get("PTASKD_DIR")
    paths = Paths(named or ".") if named or here else find_pool(os.getcwd())
    paths.wait_for_repair()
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
