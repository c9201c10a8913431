"""ptaskd map"""

import os
import time
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import click

from ptaskd.cli.batch import batch_options, end_on_interrupt, make_options, run_batch
from ptaskd.cli.help import Command
from ptaskd.cli.options import given_flags, task_options
from ptaskd.cli.output import say
from ptaskd.errors import UsageError
from ptaskd.model import units
from ptaskd.model.options import OPTIONS, PARSERS, parse_keys, whole

if TYPE_CHECKING:
    from ptaskd.mapping.drafts import MapOptions
    from ptaskd.mapping.sources import SourceSpec

_DEFAULT_BLOCK_SIZE = 1 << 20
_BATCH_SETTINGS = ("timeout", "retries", "retry_delay")
"""A batch takes these task options as settings, as `run` does."""
_ONLY_FOR_A_POOL = {
    "queue": "a batch has no queues",
    "priority": "all tasks of a batch would have the same",
    "after": "a batch has no earlier tasks to wait for",
    "after_any": "a batch has no earlier tasks to wait for",
    "unique": "a batch shares its tasks with no other",
    "needs": "a batch has no resources (but see --gpus and -j)",
    "clean_env": "a batch stores no environment",
}
_INSTEAD_FOR_A_POOL = {
    "workers": "the pool has its own workers (see 'ptaskd scale')",
    "shell": "the pool has its own shell",
    "gpus": "the pool hands out its own (see --needs)",
    "rate": "a pool's rates belong to its queues",
    "tag": "the output stays in the pool (see 'ptaskd logs --tag')",
}
_INSTEAD_OF_OPTION = {
    # These are options of GNU parallel and xargs, and of `ptaskd submit`.
    "-I": "write {} for the item",
    "-i": "write {} for the item",
    "-a": "write ':::: FILE' after the template",
    "-d": "use -0, and turn the delimiters into NULs with tr",
    "-L": "use --max-args N",
    "-N": "use --max-args N, or --colsep for {1} and {2}",
    "-m": "use -X",
    "-q": "leave it out, since no shell reads a template of several words",
    "-r": "leave it out, since no input gives no task",
    "-u": "use --stream, or for your personal pool 'ptaskd -u map --submit'",
    "--bar": "leave it out, since a terminal always shows the progress",
    "--eta": "leave it out, since a terminal always shows the progress",
    "--progress": "leave it out, since a terminal always shows the progress",
    "--halt": "use --fail-fast or --fail-fast-now",
    "--header": "use --csv FILE or --grid NAME=VALUES",
    "--jobs": "use -j N",
    "--joblog": "use --record DIR",
    "--line-buffer": "use --stream",
    "--link": "pair the sources with :::+",
    "--pipepart": "use --pipe, and give the file with < FILE",
    "--results": "use --record DIR, and then 'ptaskd -C DIR logs'",
    "--resume-failed": "use --record DIR --resume",
    "--tagstring": "use --tag",
    "--ungroup": "use --stream",
    "--wait": "after 'map --submit', run 'ptaskd wait'",
}


class MapCommand(Command):
    """Click gives the values of each option apart. The sources also need their order among each other."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            _, _, order = self.make_parser(ctx).parse_args(list(args))
        except click.NoSuchOption as error:
            if remedy := _INSTEAD_OF_OPTION.get(error.option_name):
                raise UsageError(f"map has no {error.option_name}; {remedy}") from None
            raise
        ctx.obj = [parameter.name for parameter in order]
        return super().parse_args(ctx, args)


def _refuse_n(_context: click.Context, _parameter: click.Parameter, value: str | None) -> None:
    if value is not None:
        raise UsageError(
            f"-n means workers in ptaskd but items in xargs, so map does not guess; "
            f"write -j {value} for the workers, or --max-args {value} for the items in one command"
        )


@click.command("map", cls=MapCommand, context_settings={"allow_interspersed_args": False})
@click.argument(
    "words",
    metavar="TEMPLATE... [::: ITEM... | :::+ ITEM... | :::: FILE]...",
    nargs=-1,
    type=click.Path(readable=False),  # so that the shell completes file names
)
@click.option(
    "-j", "-P", "--workers", metavar="N", help="How many tasks run at once. [default: the number of usable CPUs]"
)
@click.option("-n", hidden=True, is_eager=True, expose_value=False, callback=_refuse_n)
@click.option(
    "-0",
    "--null",
    is_flag=True,
    help="Read items that end in a NUL byte instead of lines, as 'find -print0' writes them.",
)
@click.option(
    "--grid",
    metavar="NAME=VALUES",
    multiple=True,
    help="Run once for each value, as in lr=0.1,0.2 or n=1..9. The template gets the value as {NAME}. Repeat it "
    "for every combination.",
)
@click.option(
    "--csv",
    metavar="FILE",
    multiple=True,
    type=click.Path(readable=False),
    help="Run once for each row of a CSV file. The template gets each cell as {NAME}, where NAME is the column's "
    "header.",
)
@click.option("--colsep", metavar="SEP", help="Split each line at SEP into the columns {1}, {2} and so on.")
@click.option("--max-args", metavar="N", help="Give each command N items instead of one.")
@click.option(
    "-X", "fills_commands", is_flag=True, help="Give each command as many items as fit, spread over the workers."
)
@click.option(
    "--pipe", is_flag=True, help="Cut stdin into blocks of whole lines, and give each block to one task as its stdin."
)
@click.option("--block", metavar="SIZE", help="The size of a block for --pipe. [default: 1M]")
@click.option("--shell", metavar="PROGRAM", help="The shell that runs a template of one word. [default: bash]")
@batch_options
@click.option(
    "--submit",
    is_flag=True,
    help="Add the tasks to the pool and print their ids, instead of running them here. You need this for "
    "--queue, --priority, --after, --after-any, --unique, --needs and --clean-env.",
)
@task_options()
def map_command(submit: bool, **flags: Any) -> None:
    """Run one command over many inputs, in parallel.

    \b
    Examples:
      ptaskd map gzip -9 ::: *.log
      find . -name '*.jpg' | ptaskd map 'convert {} -resize 64x64 {.}.png'

    It needs no pool. It prints each task's output when that task ends, and exits 0 only if every task succeeded.

    TEMPLATE is the command, and the options come before it. One quoted word is a line for the shell, and several
    words are a program and its arguments.

    Each ITEM gives one task. The items are the words after :::, the lines of a FILE after ::::, or else the lines of
    stdin. Several such sources give every combination of their items, but the items after :::+ are paired with those
    of the source before.

    An item is always data, and is never read as shell code. It goes at the end of the command, unless the template
    has one of these placeholders:

    \b
    Placeholders:
      {}      the item
      {.}     the item without its extension
      {/}     its file name
      {/.}    its file name without the extension
      {//}    its directory
      {1}     the item of the first source or column; {2/.} works too
      {name}  the value of that name, from --grid or --csv
      {#}     the number of the input, counted from 1
      {%}     the number of the worker

    \b
    More examples:
      find . -type f -print0 | ptaskd map -0 -X sha256sum --
      ptaskd map --csv samples.csv 'bwa mem ref.fa {r1} {r2} > {sample}.sam'
      ptaskd map --pipe --block 10M -k --ok-exit 0,1 grep -c ERROR < big.log
      ptaskd map --submit --grid lr=0.1,0.01 python train.py --lr {lr}
    """
    if not submit or flags["dry_run"]:
        end_on_interrupt()
    if submit and flags["pipe"]:
        raise UsageError("a pool cannot keep the blocks of --pipe; leave out --submit, or split the input into files")
    _note_options_among_items(flags["words"])
    options = _pop_map_options(flags)
    given = given_flags({name: flags.pop(name) for name in OPTIONS})
    parsed = parse_keys(given, PARSERS, "--")
    if submit:
        _refuse(given_flags(flags).keys() - {"dry_run"}, _INSTEAD_FOR_A_POOL, "leave out {flag} or --submit")
    else:
        _refuse(given.keys() & _ONLY_FOR_A_POOL.keys(), _ONLY_FOR_A_POOL, "leave out {flag}, or add --submit")
    if not options.sources and os.isatty(0):
        instead = "give a file with < FILE" if options.block_size else "put ::: before the items"
        say(f"reading the terminal until Ctrl-D; you can also {instead}")
    if not submit:
        _run(options, flags | {name: given.get(name) for name in _BATCH_SETTINGS}, _for_batch(parsed))
    elif flags["dry_run"]:
        _run(options, flags, {})
    else:
        from ptaskd.cli.map_submission import submit_map

        submit_map(options, given)


def _note_options_among_items(words: Sequence[str]) -> None:
    """An item is data whatever it looks like, so an option that was typed at the end of the line only gets a note."""
    if ":::" in words and os.isatty(2):
        known = {flag for option in map_command.params if isinstance(option, click.Option) for flag in option.opts}
        if misplaced := next((word for word in words[words.index(":::") :] if word in known), None):
            say(f"took {misplaced} as an item; an option of map goes before the template")


def _pop_map_options(flags: dict[str, Any]) -> "MapOptions":
    from ptaskd.mapping import sources
    from ptaskd.mapping.drafts import MapOptions

    named = {"grid": map(sources.grid, flags.pop("grid")), "csv": map(sources.sheet, flags.pop("csv"))}
    specs = [next(named[name]) for name in click.get_current_context().obj if name in named]
    words, listed = sources.split_arguments(flags.pop("words"))
    _check_grids(specs, words)
    parsers = {"max_args": whole(1), "block": _block_size}
    sizes = parse_keys({name: flags.pop(name) for name in parsers}, parsers, "--")
    options = MapOptions(
        words=words,
        sources=[*specs, *listed],
        null=flags.pop("null"),
        colsep=flags.pop("colsep"),
        max_args=sizes.get("max_args"),
        fills_commands=flags.pop("fills_commands"),
        block_size=sizes.get("block", _DEFAULT_BLOCK_SIZE) if flags.pop("pipe") else None,
    )
    if options.block_size:
        _check_pipe(options)
    elif "block" in sizes:
        raise UsageError("--block is the size of the blocks of --pipe; add --pipe")
    return options


def _check_grids(specs: Sequence["SourceSpec"], template: Sequence[str]) -> None:
    """The caller's shell turns `--grid n={1..3}` into `--grid n=1 n=2 n=3`, so the template would begin at `n=2`."""
    if not specs or len(template) < 2:
        return
    name, equals, _ = specs[-1].words[0].partition("=")
    if equals and template[0].startswith(f"{name}="):
        raise UsageError(
            f"--grid takes all values of {name} in one word; write {name}=a,b,c or {name}=1..10, without braces"
        )


def _block_size(value: object) -> int:
    if not (size := units.size(value)):
        raise ValueError("a block needs at least one byte; give a size such as 10M")
    return size


def _check_pipe(options: "MapOptions") -> None:
    if options.sources:
        raise UsageError(f"--pipe reads only stdin; leave out {options.sources[0].kind}, and give a file with < FILE")
    if options.max_args or options.fills_commands or options.colsep is not None:
        raise UsageError("--pipe gives blocks and no items; leave out --max-args, -X and --colsep, and use --block")


def _refuse(names: Collection[str], reasons: Mapping[str, str], remedy: str) -> None:
    if names:
        name = min(names)
        flag = "-j" if name == "workers" else f"--{name.replace('_', '-')}"
        reason = reasons.get(name, "it is for a batch in the foreground")
        raise UsageError(f"{flag} has no meaning here, since {reason}; {remedy.format(flag=flag)}")


def _for_batch(parsed: Mapping[str, Any]) -> dict[str, Any]:
    """A batch adds its tasks little by little, and `--delay` counts from its start for all of them."""
    kept = {name: value for name, value in parsed.items() if name not in _BATCH_SETTINGS}
    if "delay" in kept:
        kept["at"] = time.time() + kept.pop("delay")
    return kept


def _run(options: "MapOptions", flags: Mapping[str, Any], for_each_task: Mapping[str, Any]) -> NoReturn:
    from ptaskd.batch.map_source import open_map

    run_options = make_options({**flags, "file": "map"}, for_each_task)
    run_batch(run_options, partial(open_map, options, flags["shell"]))
