"""The attempts that ran in a window of time, by worker.

Attempts have no index of times, so they are found through their tasks: those that ended in the window or after it,
and those that are open. Each of these searches has a limit, so that the answer is quick in a store of any size.
"""

import math

from ptaskd.model.history import Activity, Span, Window
from ptaskd.model.status import BUCKETS
from ptaskd.model.task import State
from ptaskd.store.history import last_endings_before
from ptaskd.store.schema import DELAYED
from ptaskd.store.transaction import Row, Transaction

MOST_TASKS = 40_000
"""How many succeeded and failed tasks are read in the window. If fewer are there, the rest may be read after it."""
_FEWEST_AFTER = 5000
_MOST_OTHERS = 5000
_MOST_SINGLE = 1500
_SHORTEST_READ = 0.01

_COUNT = """SELECT count(*) FROM (
    SELECT 1 FROM tasks WHERE state = ? AND ending > ? AND ending <= ? ORDER BY ending LIMIT ?) AS counted"""
_NTH = """SELECT finished_at FROM tasks WHERE id = (
    SELECT id FROM tasks WHERE state = ? AND ending > ? AND ending <= ? ORDER BY ending {order} LIMIT 1 OFFSET ?)"""
_RUNNING = "SELECT host, worker, started_at, id FROM tasks WHERE state = 'running' AND started_at < ?"
_RUN_BUCKETS = "SELECT DISTINCT name FROM counters WHERE name LIKE 'run %' AND name <> 'run sum' AND value > 0"

_SPANS = """
    SELECT host, worker, has_failed, min(started_at), max(finished_at), count(*), sum(finished_at - started_at), min(id)
    FROM ({attempts}) AS found WHERE started_at < ? AND finished_at >= ?
    GROUP BY CASE WHEN finished_at - started_at < ? THEN CAST(started_at / ? AS bigint) ELSE -started_at END,
             worker, host, has_failed"""
_FROM_TASKS = "SELECT id, host, worker, reason IS NOT NULL AS has_failed, started_at, finished_at FROM tasks WHERE {}"
_FROM_ATTEMPTS = """SELECT task AS id, host, worker, reason IS NOT NULL AS has_failed, started_at, finished_at
                    FROM attempts WHERE task IN (SELECT id FROM tasks WHERE {})"""

# The row of a task describes its only attempt, if that attempt is what ended it. This saves a search for most tasks.
_HAS_OWN_ROW = "attempts = 1 AND coalesce(reason, state) IN ('succeeded', 'exit', 'signal', 'timeout', 'exception')"
_ENDED = "state = ? AND ending > ? AND ending <= ?"
_ENDED_AT_ONCE = _FROM_TASKS.format(f"{_ENDED} AND {_HAS_OWN_ROW}")
_ENDED_OTHERWISE = _FROM_ATTEMPTS.format(f"{_ENDED} AND attempts > 0 AND NOT ({_HAS_OWN_ROW})")
_CANCELLED = _FROM_ATTEMPTS.format(f"{_ENDED} ORDER BY ending, id LIMIT {_MOST_OTHERS}")
_OPEN = " UNION ".join(
    _FROM_ATTEMPTS.format(tasks)
    for tasks in (
        "state = 'running'",
        f"state = 'queued' ORDER BY ending, id LIMIT {_MOST_OTHERS}",
        f"{DELAYED} ORDER BY due_at LIMIT {_MOST_OTHERS}",
    )
)
_BULK = (State.SUCCEEDED, State.FAILED)


def activity(transaction: Transaction, window: Window, columns: int) -> Activity:
    """If the attempts are many, the window is cut into `columns`, and the short ones in each become one span."""
    start, count = _readable_start(transaction, window)
    resolution = max(window.end - start, _SHORTEST_READ) / columns
    end = _readable_end(transaction, window.end, max(MOST_TASKS - count, _FEWEST_AFTER))
    searches = [(_OPEN, ()), (_CANCELLED, _endings(transaction, State.CANCELLED, Window(start, math.inf)))]
    for state in _BULK:
        endings = _endings(transaction, state, Window(start, end))
        searches += [(_ENDED_AT_ONCE, endings), (_ENDED_OTHERWISE, endings)]

    def ended(shortest: float) -> list[Span]:
        return [
            Span(host, worker, State.FAILED if has_failed else State.SUCCEEDED, *rest)
            for attempts, parameters in searches
            for host, worker, has_failed, *rest in transaction.rows(
                _SPANS.format(attempts=attempts), *parameters, window.end, start, shortest, resolution
            )
        ]

    spans = ended(0.0 if count <= _MOST_SINGLE else resolution)
    if count <= _MOST_SINGLE and len(spans) > 2 * _MOST_SINGLE:  # few tasks, but with many attempts
        spans = ended(resolution)
    spans += [
        Span(host, worker, State.RUNNING, started_at, transaction.now, 1, transaction.now - started_at, task)
        for host, worker, started_at, task in transaction.rows(_RUNNING, window.end)
        if window.start < transaction.now
    ]
    return Activity(
        spans,
        resolution if any(span.attempts > 1 for span in spans) else 0.0,
        unread_before=start if start > window.start else None,
        unread_after=end if end < min(transaction.now, window.end + _longest_attempt(transaction)) else None,
    )


def _endings(transaction: Transaction, state: State, window: Window) -> Row:
    return state.value, *last_endings_before(transaction, state, window)


def _readable_start(transaction: Transaction, window: Window) -> tuple[float, int]:
    """The window's start, or a later time if too many tasks ended in it; and at most how many ended from then on."""
    ranges = [_endings(transaction, state, window) for state in _BULK]
    counts = [transaction.value(_COUNT, *each, MOST_TASKS + 1) for each in ranges]
    if sum(counts) <= MOST_TASKS:
        return window.start, sum(counts)
    times = [transaction.value(_NTH.format(order="DESC"), *each, MOST_TASKS // len(_BULK)) for each in ranges]
    return max(filter(None, times), default=window.start), MOST_TASKS


def _readable_end(transaction: Transaction, start: float, most: int) -> float:
    """A time until which at most about `most` tasks ended, counted from `start`."""
    rest = Window(start, math.inf)
    ranges = [_endings(transaction, state, rest) for state in _BULK]
    times = [transaction.value(_NTH.format(order="ASC"), *each, most // len(_BULK)) for each in ranges]
    return max(min(filter(None, times), default=rest.end), start)


def _longest_attempt(transaction: Transaction) -> float:
    """A bound from the histogram of run times."""
    bounds = [*BUCKETS, math.inf]
    return max((bounds[int(name.split()[1])] for (name,) in transaction.rows(_RUN_BUCKETS)), default=0.0)
