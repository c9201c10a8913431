"""ptaskd completion, and the ids, names, queues, states and reasons that the shell offers."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import click
from click.shell_completion import CompletionItem, get_completion_class

from ptaskd.cli.help import Command
from ptaskd.cli.pool import pool_paths
from ptaskd.errors import PtaskdError
from ptaskd.model.task import ENDED, OPEN, UNSUCCESSFUL, Reason, State, Task
from ptaskd.report import text

if TYPE_CHECKING:
    from ptaskd.store import Store

_MOST_IDS = 50
_WORDS: dict[str, Collection[str]] = {"states": list(State), "reasons": list(Reason)}
_STATES_FOR: dict[str, Collection[State]] = {
    "cancel": OPEN,
    "retry": UNSUCCESSFUL,
    "prune": ENDED,
    **dict.fromkeys(("suspend", "unsuspend", "signal", "send"), (State.RUNNING,)),
}
_PLAIN_NAME = re.compile(r"(?![\d-]+$)\w[\w.+/@-]*")
"""Bash inserts a completion unquoted, and a name that looks like an id would select that id."""
_BASH_ALIASES = """
_ptaskd_alias_completion() {
    local words
    IFS=' ' read -ra words <<<"${BASH_ALIASES[$1]}"
    local COMP_WORDS=("${words[@]}" "${COMP_WORDS[@]:1}") COMP_CWORD=$((COMP_CWORD + ${#words[@]} - 1))
    _ptaskd_completion ptaskd
}

for _ptaskd_alias in "${!BASH_ALIASES[@]}"; do
    if [[ "${BASH_ALIASES[$_ptaskd_alias]} " == 'ptaskd '* ]]; then
        complete -o nosort -F _ptaskd_alias_completion "$_ptaskd_alias"
    fi
done
unset _ptaskd_alias"""
"""Unlike zsh and fish, bash does not look through an alias such as q='ptaskd -u'."""


@click.command(cls=Command)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a script that sets up Tab completion in your shell.

    \b
    Examples:
      eval "$(ptaskd completion bash)"    # in ~/.bashrc, after your aliases
      eval "$(ptaskd completion zsh)"     # in ~/.zshrc, after compinit

    Name your shell: bash, zsh or fish. Tab then completes commands, options, task ids, task names and queues.

    \b
    More examples:
      ptaskd completion fish > ~/.config/fish/completions/ptaskd.fish
    """
    completer = get_completion_class(shell)
    assert completer is not None
    root = click.get_current_context().find_root().command
    click.echo(completer(root, {}, "ptaskd", "_PTASKD_COMPLETE").source())
    if shell == "bash":
        click.echo(_BASH_ALIASES)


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
            elif what == "names":
                found = _names(_fitting_tasks(session.store, context))
            elif what == "ids":
                tasks = _fitting_tasks(session.store, context)
                found = _ids(tasks) | _names(tasks)
                if incomplete:  # with nothing typed, `last` would keep a single fitting task from completing
                    found = {"last": "your latest submit", **found}
    return [CompletionItem(value, help=meaning) for value, meaning in found.items() if value.startswith(incomplete)]


def _fitting_tasks(store: "Store", context: click.Context) -> list[Task]:
    """Each state has its own latest tasks, so that many successes do not hide a failure."""
    states = _STATES_FOR.get(context.command.name or "", tuple(State))
    tasks = store.queries.running()
    for state in ENDED:
        tasks += store.queries.next_and_latest(_MOST_IDS, _MOST_IDS, [state])
    return sorted((task for task in tasks if task.state in states), key=lambda task: task.id)


def _ids(tasks: list[Task]) -> dict[str, str]:
    return {str(task.id): f"{task.state} {text.clip(text.label_of(task), 40)}" for task in tasks}


def _names(tasks: list[Task]) -> dict[str, str]:
    return {task.name: f"task {task.id}" for task in tasks if task.name and _PLAIN_NAME.fullmatch(task.name)}
