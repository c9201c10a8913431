"""What commands print. Messages go to stderr, and results to stdout."""

import re
import shlex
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


def pool_option() -> list[str]:
    """The -u or -C DIR that the command was given, if any."""
    context = click.get_current_context(silent=True)
    directory = context and context.find_root().params.get("directory")
    return ["-u"] if is_personal() else ["-C", directory] if directory else []


def for_this_pool(message: str) -> str:
    """`message`, with advice that works from where the user is.

    Its commands get the user's -u or -C, without which they would reach another pool. Under -u, the settings file gets
    its whole path.
    """
    if option := pool_option():
        message = message.replace("'ptaskd start' there", "'ptaskd start'")
        message = re.sub(_ADVISED_COMMAND, lambda _: f"'ptaskd {shlex.join(option)} ", message)
    if is_personal():
        message = re.sub(rf"(?<!\S){re.escape(SETTINGS)}", lambda _: f"{personal_directory()}/{SETTINGS}", message)
    return message


def say(message: str) -> None:
    stderr.say(for_this_pool(message))


def write_lines(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{line}\n" for line in lines)
