"""Putting a batch together, and taking it apart again however it ends."""

import errno
import os
import select
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from ptaskd.batch.advice import BatchDrafter
from ptaskd.batch.backpressure import Pacer
from ptaskd.batch.console import Console, say
from ptaskd.batch.family import Family
from ptaskd.batch.foreground import Foreground
from ptaskd.batch.input import Input, open_input
from ptaskd.batch.options import Result, RunOptions
from ptaskd.batch.output import InOrder, Printer, Streaming
from ptaskd.batch.progress import Watch
from ptaskd.batch.record import Record
from ptaskd.batch.resume import Successes
from ptaskd.batch.script import Script
from ptaskd.batch.source import Lines, Source
from ptaskd.batch.supervisor import Order, SupervisorProcess
from ptaskd.errors import describe
from ptaskd.execution.check import check_runners
from ptaskd.model import handler
from ptaskd.model.task import Draft, Kind, decode_command, printable
from ptaskd.pool.worker.boot import allow_descriptors
from ptaskd.report import junit
from ptaskd.store import Store
from ptaskd.system import libc


def run(run_options: RunOptions) -> Result:
    """Run a batch to its end. No process or temporary file of it is left when this returns or raises."""
    console = Console()

    def leave(number: int) -> None:
        console.unblock()
        sys.exit(128 + number)

    _on_signals(leave)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with ExitStack() as cleanup:
        given, record = open_input(run_options, cleanup), Record(run_options, cleanup)
        cleanup.callback(console.close)
        return (_dry_run if run_options.dry_run else _perform)(run_options, given, record, console, cleanup)


def _perform(run_options: RunOptions, given: Input, record: Record, console: Console, cleanup: ExitStack) -> Result:
    allow_descriptors(record.settings.workers)
    record.claim(cleanup)
    for notice in check_runners(record.paths, record.settings):
        say(notice)
    report = junit.Report(run_options.junit, run_options.file) if run_options.junit else None
    if report:
        cleanup.callback(report.close)
    family = Family()
    pacer = Pacer() if run_options.stream else None
    keeper = cleanup.enter_context(closing(SupervisorProcess(record, run_options.fail_fast, pacer)))
    store = cleanup.enter_context(Store(record.paths, record.settings, create=False))
    record.begin_run(store.queries.last_id(), run_options.resume)
    successes = _successes(run_options, record, store)
    grouped = InOrder if run_options.keep_order else Printer
    printer = Streaming(record, store, console, pacer) if pacer else grouped(record, store, console)
    watch = Watch(store, console, printer, given.is_script, report)
    front = Foreground(record, store, console, keeper, watch, successes, run_options.fail_fast)
    signals: list[int] = []

    def interrupt(number: int) -> None:
        front.order(Order.KILL if signals else Order.STOP)
        signals.append(number)
        console.unblock()
        if front.lost_its_keeper:
            family.kill()

    _on_signals(interrupt)
    if signal.getsignal(signal.SIGTSTP) is not signal.SIG_IGN:
        signal.signal(signal.SIGTSTP, lambda *_: family.suspend(spared=keeper.pid))
    with closing(_source(run_options, given, record, console, keeper.script_token)) as source:
        try:
            front.run(source, family)
        except BaseException:
            front.order(Order.STOP)
            record.check_store()  # its loss is the cause of whatever else has failed
            raise
        watch.close()
    console.flush()
    if front.ordered is Order.STOP and front.lost_its_reader:
        signals.append(signal.SIGPIPE)
    complaints = [
        source.complaint,
        (front.ordered is None or front.lost_its_keeper) and "the batch's supervisor was stopped or killed",
        printer.lost
        and f"some output was lost, for want of room in {record.paths.directory} or because it was deleted",
    ]
    counts = (watch.succeeded, watch.failed, watch.open, successes.skipped)
    return _result(Result(*counts, watch.failures, [each for each in complaints if each], None), console, signals)


def _dry_run(run_options: RunOptions, given: Input, record: Record, console: Console, cleanup: ExitStack) -> Result:
    """Print what would run. A task script does run, but none of its calls does."""
    libc.adopt_orphans()
    if "handler" in run_options.flags and (warning := handler.warning(run_options.flags["handler"])):
        say(warning)
    successes, complaints = Successes([], None, temporary=True), list[str]()
    if run_options.resume and record.has_store():
        record.paths.check()
        successes = _successes(run_options, record, cleanup.enter_context(Store(record.paths, record.settings)))

    def admit(drafts: list[Draft]) -> Sequence[int]:
        for draft in successes.remaining(drafts):
            if not draft.rejection:
                console.write("stdout", _as_it_would_run(draft) + b"\n", author=admit)
            elif len(complaints) < 20:
                complaints.append(draft.rejection)
        return ()

    with closing(_source(run_options, given, record, console, "")) as source:
        try:
            while not source.done and not console.failure:
                source.attend(select.select(source.descriptors(0), [], [], source.timeout)[0], admit)
                console.flush()
        finally:
            source.terminate()
    complaints += filter(None, [source.complaint])
    return _result(Result(0, 0, 0, successes.skipped, [], complaints, None), console, [])


def _as_it_would_run(draft: Draft) -> bytes:
    if draft.kind is Kind.SHELL:
        return draft.command
    if "handler" in draft.options:
        words = [os.fsdecode(word) for word in handler.fill(draft.options["handler"], draft.command)]
    elif "call" in draft.options:
        return os.fsencode(f"{draft.options['call']}({os.fsdecode(draft.command)!r})")
    else:
        words = list(decode_command(draft.kind, draft.command))
    name = f"{printable(draft.options['name'])}: " if draft.kind is Kind.SCRIPT and "name" in draft.options else ""
    return os.fsencode(name + shlex.join(words))


def _source(run_options: RunOptions, given: Input, record: Record, console: Console, token: str) -> Source:
    drafter = BatchDrafter(record.settings, {}, record.paths.base)
    if given.is_script:
        return Script(given, drafter, console, record.settings.workers, record.paths.directory, token)
    return Lines(given, drafter, run_options.null)


def _successes(run_options: RunOptions, record: Record, store: Store) -> Successes:
    earlier = record.history.successes(store, record.last_id_before_this_run() + 1) if run_options.resume else ()
    return Successes(earlier, record.settings.shell, record.temporary)


def _result(result: Result, console: Console, signals: list[int]) -> Result:
    if console.failure and console.failure.errno == errno.EPIPE:
        signals.append(signal.SIGPIPE)
    elif console.failure:
        result.complaints.append(f"cannot write to {describe(console.failure)}")
    return result._replace(signal=next(iter(signals), None))


def _on_signals(act: Callable[[int], None]) -> None:
    """A hangup is left alone under `nohup`."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda caught, _frame: act(caught))
