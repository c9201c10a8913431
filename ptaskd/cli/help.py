"""The layout of `--help`: a command's own options first, then each group of options that commands share.

A command's docstring is one sentence, one or two examples, and then the rest. `scripts/reference.py` makes the
reference of commands from the same text.
"""

from collections.abc import Callable, Sequence
from typing import Any

import click


class OptionGroup:
    """Options that several commands share. They stand under their own heading, after an introduction."""

    def __init__(self, title: str, introduction: str) -> None:
        self.title = title
        self.introduction = introduction

    def option(self, *flags: str, **attributes: Any) -> Callable[[Any], Any]:
        """Like `click.option`, for an option of this group."""
        return click.option(*flags, cls=_GroupedOption, group=self, **attributes)


class _GroupedOption(click.Option):
    def __init__(self, flags: Sequence[str], group: OptionGroup, **attributes: Any) -> None:
        super().__init__(flags, **attributes)
        self.group = group


def options_by_group(parameters: Sequence[click.Parameter]) -> dict[OptionGroup | None, list[click.Option]]:
    """The options that are not hidden. Those of no group come first, under None."""
    groups: dict[OptionGroup | None, list[click.Option]] = {None: []}
    for each in parameters:
        if isinstance(each, click.Option) and not each.hidden:
            groups.setdefault(each.group if isinstance(each, _GroupedOption) else None, []).append(each)
    return groups


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for group, options in options_by_group(self.get_params(ctx)).items():
            with formatter.section(group.title if group else "Options"):
                if group:
                    formatter.write_text(group.introduction)
                    formatter.write_paragraph()
                formatter.write_dl([row for each in options if (row := each.get_help_record(ctx))], col_max=24)
