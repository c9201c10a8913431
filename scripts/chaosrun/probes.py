"""Probes in a pool's processes, which add to the run's journal what no task can see. They change no behaviour.

`taken` and `claimed` are written before an attempt is handed out, under the lock that orders the hand-outs. So a kill
can leave a note without an attempt, but no attempt without a note. `journalled` and `looked` are written afterwards.
"""

import os
import pkgutil
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

MARK = "PTASKD_CHAOS_MARK"
"""The variable that marks the processes of a run. In a pool's processes, its value is the pool's directory."""

Wrapper = Callable[..., Any]


def wrap(target: str, wrapper: Wrapper) -> None:
    """Have `wrapper` called in place of `target`. It gets the real function first."""
    owner, _, name = target.rpartition(".")
    real = getattr(place := pkgutil.resolve_name(owner), name)
    setattr(place, name, wraps(real)(lambda *arguments, **named: wrapper(real, *arguments, **named)))


def note(root: Path, *words: object) -> None:
    with open(root / "journal", "ab", buffering=0) as journal:
        journal.write(" ".join(map(str, words)).encode() + b"\n")


def install() -> None:
    directory = Path(os.environ[MARK])
    root, host = directory.parent, directory.name

    def note_taken(real, task, token, attempt, worker):
        note(root, "taken", task, attempt, host, token)
        return real(task, token, attempt, worker)

    def note_claimed(real, *arguments):
        claim = real(*arguments)
        note(root, "claimed", claim.id, claim.attempt, host, claim.token)
        return claim

    def note_urgent_task_chosen(real, *arguments):
        assignment = real(*arguments)
        if assignment.priority:
            note(root, "chosen", assignment.id, assignment.attempt, host, assignment.token)
        return assignment

    def note_success_journalled(real, worker):
        claim, outcome = worker._claim, worker._outcome
        entry = real(worker)
        if outcome and outcome.reason is None:
            note(root, "journalled", claim.id, claim.attempt, host, claim.token)
        return entry

    def note_no_time_due(real, scheduler):
        before, seconds = scheduler._read_at, real(scheduler)
        if scheduler._read_at != before:
            note(root, "looked", scheduler._read_at, time.time())
        return seconds

    wrap("ptaskd.pool.supervisor.scheduler.Scheduler.advance", note_no_time_due)
    wrap("ptaskd.ipc.journal.encode_start", note_taken)
    wrap("ptaskd.store.attempts.Attempts.claim", note_claimed)
    wrap("ptaskd.store.attempts.Attempts.assignment", note_urgent_task_chosen)
    wrap("ptaskd.pool.worker.loop.Worker._exchange_with_scoreboard", note_success_journalled)
