"""From the command line of `ptaskd map` to drafts, in the same way for a batch and for a pool."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from ptaskd.errors import UsageError
from ptaskd.intake.drafts import TOO_LONG
from ptaskd.mapping.grouping import Group, Grouper, command_limit
from ptaskd.mapping.sources import Inputs, SourceSpec
from ptaskd.model.task import MAX_LINE, Draft, Kind, join_inputs
from ptaskd.model.template import MapInput, Template

_BOURNE_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "mksh", "zsh")


class MapOptions(NamedTuple):
    """`words` are the template. `fills_commands` is `-X`. `block_size` is None without `--pipe`."""

    words: Sequence[str]
    sources: Sequence[SourceSpec]
    null: bool
    colsep: str | None
    max_args: int | None
    fills_commands: bool
    block_size: int | None

    @property
    def is_grouped(self) -> bool:
        return self.fills_commands or (self.max_args or 1) > 1

    def open_inputs(self, cleanup: ExitStack, most: int | None = None) -> Inputs:
        return Inputs(self.sources, cleanup, template=self.words, null=self.null, colsep=self.colsep, most=most)

    def parse_template(self, names: Sequence[str | None] | None, shell: str | None) -> Template:
        """`shell` is the one that will run the commands, or None for the default."""
        words = [os.fsencode(word) for word in self.words]
        template = Template(
            words, names, _exported_functions(), appends_items=self.block_size is None, is_grouped=self.is_grouped
        )
        if shell and words and template.kind is Kind.SHELL:
            _check_shell(shell, template)
        return template


class MapDrafter:
    """Puts inputs into groups, and makes the draft of each group. Every task gets `task_options`."""

    def __init__(
        self,
        options: MapOptions,
        template: Template,
        names: Sequence[str | None] | None,
        task_options: Mapping[str, Any],
        workers: int,
    ) -> None:
        self._template = template
        self._task_options = task_options
        self._named_columns = {name: column for column, name in enumerate(names or ()) if name}
        self._grouper: Grouper | None = None
        if options.is_grouped:
            limit = command_limit({**os.environ, **task_options.get("env", {})})
            self._grouper = Grouper(template, limit, options.max_args, workers if options.fills_commands else None)

    def group(self, inputs: Sequence[MapInput], are_last: bool) -> list[Group]:
        """The groups that are complete. An input that the template refuses comes alone, so that it fails alone."""
        if self._grouper is None:
            return [[each] for each in inputs]
        groups, accepted = [], []
        for each in inputs:
            try:
                self._template.check(each)
            except UsageError:
                groups.append([each])
            else:
                accepted.append(each)
        groups += self._grouper.add(accepted)
        return groups + self._grouper.finish() if are_last else groups

    def draft(self, group: Group) -> Draft:
        """A group that gives no command gives a rejected draft, with its items in place of one."""
        label = join_inputs([item for each in group for item in each.values])
        options = {**self._task_options, "inputs": label}
        try:
            command = self._template.fill(group)
            if len(command) > MAX_LINE:
                raise UsageError(f"the command for input {group[0].number} is refused: {TOO_LONG}")
        except UsageError as error:
            return Draft(Kind.SHELL, os.fsencode(label), options, rejection=str(error))
        if self._named_columns and len(group) == 1:
            named = {name: os.fsdecode(group[0].values[column]) for name, column in self._named_columns.items()}
            options["params"] = {**options.get("params", {}), **named}
        return Draft(self._template.kind, command, options)


def _exported_functions() -> set[bytes]:
    """The names that `export -f` has put into the environment."""
    variables = (name for name in os.environb if name.startswith(b"BASH_FUNC_") and name.endswith(b"%%"))
    return {name.removeprefix(b"BASH_FUNC_").removesuffix(b"%%") for name in variables}


def _check_shell(shell: str, template: Template) -> None:
    """Items are quoted as sh reads them. Any other language could take one for code."""
    name = os.path.basename(shell)
    if name not in _BOURNE_SHELLS:
        raise UsageError(
            f"map quotes items for bash and its relatives ({', '.join(_BOURNE_SHELLS)}), and the shell is {shell}; "
            "write the template as several words, a program and its arguments"
        )
    if template.functions_called and name != "bash":
        raise UsageError(f"only bash can call an exported function, and the shell is {shell}; put it in a script")
