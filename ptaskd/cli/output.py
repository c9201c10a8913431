"""What commands print. Messages go to stderr, and results to stdout."""

import re
import sys
from collections.abc import Iterable

import click

from ptaskd.config.paths import SETTINGS, personal_directory
from ptaskd.ipc import stderr

_ADVISED_COMMAND = r"(?<= )'ptaskd (?=[a-z])(?!run\b|units\b)"


def is_personal() -> bool:
    """Whether the command was given -u."""
    context = click.get_current_context(silent=True)
    return bool(context and context.find_root().params.get("personal"))


def say(message: str) -> None:
    """Under -u the user is not in the pool's directory, so advice gets -u, and the settings file its whole path."""
    if is_personal():
        message = re.sub(_ADVISED_COMMAND, "'ptaskd -u ", message)
        message = message.replace(f" {SETTINGS}", f" {personal_directory()}/{SETTINGS}")
    stderr.say(message)


def write_lines(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{line}\n" for line in lines)
