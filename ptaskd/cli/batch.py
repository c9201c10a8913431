"""What `run` and `map` share: the flags of a batch, their checks, and its summary."""

import signal
import sys
import time
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import click

from ptaskd.cli.options import Duration, given_flags, stack
from ptaskd.cli.output import say
from ptaskd.errors import UsageError
from ptaskd.model.units import show_duration
from ptaskd.report import text

if TYPE_CHECKING:
    from ptaskd.batch.options import Result, RunOptions
    from ptaskd.batch.source import OpenInput

_SETTINGS = ("workers", "shell", "handler", "call", "timeout", "retries", "retry_delay", "grace")
_POOL_SETTINGS = ("gpus", "rate")

batch_options = stack(
    click.option("-k", "--keep-order", is_flag=True, help="Print output in the order of the input."),
    click.option("--stream", is_flag=True, help="Print whole lines as they come."),
    click.option("--tag", is_flag=True, help="Put the task's inputs, name or id and a tab before each line."),
    click.option("--fail-fast", is_flag=True, help="After a failure, start no more."),
    click.option("--fail-fast-now", is_flag=True, help="After a failure, also end the running tasks."),
    click.option("--gpus", metavar="0,1", help="Give each task one of these in CUDA_VISIBLE_DEVICES."),
    click.option("--rate", metavar="N/s", help="Start at most N tasks a second (or /m, /h)."),
    click.option("--dry-run", is_flag=True, help="Print the tasks, and run none."),
    click.option("--grace", metavar="D", type=Duration(), help="The time between TERM and KILL. [default: 10s]"),
    click.option("--junit", metavar="FILE", type=click.Path(readable=False), help="Write a JUnit report."),
    click.option("--record", metavar="DIR", type=click.Path(), help="Keep the store in DIR, for 'ptaskd -C DIR list'."),
    click.option("--resume", is_flag=True, help="With --record: skip what succeeded before."),
)
"""The flags that mean something only in the foreground, and --dry-run. None of them is an option of a task."""


def end_on_interrupt() -> None:
    """Call this before importing the batch, since Python may swallow a KeyboardInterrupt in an import."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def make_options(flags: Mapping[str, Any], task_options: Mapping[str, Any]) -> "RunOptions":
    """Check a command's flags. Each is a setting or a field of `RunOptions`. `task_options` are already parsed."""
    from ptaskd.batch.options import RunOptions
    from ptaskd.batch.pool_settings import make_pool_settings

    if flags["resume"] and not flags["record"]:
        raise UsageError("--resume needs the record of the earlier run; add --record DIR")
    if flags["keep_order"] and flags["stream"]:
        raise UsageError("--keep-order holds output back and --stream does not; give one of them")
    if task_options.get("max_cpus"):
        raise UsageError(
            "--max-cpus needs a delegated cgroup, and a batch has none; "
            "submit the tasks to a pool that runs under its systemd unit ('ptaskd units'), or use --nice"
        )
    settings = given_flags({name: value for name, value in flags.items() if name in _SETTINGS})
    fields = {name: value for name, value in flags.items() if name not in _SETTINGS + _POOL_SETTINGS}
    fields["fail_fast"] = flags["fail_fast"] or flags["fail_fast_now"]
    return RunOptions(flags=settings, task_options=task_options, pool_settings=make_pool_settings(flags), **fields)


def run_batch(options: "RunOptions", open_input: "OpenInput") -> NoReturn:
    """Run a batch, say how it went, and exit with its code."""
    import tempfile

    from ptaskd.batch.run import run
    from ptaskd.pool import requirements

    for warning in requirements.check(options.record or tempfile.gettempdir()):
        say(warning)
    began = time.monotonic()
    result = run(options, open_input)
    if result.signal != signal.SIGPIPE:
        for line in (*text.name_failures(result.failures, result.failed), *result.complaints):
            say(line)
        if not options.dry_run and (result.exit_code or result.skipped or sys.stderr.isatty()):
            say(_summary(result, time.monotonic() - began))
    sys.exit(result.exit_code)


def _summary(result: "Result", seconds: float) -> str:
    others = {"failed": result.failed, "did not finish": result.unfinished, "succeeded before": result.skipped}
    counts = [f"{result.succeeded:,} succeeded", *(f"{count:,} {what}" for what, count in others.items() if count)]
    summary = f"{', '.join(counts)}, in {show_duration(seconds)}"
    if result.causes:
        summary += f"; failures: {text.group_by_cause(Counter(result.causes))}"
    return f"interrupted: {summary}" if result.signal else summary
