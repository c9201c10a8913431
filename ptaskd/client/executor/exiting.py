"""What becomes of executors when the interpreter exits, or is interrupted while it waits for them."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ptaskd.client.executor.background import Background

active: set[Background] = set()
has_begun = False


@contextmanager
def aborting_on_interrupt(*backgrounds: Background) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        for background in backgrounds:
            background.abort()
        raise


def _leave_all() -> None:
    """A private pool first finishes its calls, unless Ctrl-C ended the program. A running pool only has to get them."""
    global has_begun
    has_begun = True
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")
    backgrounds = list(active)
    with aborting_on_interrupt(*backgrounds):
        for background in backgrounds:
            if was_interrupted:
                background.abort()
            else:
                background.leave()


atexit.register(_leave_all)
os.register_at_fork(after_in_child=active.clear)
