"""Saying in the pool's log which user has changed which tasks.

The command writes the line itself, since the pool may be stopped. It also leaves it in the store for other hosts.
"""

import os
import pwd
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from itertools import islice
from typing import TYPE_CHECKING

from ptaskd.errors import StoreError
from ptaskd.ipc.log import Log
from ptaskd.ipc.slots import SUPERVISOR
from ptaskd.model.escaping import printable
from ptaskd.model.task import id_ranges
from ptaskd.store.audit import Change, directory_identity

if TYPE_CHECKING:
    from ptaskd.client.session import Session

_MOST_RANGES = 100
_LONGEST_NAME = 100
_STARTED_AS = os.getuid()
"""Root becomes the owner of a pool that it names with -C. It imports every module first, so this is still root."""
_VIA: ContextVar[str | None] = ContextVar("via", default=None)


@contextmanager
def via(means: str) -> Iterator[None]:
    """The changes inside the block are logged as made through `means`, such as "the dashboard"."""
    token = _VIA.set(means)
    try:
        yield
    finally:
        _VIA.reset(token)


def log_tasks(session: "Session", action: str, ids: Sequence[int]) -> None:
    """`action` is a verb in the past tense. A change of no task is not logged."""
    if ids:
        ranges = _show_ranges(ids)
        what = f"task {ranges}" if len(ids) == 1 else f"{len(ids)} tasks: {ranges}"
        log_change(session, action, what, count=len(ids), tasks=ranges)


def log_change(session: "Session", action: str, what: str, **details: object) -> None:
    acting_as, host, means = _name_of(os.geteuid()), session.settings.host, _VIA.get()
    user = printable(os.environ.get("SUDO_USER", "")[:_LONGEST_NAME]) or _name_of(_STARTED_AS)
    who = f"user {user}" if user == acting_as else f"user {user} (as {acting_as})"
    where = (f" on host {host}" if session.store.is_shared else "") + (f" through {means}" if means else "")
    message = f"{who}{where} {action} {what}"
    fields = {"action": action, "user": user, "as_user": acting_as, "host": host, "via": means, **details}
    with closing(Log(session.paths.log, log_format=session.settings.log_format)) as log:
        if session.slots.holder(SUPERVISOR) is None:
            log.rotate()
        log.write(message, fields=fields)
    with suppress(StoreError):  # the change itself has been made, so the command must not fail
        session.store.audit.add(Change(message, fields, directory_identity(session.paths)))


def _name_of(uid: int) -> str:
    try:
        return printable(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return str(uid)


def _show_ranges(ids: Sequence[int]) -> str:
    """As in a selection: `3-9 12`."""
    ranges = id_ranges(ids)
    shown = [str(first) if first == last else f"{first}-{last}" for first, last in islice(ranges, _MOST_RANGES)]
    return " ".join([*shown, "..."] if next(ranges, None) else shown)
