"""ptaskd backup"""

import click

from ptaskd.cli.help import Command
from ptaskd.cli.interrupts import clean_up_when_terminated
from ptaskd.cli.output import say
from ptaskd.cli.pool import open_session
from ptaskd.model.units import show_size


@click.command(cls=Command)
@click.argument("file", type=click.Path(readable=False))
def backup(file: str) -> None:
    """Save the pool's tasks, output and settings in one archive.

    \b
    Example:
      ptaskd backup /var/backups/pool.tar.gz

    FILE is the archive to write, a gzipped tar file. If it exists, it is replaced only once the new archive is
    complete. 'ptaskd restore' makes a pool of it.

    The pool may be running. It must keep its tasks in SQLite, as it does by default, and not in PostgreSQL.
    """
    from ptaskd.client.backup.create import back_up
    from ptaskd.report.text import plural

    clean_up_when_terminated()
    with open_session() as session:
        made = back_up(session, file)
    if made.missing:
        say(f"the pool has lost the files of {plural(made.missing, 'attempt')}, so the backup lacks them too")
    say(f"saved {plural(sum(made.counts.values()), 'task')} in {file} ({show_size(made.size)})")
