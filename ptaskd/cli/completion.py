"""completion, and the ids and queue names that it offers."""

from contextlib import suppress

import click
from click.shell_completion import CompletionItem, get_completion_class

from ptaskd.cli.shared import session
from ptaskd.errors import PtaskdError
from ptaskd.report import text
from ptaskd.task import State

_MOST_IDS = 100


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands, ids and queues.

    \b
    Examples:
      eval "$(ptaskd completion bash)"       # in ~/.bashrc
      eval "$(ptaskd completion zsh)"        # in ~/.zshrc, after compinit
      ptaskd completion fish > ~/.config/fish/completions/ptaskd.fish
    """
    completer = get_completion_class(shell)
    assert completer is not None
    root = click.get_current_context().find_root().command
    click.echo(completer(root, {}, "ptaskd", "_PTASKD_COMPLETE").source())


def candidates(what: str, context: click.Context, incomplete: str) -> list[CompletionItem]:
    found: dict[str, str | None] = dict.fromkeys(map(str, State)) if what == "states" else {}
    with suppress(PtaskdError, OSError), context.scope(cleanup=False), session() as pool:
        if what == "queues":
            found = dict.fromkeys(pool.settings.queues)
        elif what == "ids":
            tasks = pool.store.queries.running() + pool.store.queries.lately(_MOST_IDS, _MOST_IDS)
            found = {str(task.id): f"{task.state} {text.clip(text.label_of(task), 40)}" for task in tasks}
    return [CompletionItem(value, help=meaning) for value, meaning in found.items() if value.startswith(incomplete)]
