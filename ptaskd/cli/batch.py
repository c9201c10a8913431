"""What `run` and `map` share: the flags of a batch, their checks, and its summary."""

import signal
import sys
import time
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import click

from ptaskd.cli.help import OptionGroup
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

_BATCH = OptionGroup(
    "Batch options", "A batch is a set of tasks that 'ptaskd run' or 'ptaskd map' runs in the foreground."
)

batch_options = stack(
    _BATCH.option(
        "-k",
        "--keep-order",
        is_flag=True,
        help="Print the tasks' output in the order of the input, instead of the order in which they end.",
    ),
    _BATCH.option(
        "--stream", is_flag=True, help="Print each line of output as it comes, instead of when its task ends."
    ),
    _BATCH.option(
        "--tag",
        is_flag=True,
        help="Begin each line of output with a label and a tab. The label is the task's inputs, or else its name, or "
        "else its id.",
    ),
    _BATCH.option("--fail-fast", is_flag=True, help="Start no more tasks once one has failed. Running tasks finish."),
    _BATCH.option(
        "--fail-fast-now", is_flag=True, help="Start no more tasks once one has failed, and end those that are running."
    ),
    _BATCH.option(
        "--gpus",
        metavar="0,1",
        help="Give each task one of these GPUs, in CUDA_VISIBLE_DEVICES. By default, one task runs on each GPU.",
    ),
    _BATCH.option(
        "--rate", metavar="N/s", help="Start at most N tasks a second. Write N/m for a minute, or N/h for an hour."
    ),
    _BATCH.option(
        "--dry-run",
        is_flag=True,
        help="Print the commands that would run, and run none of them. A task script itself still runs.",
    ),
    _BATCH.option(
        "--grace",
        metavar="DURATION",
        type=Duration(),
        help="How long a task that is being ended has to exit after the signal TERM, before it gets KILL. "
        "[default: 10s]",
    ),
    _BATCH.option(
        "--junit",
        metavar="FILE",
        type=click.Path(readable=False),
        help="Write a JUnit XML report of the tasks to FILE.",
    ),
    _BATCH.option(
        "--record",
        metavar="DIR",
        type=click.Path(),
        help="Keep the tasks' results and output in DIR, for --resume and for commands such as 'ptaskd -C DIR list'.",
    ),
    _BATCH.option(
        "--resume", is_flag=True, help="Skip the tasks that succeeded in an earlier run with the same --record."
    ),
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
        for line in (*text.name_failures(result.failures, result.failed), *result.errors):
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
