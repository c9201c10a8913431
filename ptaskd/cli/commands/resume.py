"""ptaskd resume"""

import click

from ptaskd.cli.options import (
    queue_argument,
)
from ptaskd.cli.output import say
from ptaskd.cli.pool import open_session


@click.command()
@queue_argument
def resume(queue: str | None) -> None:
    """Go on starting tasks, of one queue or of all.

    \b
    Example:
      ptaskd resume thumbs
    """
    with open_session() as session:
        session.set_paused(queue, False)
    say(f"resumed {f'queue {queue}' if queue else 'every queue'}")
