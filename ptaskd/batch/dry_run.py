"""`--dry-run`: printing the commands that a batch would run. A task script does run, but none of its calls does."""

import os
import select
import shlex
from collections.abc import Sequence
from contextlib import closing

from ptaskd.batch.console import Console
from ptaskd.batch.options import Result, RunOptions
from ptaskd.batch.record import Record
from ptaskd.batch.resume import ResumeFilter
from ptaskd.batch.source import StartSource
from ptaskd.ipc.stderr import say
from ptaskd.model import handler
from ptaskd.model.escaping import printable
from ptaskd.model.task import Draft, Kind, decode_command
from ptaskd.store import Store
from ptaskd.system import libc

_MOST_REJECTIONS = 20


def dry_run(options: RunOptions, record: Record, console: Console, start_source: StartSource) -> Result:
    libc.adopt_orphans()
    if "handler" in options.flags and (warning := handler.warning(options.flags["handler"])):
        say(warning)
    resume = ResumeFilter([], None, temporary=True)
    if options.resume and record.has_store():
        record.paths.check()
        with Store(record.paths, record.settings) as store:
            resume = record.load_filter(store, resume=True)
    errors: list[str] = []

    def print_drafts(drafts: list[Draft]) -> Sequence[int]:
        for draft in resume.remaining(drafts):
            if not draft.rejection:
                console.write("stdout", _format_command(draft) + b"\n", author=print_drafts)
            elif len(errors) < _MOST_REJECTIONS:
                errors.append(draft.rejection)
        return ()

    with closing(start_source(resume, "")) as source:
        try:
            while not source.done and not console.write_error:
                readable, _, _ = select.select(source.descriptors(queued=0), [], [], source.timeout)
                source.read(readable, print_drafts)
                console.flush()
        finally:
            source.terminate()
    if source.error:
        errors.append(source.error)
    return Result(succeeded=0, failed=0, unfinished=0, skipped=resume.skipped, failures=[], errors=errors)


def _format_command(draft: Draft) -> bytes:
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
