"""Where the options of `ptaskd submit` end, and its command begins.

A line that parses as one word and options is a shell line with those options. In any other line, everything after a
leading `--`, or from the first word on, is a program and its arguments.
"""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from typing import Any

import click

from ptaskd.cli.help import Command
from ptaskd.cli.output import say
from ptaskd.cli.pool import command_line
from ptaskd.errors import UsageError

_ASSIGNMENT = re.compile(r"\w+=")
_SHELL_OPERATORS = frozenset({"|", "||", "&&", ";", "<", ">", ">>", "2>", "2>&1"})


class CommandWithArgv(Command):
    """Puts the argv, if the line has one, in the context's `obj`. Click parses only what comes before it."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        flags, words = self._leading_options(ctx, args[:end])
        first = end - len(words)
        options, command = args[:first], args[first:]
        if not words:
            ctx.obj = command[1:] if command else None
        elif ctx.resilient_parsing or (end == len(args) and self._are_options(ctx, command[1:])):
            _note_options_after_word(ctx, options, command)
            options = args[:end]
        elif _is_program(command[0], flags):
            ctx.obj = command
        else:
            raise UsageError(_not_a_program(options, command))
        return super().parse_args(ctx, options)

    def _leading_options(self, ctx: click.Context, args: list[str]) -> tuple[Mapping[str, Any], list[str]]:
        """The values of the options before the first word, not yet checked, and the rest from that word on."""
        parser = self.make_parser(ctx)
        parser.allow_interspersed_args = False
        values = parser.parse_args(list(args))[0]
        words = values.get("line")
        return values, list(words) if isinstance(words, tuple) else []

    def _are_options(self, ctx: click.Context, args: list[str]) -> bool:
        """An option of ours that lacks its value raises, and so never becomes an argument."""
        try:
            return not self._leading_options(ctx, args)[1]
        except click.NoSuchOption:
            return False


def _note_options_after_word(ctx: click.Context, options: list[str], command: list[str]) -> None:
    word, *taken = command
    if taken and len(word.split()) == 1 and sys.stderr.isatty() and not ctx.resilient_parsing:
        instead = command_line("submit", *options, "--", *command)
        say(f"took {shlex.join(taken)} as options of submit; to give them to {word}, write: {instead}")


def _is_program(word: str, flags: Mapping[str, Any]) -> bool:
    """Whether the task would find `word`, given its own --cwd and --env."""
    from shutil import which

    if "/" in word:
        return which(os.path.join(flags.get("cwd", ""), word)) is not None
    paths = [each.removeprefix("PATH=") for each in flags.get("env", ()) if each.startswith("PATH=")]
    return which(word, path=paths[-1] if paths else None) is not None


def _not_a_program(options: list[str], command: list[str]) -> str:
    word, *rest = command
    if os.path.isfile(word) and not os.access(word, os.X_OK):
        return f"{word} is not executable; name its interpreter before it, or run: chmod +x {shlex.quote(word)}"
    if os.path.isfile(word) and "/" not in word:
        return f"{word} is not in PATH; try: {command_line('submit', *options, f'./{word}', *rest)}"
    is_shell_text = len(word.split()) > 1 and not _ASSIGNMENT.match(word)
    if is_shell_text and rest[0].startswith("-"):
        from ptaskd.cli.usage import corrected_options

        if (corrected := corrected_options("submit", rest)) != rest:
            return f"submit has no such option; try: {command_line('submit', *options, *corrected, word)}"
    line = " ".join([word if is_shell_text else _shell_word(word), *map(_shell_word, rest)])
    quoted = command_line("submit", *options, line)
    if is_shell_text or _ASSIGNMENT.match(word):
        return f"{word!r:.80} is not a program, and a shell line is one word, so quote it; try: {quoted}"
    return (
        f"{word!r:.80} is not a program{'' if '/' in word else ' in PATH'}; check its name, and that it is installed. "
        f"If you meant a line for the shell, quote it: {quoted}"
    )


def _shell_word(word: str) -> str:
    if assignment := _ASSIGNMENT.match(word):
        return assignment[0] + shlex.quote(word[assignment.end() :])
    return word if word in _SHELL_OPERATORS else shlex.quote(word)
