"""ptaskd run"""

import os
import shlex
import signal
import sys
import time
from typing import TYPE_CHECKING, Any

import click

from ptaskd.cli.options import (
    Duration,
    given_flags,
    runner_options,
)
from ptaskd.cli.output import say
from ptaskd.errors import UsageError
from ptaskd.model.units import show_duration
from ptaskd.report import text

if TYPE_CHECKING:
    from ptaskd.batch import Result

_SETTINGS = ("workers", "shell", "handler", "call", "timeout", "retries", "retry_delay", "grace")


@click.command(context_settings={"allow_extra_args": True})
@click.argument("file", type=click.Path(allow_dash=True, readable=False))
@runner_options
@click.option("-0", "--null", is_flag=True, help="The items of FILE end in NUL, and are kept exactly.")
@click.option("--script/--lines", default=None, help="What FILE is. [default: a script if it defines register_tasks]")
@click.option("-k", "--keep-order", is_flag=True, help="Print output in the order of the input.")
@click.option("--stream", is_flag=True, help="Print whole lines as they come.")
@click.option("--fail-fast", is_flag=True, help="After a failure, start no more.")
@click.option("--dry-run", is_flag=True, help="Print the tasks, and run none.")
@click.option("--grace", metavar="D", type=Duration(), help="The time between TERM and KILL. [default: 10s]")
@click.option("--junit", metavar="FILE", type=click.Path(readable=False), help="Write a JUnit report.")
@click.option("--record", metavar="DIR", type=click.Path(), help="Keep the store in DIR, for 'ptaskd -C DIR list'.")
@click.option("--resume", is_flag=True, help="With --record: skip what succeeded before.")
def run(**flags: Any) -> None:
    """Run a list of lines or a task script, N at a time, with no daemon.

    FILE is - for stdin. A task script is bash that defines register_tasks, which calls
    run_task NAME CMD ARG... Exits 0 only if every task succeeded.

    \b
    Examples:
      ptaskd run tasks.sh -n 4
      find . -name '*.log' -print0 | ptaskd run -0 --handler 'gzip --' -
      ptaskd run commands.txt --record run1 --resume
    """
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python may swallow a KeyboardInterrupt in an import
    import tempfile

    from ptaskd import batch
    from ptaskd.pool import requirements

    if others := click.get_current_context().args:
        raise UsageError(_advice_for_several([flags["file"], *others], flags))
    if flags["resume"] and not flags["record"]:
        raise UsageError("--resume needs the record of the earlier run; add --record DIR")
    if flags["keep_order"] and flags["stream"]:
        raise UsageError("--keep-order holds output back and --stream does not; give one of them")
    for warning in requirements.check(flags["record"] or tempfile.gettempdir()):
        say(warning)
    began, settings = time.monotonic(), given_flags({name: flags.pop(name) for name in _SETTINGS})
    result = batch.run(batch.RunOptions(flags=settings, **flags))
    if result.signal != signal.SIGPIPE:
        for line in (*text.name_failures(result.failures, result.failed), *result.complaints):
            say(line)
        if not flags["dry_run"] and (result.exit_code or result.skipped or sys.stderr.isatty()):
            say(_summary(result, time.monotonic() - began))
    sys.exit(result.exit_code)


def _advice_for_several(words: list[str], flags: dict[str, Any]) -> str:
    """The error for several FILEs. After `run --handler CMD *.tmp`, the user most likely means the names as items."""
    cause = f"run reads its tasks from one FILE, and was given {len(words):,}"
    listed = shlex.join(words) if len(words) <= 5 else f"{shlex.join(words[:2])} ..."
    for name in ("handler", "call"):
        if flags[name]:
            command = f"printf '%s\\0' {listed} | ptaskd run -0 --{name} {shlex.quote(flags[name])} -"
            return f"{cause}; to make each name an item, write: {command}"
    if all(map(os.path.exists, words)):
        return f"{cause}; to run the lines of all, write: cat {listed} | ptaskd run -"
    return f"{cause}; to run a command, write: echo {shlex.quote(listed)} | ptaskd run -"


def _summary(result: "Result", seconds: float) -> str:
    others = {"failed": result.failed, "did not finish": result.unfinished, "succeeded before": result.skipped}
    counts = [f"{result.succeeded:,} succeeded", *(f"{count:,} {what}" for what, count in others.items() if count)]
    summary = f"{', '.join(counts)}, in {show_duration(seconds)}"
    return f"interrupted: {summary}" if result.signal else summary
