"""ptaskd pause"""

import click

from ptaskd.cli.help import Command
from ptaskd.cli.options import (
    queue_argument,
)
from ptaskd.cli.output import say
from ptaskd.cli.pool import open_session


@click.command(cls=Command)
@queue_argument
def pause(queue: str | None) -> None:
    """Keep queued tasks from starting, and let running ones finish.

    \b
    Examples:
      ptaskd pause
      ptaskd pause thumbs

    It pauses the queue named QUEUE, or every queue if you name none. You can still add tasks. The pause lasts until
    'ptaskd resume', even if the pool restarts. To freeze tasks that are running, use 'ptaskd suspend'.
    """
    with open_session() as session:
        session.set_paused(queue, True)
    say(f"paused {f'queue {queue}' if queue else 'every queue'}")
