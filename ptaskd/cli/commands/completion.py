"""ptaskd completion, and the ids, queues, states and reasons that the shell offers."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import click
from click.shell_completion import CompletionItem, get_completion_class

from ptaskd.cli.pool import pool_paths
from ptaskd.errors import PtaskdError
from ptaskd.model.task import ENDED, OPEN, UNSUCCESSFUL, Reason, State
from ptaskd.report import text

if TYPE_CHECKING:
    from ptaskd.store import Store

_MOST_IDS = 50
_WORDS: dict[str, Collection[str]] = {"states": list(State), "reasons": list(Reason)}
_STATES_FOR: dict[str, Collection[State]] = {"cancel": OPEN, "retry": UNSUCCESSFUL, "prune": ENDED}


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
    """If there is no pool, or it cannot be read, nothing is offered: an error would spoil the prompt."""
    from ptaskd.client.session import Session

    found: Mapping[str, str | None] = dict.fromkeys(map(str, _WORDS.get(what, ())))
    named = context.find_root().params
    if named.get("directory"):
        named["directory"] = os.path.expanduser(named["directory"])
    with suppress(PtaskdError, OSError), context.scope(cleanup=False):
        (paths := pool_paths()).check()  # a session would make the state directory
        with Session(paths, strict=False) as session:
            if what == "queues":
                found = dict.fromkeys(session.queue_names())
            elif what == "ids":
                found = _ids(session.store, _STATES_FOR.get(context.command.name or "", tuple(State)))
    return [CompletionItem(value, help=meaning) for value, meaning in found.items() if value.startswith(incomplete)]


def _ids(store: "Store", states: Collection[State]) -> dict[str, str]:
    """Takes the latest tasks of each state separately, so that many successes do not hide a failure."""
    tasks = store.queries.running()
    for state in ENDED:
        tasks += store.queries.next_and_latest(_MOST_IDS, _MOST_IDS, [state])
    fitting = sorted((task for task in tasks if task.state in states), key=lambda task: task.id)
    return {str(task.id): f"{task.state} {text.clip(text.label_of(task), 40)}" for task in fitting}
