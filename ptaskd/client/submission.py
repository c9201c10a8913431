"""Preparing the drafts of one submission, and the limits on its size."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ptaskd.config.paths import working_directory
from ptaskd.errors import UsageError
from ptaskd.model.options import parse_options
from ptaskd.model.task import Draft

if TYPE_CHECKING:
    from ptaskd.client.session import Session
    from ptaskd.intake.drafts import Drafter

MAX_SUBMITTED = 5_000_000
MAX_SUBMITTED_BYTES = 1 << 30
_IN_PARTS = "nothing was added; submit them in parts, or write the lines to the FIFO, which takes any number"


def make_drafter(session: "Session", given: Mapping[str, Any]) -> "Drafter":
    """A drafter for tasks that run in this process's directory."""
    from ptaskd.intake.drafts import Drafter

    return Drafter(session.settings_for_new_tasks(), parse_options(given), working_directory())


def collect(drafts: Iterable[Draft]) -> list[Draft]:
    """Read and check all drafts. That is done before the store is locked, so they must fit in memory."""
    accepted: list[Draft] = []
    size, shared = 0, None
    try:
        for draft in drafts:
            if draft.rejection:
                raise UsageError(f"line {draft.line}: {draft.rejection}")
            size += len(draft.command)
            if draft.options is not shared:
                shared = draft.options
                size += len(repr(shared))
            if len(accepted) == MAX_SUBMITTED or size > MAX_SUBMITTED_BYTES:
                raise UsageError(f"one submission takes at most {MAX_SUBMITTED:,} tasks and 1 GiB, so {_IN_PARTS}")
            accepted.append(draft)
    except MemoryError:
        accepted.clear()
        raise UsageError(f"the tasks do not fit in this process's memory, so {_IN_PARTS}") from None
    return accepted


def current_environment() -> bytes:
    """This process's environment, in the form in which it is stored with tasks."""
    return b"\0".join(b"%s=%s" % pair for pair in sorted(os.environb.items()))


def relative_to(directory: str, drafts: Iterable[Draft]) -> Iterator[Draft]:
    """A task that runs inside the pool's directory is stored without that path, so that it survives a move."""
    given: Mapping[str, Any] = {}
    stored: dict[str, Any] = {}
    for kind, command, own, rejection, line, keys in drafts:
        if own is not given:
            given, stored = own, dict(own)
            if given.get("cwd") == directory:
                del stored["cwd"]
            elif "cwd" in given:
                stored["cwd"] = given["cwd"].removeprefix(f"{directory}/")
        yield Draft(kind, command, stored, rejection, line, keys)
