"""Asking something of running attempts, and waiting until their workers have done it or said why not."""

import os
import signal
import time
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ptaskd.errors import PtaskdError, UsageError, suggestion
from ptaskd.model.requests import ENDED_FIRST, LIMITS, Action
from ptaskd.model.task import Selection, State
from ptaskd.pool.delivery import deliver
from ptaskd.store import schema
from ptaskd.system.terminal import MAX_LINE

if TYPE_CHECKING:
    from ptaskd.client.session import Session

SIGNALS = {name.removeprefix("SIG"): int(number) for name, number in signal.Signals.__members__.items()}
_ANSWER_TIMEOUT = 10.0
_DELIVER_EVERY = 0.5
_MOST_LISTED = 10


def ask(session: "Session", selection: Selection, action: Action, argument: object, dry_run: bool) -> list[int]:
    """Returns the running tasks of `selection`, once the request has taken effect for each. Otherwise it raises."""
    if not (ids := session.store.requests.running(selection)):
        raise UsageError("none of the selected tasks is running; 'ptaskd list --state running' shows those that are")
    session.store.migrations.require(schema.REQUESTS, f"'ptaskd {action}'")
    if not dry_run and (failures := _carry_out(session, ids, action, argument)):
        raise PtaskdError(_report(failures, len(ids)))
    return ids


def send_line(session: "Session", selection: Selection, text: str | bytes) -> None:
    """Type `text` and a newline to the one running task of `selection`."""
    line = _encode_line(text)
    if len(ids := ask(session, session.resolve(selection), Action.SEND, line, dry_run=True)) > 1:
        raise UsageError(
            f"{len(ids)} of those tasks are running, and a line goes to one; give its id, such as {ids[0]}"
        )
    if failures := _carry_out(session, ids, Action.SEND, line):
        raise PtaskdError(_report(failures, 1))


def change_limits(
    session: "Session", ids: Sequence[int], changes: Mapping[str, Any], named: Collection[int]
) -> str | None:
    """After an edit of the tasks `ids`, give its limits to those attempts that have begun with the old ones.

    Missing one of the tasks `named` is an error. For others it returns a note, since the first release skipped
    running tasks in such an edit, and so succeeded.
    """
    if not changes.keys() <= LIMITS:
        return None
    store = session.store
    if not (running := sorted({*store.queries.select(Selection(states=(State.RUNNING,)))}.intersection(ids))):
        return None
    try:
        store.migrations.require(schema.REQUESTS, "that")
    except UsageError as error:
        missed, cause = set(running), str(error)
    else:
        failures = _carry_out(session, running, Action.LIMIT, list(changes))
        failures = {task: why for task, why in failures.items() if why != ENDED_FIRST}
        missed, cause = set(failures), _report(failures, len(running))
    note = f"the edit is stored for later attempts, but has not reached every running one: {cause}"
    if not missed.isdisjoint(named):
        raise PtaskdError(note)
    return note if missed else None


def cancel_running(session: "Session") -> None:
    """Tell this host's workers of a cancel that has been stored. Other hosts hear of it from the store."""
    deliver(session.store, session.slots, session.store.requests.pending())


def parse_signal(given: object) -> int:
    """The number of a signal that is given as `USR1`, `sigusr1`, `10` or `signal.SIGUSR1`."""
    text = str(int(given) if isinstance(given, signal.Signals) else given)
    if text.isascii() and text.isdigit():
        if len(text) < 4 and int(text) in signal.valid_signals():
            return int(text)
        raise UsageError(
            f"there is no signal {text:.80}; the signal comes first, as in 'ptaskd signal USR1 {text:.80}'"
        )
    if (name := text.upper().removeprefix("SIG")) not in SIGNALS:
        raise UsageError(f"{text!r:.80} is not a signal; {suggestion(name[:80], SIGNALS)}")
    return SIGNALS[name]


def _encode_line(text: str | bytes) -> str:
    """The argument of a request to type `text`."""
    if not isinstance(text, str | bytes):
        raise UsageError(f"the line to send is text or bytes, not {type(text).__name__}")
    try:
        line = os.fsencode(text)
    except UnicodeEncodeError as error:
        raise UsageError(f"the line cannot be encoded ({error.reason}); give it as bytes") from None
    if len(line) > MAX_LINE:
        raise UsageError(f"the line has {len(line)} bytes, and a terminal takes at most {MAX_LINE}; send shorter ones")
    return line.hex()


def _carry_out(session: "Session", ids: Sequence[int], action: Action, argument: object) -> dict[int, str]:
    """Returns the tasks for which the request is not known to have taken effect, each with the cause."""
    requests = session.store.requests
    number = requests.add(ids, action, argument)
    began = deliver_at = time.monotonic()
    while (progress := requests.progress(ids, number)).waiting and (now := time.monotonic()) < began + _ANSWER_TIMEOUT:
        if not session.is_up():
            down = "the pool is not running; 'ptaskd start' or 'ptaskd stop' cleans up after it"
            requests.forget(ids, number)
            return progress.refusals | dict.fromkeys(progress.waiting, down)
        if now >= deliver_at:
            deliver(session.store, session.slots, requests.pending())
            deliver_at = now + _DELIVER_EVERY
        time.sleep(min(0.005 + (now - began) / 10, 0.1))
    requests.forget([task for task in ids if task not in progress.waiting], number)
    return progress.refusals | {
        task: f"its worker on host {host} has not answered in {_ANSWER_TIMEOUT:.0f}s; "
        "the request stands, and takes effect if that worker gets it while this attempt runs"
        for task, host in progress.waiting.items()
    }


def _report(failures: Mapping[int, str], asked: int) -> str:
    parts = [f"task {task}: {why}" for task, why in sorted(failures.items())[:_MOST_LISTED]]
    if asked > 1:
        parts.insert(0, f"it took effect for {asked - len(failures)} of {asked} tasks")
    if len(failures) > _MOST_LISTED:
        parts.append(f"and {len(failures) - _MOST_LISTED} more")
    return "; ".join(parts)
