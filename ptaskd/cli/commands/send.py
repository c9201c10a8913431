"""ptaskd send"""

import click

from ptaskd.cli.help import Command
from ptaskd.cli.options import complete
from ptaskd.cli.pool import command_line, open_session
from ptaskd.client.requests import send_line
from ptaskd.client.selection import parse_selection, require_selection
from ptaskd.errors import UsageError


@click.command(cls=Command, context_settings={"allow_interspersed_args": False})
@click.argument("task", metavar="ID", shell_complete=complete("ids"))
@click.argument("words", metavar="TEXT...", nargs=-1)
def send(task: str, words: tuple[str, ...]) -> None:
    """Type a line of input to a running task.

    \b
    Examples:
      ptaskd send 7 yes
      ptaskd send 7 ''

    ID is the id or the name of a task that was submitted with --tty. The words of TEXT are joined with spaces, and
    Enter is pressed after them. An empty TEXT presses only Enter.
    """
    if not words:
        enter = command_line("send", str(task), "")
        raise UsageError(f"give the line, as in 'ptaskd send {task} yes'; for Enter alone, use: {enter}")
    chosen = require_selection(parse_selection([task], {}), "send to")
    with open_session() as session:
        send_line(session, chosen, " ".join(words[1:] if words[0] == "--" and words[1:] else words))
