"""What commands print. Messages go to stderr, and results to stdout."""

import sys
from collections.abc import Iterable
from contextlib import suppress

from ptaskd.model.escaping import printable


def say(message: str) -> None:
    with suppress(OSError):
        print(f"ptaskd: {printable(message)}", file=sys.stderr, flush=True)


def write_lines(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{line}\n" for line in lines)
