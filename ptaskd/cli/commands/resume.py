"""ptaskd resume"""

import click

from ptaskd.cli.help import Command
from ptaskd.cli.options import (
    queue_argument,
)
from ptaskd.cli.output import say
from ptaskd.cli.pool import open_session


@click.command(cls=Command)
@queue_argument
def resume(queue: str | None) -> None:
    """Let queued tasks start again after a pause.

    \b
    Examples:
      ptaskd resume
      ptaskd resume thumbs

    It undoes 'ptaskd pause' for the queue named QUEUE, or for every queue if you name none.
    """
    with open_session() as session:
        session.set_paused(queue, False)
    say(f"resumed {f'queue {queue}' if queue else 'every queue'}")
