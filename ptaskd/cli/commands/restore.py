"""ptaskd restore"""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, BinaryIO

import click

from ptaskd.cli.help import Command
from ptaskd.cli.interrupts import clean_up_when_terminated
from ptaskd.cli.output import say
from ptaskd.cli.pool import command_line, pool_paths
from ptaskd.config.paths import SETTINGS
from ptaskd.model.task import State

if TYPE_CHECKING:
    from ptaskd.client.backup.restore import Restored


@click.command(cls=Command)
@click.argument("file", type=click.File("rb"))
def restore(file: BinaryIO) -> None:
    """Make a new pool from a backup.

    \b
    Example:
      ptaskd -C restored restore pool.tar.gz

    FILE is an archive that 'ptaskd backup' wrote, or - for stdin. The pool is made in the present directory, or in
    the one that you name with -C, which must not have a pool yet.

    The new pool is stopped and paused, so nothing runs until 'ptaskd start' and 'ptaskd resume'. Tasks that were
    running at the time of the backup are queued again. To start with the original pool's options, use
    'ptaskd restart' instead.
    """
    from ptaskd.client.backup.restore import restore

    clean_up_when_terminated()
    paths = pool_paths(here=True)
    for message in _describe(restore(paths, file), paths.directory):
        say(message)


def _describe(restored: "Restored", directory: str) -> Iterator[str]:
    from ptaskd.report.text import local, plural

    counts, made_at = restored.counts, local(datetime.fromtimestamp(restored.manifest.made_at, UTC))
    tasks = plural(sum(counts.values()), "task")
    yield f"restored {tasks} of {made_at} in {directory}, {counts[State.QUEUED]:,} of them queued"
    for old, new in restored.moved_fifos.items():
        yield f"the FIFO {old} belongs to the original pool, so the backup's settings now name {new}"
    if restored.unused_settings:
        yield f"kept the {SETTINGS} that was there; the backup's differs, and is in {restored.unused_settings}"
    if unrepeatable := restored.reopened.unrepeatable:
        cancel = command_line("cancel", *map(str, unrepeatable))
        begun = plural(len(unrepeatable), "task")
        yield f"{begun} with on_interrupt = fail had begun, and would run again; '{cancel}' prevents that"
    if hooks := restored.reopened.pending_hooks:
        yield f"on_finish has yet to run for {plural(hooks, 'task')}, and does so as soon as the pool starts"
    start = command_line("restart" if restored.flags else "start")
    with_flags = ", which uses the original's flags," if restored.flags else ""
    yield f"the pool is stopped and paused; run '{start}'{with_flags} and then '{command_line('resume')}'"
