"""ptaskd pause"""

import click

from ptaskd.cli.options import (
    queue_argument,
)
from ptaskd.cli.output import say
from ptaskd.cli.pool import open_session


@click.command()
@queue_argument
def pause(queue: str | None) -> None:
    """Start no more tasks, of one queue or of all. Running ones go on.

    \b
    Example:
      ptaskd pause thumbs
    """
    with open_session() as session:
        session.set_paused(queue, True)
    say(f"paused {f'queue {queue}' if queue else 'every queue'}")
