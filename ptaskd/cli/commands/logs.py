"""ptaskd logs"""

import os
import sys
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import click

from ptaskd.cli.options import (
    pop_selection,
    selection_options,
)
from ptaskd.cli.pool import open_session, pool_paths
from ptaskd.client.logs import Chunk, read_output
from ptaskd.client.selection import require_selection
from ptaskd.client.wait import Waiter
from ptaskd.errors import UsageError
from ptaskd.store.waits import Waits


@click.command()
@selection_options
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the tasks have ended.")
@click.option("--tail", metavar="N", type=click.IntRange(0, 2**62), help="Only the last N lines of each stream.")
@click.option("--attempt", metavar="K", type=click.IntRange(1, 2**31), help="Attempt K, not the latest.")
@click.option("--pool", "of_pool", is_flag=True, help="The pool's own log instead.")
def logs(follow: bool, tail: int | None, attempt: int | None, of_pool: bool, **flags: Any) -> None:
    """Print what tasks printed: stdout to stdout, stderr to stderr.

    \b
    Examples:
      ptaskd logs -f 7
      ptaskd logs --state failed --tail 5
      ptaskd logs --pool
    """
    chosen = pop_selection(flags)
    if of_pool and (chosen or attempt):
        raise UsageError("--pool prints the pool's own log; leave out the tasks, or --pool")
    if of_pool:
        (paths := pool_paths()).check()
        _write_pool_log(paths.log, tail, follow)
        return
    chosen = require_selection(chosen, "read")
    with open_session() as session, Waiter(session) as waiter:
        if follow:
            session.catch_up()
        ids = session.select(chosen)
        if follow:
            waiter.track(ids, Waits(session.store).totals())
        write_output(read_output(session, ids, attempt, tail, waiter if follow else None), flush=follow)


def write_output(found: Iterable[Chunk], flush: bool) -> None:
    for stream, data in found:
        if stream == "stderr":
            sys.stdout.buffer.flush()
        (target := getattr(sys, stream).buffer).write(data)
        if flush or stream == "stderr":
            target.flush()


def _write_pool_log(path: str, tail: int | None, follow: bool) -> None:
    lines: deque[bytes] = deque(maxlen=tail)
    with suppress(FileNotFoundError), open(f"{path}.1", "rb") as older:
        lines += older
    while follow or os.path.exists(path):
        with suppress(FileNotFoundError), open(path, "rb") as file:
            lines += file
            sys.stdout.buffer.writelines(lines)
            if not follow:
                return
            lines = deque()
            while os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                sys.stdout.buffer.flush()
                time.sleep(0.1)
                sys.stdout.buffer.write(file.read())
        time.sleep(0.1)
