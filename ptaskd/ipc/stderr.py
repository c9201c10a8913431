"""Messages for the user, on stderr."""

import sys
from contextlib import suppress

from ptaskd.model.escaping import printable


def say(message: str) -> None:
    """Print one line, or nothing if stderr is closed or full."""
    with suppress(OSError):
        print(f"ptaskd: {printable(message)}", file=sys.stderr, flush=True)
