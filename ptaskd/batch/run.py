"""Putting the parts of a batch together, and taking them apart however the batch ends."""

import errno
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

from ptaskd.batch.backpressure import Pacer
from ptaskd.batch.console import Console
from ptaskd.batch.dry_run import dry_run
from ptaskd.batch.foreground import Foreground
from ptaskd.batch.launcher import BatchLauncher
from ptaskd.batch.options import Result, RunOptions
from ptaskd.batch.output import OrderedPrinter, Printer, StreamingPrinter
from ptaskd.batch.processes import BatchProcesses
from ptaskd.batch.progress import Progress
from ptaskd.batch.record import Record
from ptaskd.batch.resume import ResumeFilter
from ptaskd.batch.source import BatchDrafter, OpenedInput, OpenInput, Source, SourceContext, StartSource
from ptaskd.batch.supervisor import Shutdown, SupervisorProcess
from ptaskd.errors import describe
from ptaskd.execution.check import check_runners
from ptaskd.ipc.stderr import say
from ptaskd.pool.requirements import allow_descriptors
from ptaskd.report import junit
from ptaskd.store import Store


def run(options: RunOptions, open_input: OpenInput) -> Result:
    """Run a batch to its end. None of its processes or temporary files is left when this returns or raises."""
    console = Console()

    def exit_at_once(signal_number: int) -> None:
        console.unblock()
        sys.exit(128 + signal_number)

    _on_interrupt(exit_at_once)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with ExitStack() as cleanup:
        given = open_input(cleanup)
        record = Record(options, cleanup)
        cleanup.callback(console.close)
        start_source = partial(_start_source, options, given, record, console)
        if options.dry_run:
            result = dry_run(options, record, console, start_source)
        else:
            result = _run_tasks(options, record, console, start_source, cleanup, given.announce)
        return _with_write_error(result, console.write_error)


def _start_source(
    options: RunOptions, given: OpenedInput, record: Record, console: Console, resume: ResumeFilter, token: str
) -> Source:
    drafter = BatchDrafter(record.settings, options.task_options, record.paths.base)
    return given.start_source(SourceContext(drafter, record, console, resume, token))


def _run_tasks(
    options: RunOptions, record: Record, console: Console, start_source: StartSource, cleanup: ExitStack, announce: bool
) -> Result:
    allow_descriptors(record.settings.workers)
    record.claim(cleanup)
    for notice in check_runners(record.paths, record.settings):
        say(notice)
    report = cleanup.enter_context(closing(junit.Report(options.junit, options.file))) if options.junit else None
    processes = BatchProcesses()
    pacer = Pacer() if options.stream else None
    launcher = partial(BatchLauncher, pacer=pacer, temporary=record.temporary)
    supervisor = cleanup.enter_context(closing(SupervisorProcess(record, launcher)))
    store = cleanup.enter_context(Store(record.paths, record.settings, create=False))
    record.begin_run(store.queries.last_id(), options.resume)
    resume = record.load_filter(store, options.resume)
    printer = _make_printer(options, record, store, console, pacer)
    progress = Progress(store, console, printer, announce, report)
    foreground = Foreground(record, store, console, supervisor, processes, progress, resume, options.fail_fast_now)

    _on_interrupt(foreground.interrupt)
    if signal.getsignal(signal.SIGTSTP) is not signal.SIG_IGN:
        signal.signal(signal.SIGTSTP, lambda *_: processes.suspend(spared_pid=supervisor.pid))
    with closing(start_source(resume, supervisor.source_token)) as source:
        try:
            foreground.run(source)
        except BaseException:
            foreground.shut_down(Shutdown.STOP)
            record.check_store()  # if the store is gone, that is the cause to report
            raise
        progress.close()
    console.flush()

    errors = [source.error] if source.error else []
    if foreground.shutdown is None or foreground.supervisor_died:
        errors.append("the batch's supervisor was stopped or killed")
    if printer.lost_output:
        errors.append(f"some output was lost, for want of room in {record.paths.directory} or because it was deleted")
    return Result(
        succeeded=progress.succeeded,
        failed=progress.failed,
        unfinished=progress.open,
        skipped=resume.skipped,
        failures=progress.failures,
        errors=errors,
        signal=_find_ending_signal(foreground),
        causes=progress.causes,
    )


def _make_printer(options: RunOptions, record: Record, store: Store, console: Console, pacer: Pacer | None) -> Printer:
    if pacer:
        return StreamingPrinter(record, store, console, options.tag, pacer)
    if options.keep_order:
        return OrderedPrinter(record, store, console, options.tag)
    return Printer(record, store, console, options.tag)


def _find_ending_signal(foreground: Foreground) -> int | None:
    if foreground.signals:
        return foreground.signals[0]
    if foreground.shutdown is Shutdown.STOP and foreground.stdout_closed:
        return signal.SIGPIPE
    return None


def _with_write_error(result: Result, error: OSError | None) -> Result:
    """A reader that has left ends the batch quietly, as SIGPIPE would. Any other failure to print is reported."""
    if error is None:
        return result
    if error.errno == errno.EPIPE:
        return result._replace(signal=result.signal or signal.SIGPIPE)
    return result._replace(errors=[*result.errors, f"cannot write to {describe(error)}"])


def _on_interrupt(handle: Callable[[int], None]) -> None:
    """Catch Ctrl-C, TERM and a hangup. Under `nohup`, a hangup stays ignored."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda caught, _frame: handle(caught))
