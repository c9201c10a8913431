"""When tasks ended, and why they failed.

An index of times would slow down every task. The index `by_state` has the order in which endings were recorded,
which is nearly the same. So a time becomes an ending by a binary search, and tasks are counted between two endings.
Each task is counted once, but one that was recorded late, as after a crash, may be counted later than it ended.
"""

from collections.abc import Sequence
from itertools import pairwise

from ptaskd.model.history import Cause, Throughput, Window
from ptaskd.model.task import ENDED, Reason, State
from ptaskd.store import reasons
from ptaskd.store.schema import DELAYED
from ptaskd.store.transaction import POOL, Transaction

_LAST_ENDING_BEFORE = """
    WITH RECURSIVE search (found, step) AS (
        SELECT CAST(0 AS bigint), CAST(? AS bigint)
        UNION ALL
        SELECT CASE WHEN (SELECT finished_at FROM tasks WHERE state = ? AND ending >= found + step
                          ORDER BY ending LIMIT 1) < ? THEN found + step ELSE found END, step / 2
        FROM search WHERE step > 0)
    SELECT max(found) FROM search"""
_COUNT = "SELECT count(*) FROM tasks WHERE state = ? AND ending > ? AND ending <= ?"
_IS_WORK = "started_at IS NOT NULL OR state <> 'cancelled'"
_LATEST_END = f"""SELECT max(finished_at) FROM (
    SELECT state, started_at, finished_at FROM tasks WHERE state = ? ORDER BY ending DESC LIMIT 1000) AS latest
    WHERE {_IS_WORK}"""
_EARLIEST_START = f"""
    SELECT min(coalesce((SELECT min(started_at) FROM attempts WHERE task = id AND finished_at >= ?), finished_at))
    FROM (SELECT id, state, started_at, finished_at FROM tasks
          WHERE state = ? AND ending >= ? ORDER BY ending LIMIT 1000) AS earliest
    WHERE {_IS_WORK}"""
_QUEUED_AGAIN = [
    f"""SELECT started_at, finished_at FROM attempts WHERE task IN (
        SELECT id FROM (SELECT id, attempts FROM tasks WHERE {tasks} LIMIT 1000) AS queued WHERE attempts > 0)"""
    for tasks in ("state = 'queued' ORDER BY ending, id", f"{DELAYED} ORDER BY due_at")
]
"""The attempts of the first tasks that wait to run again, as after a stop or before a retry."""
_FIRST_RUNNING = "SELECT min(started_at) FROM tasks WHERE state = 'running'"
_CAUSES = f"""
    SELECT reason, exit_code, signal, count(*), max(id), max(finished_at) FROM (
        SELECT {{reason}} AS reason, id, finished_at,
               CASE WHEN reason = '{Reason.EXIT}' THEN exit_code END AS exit_code,
               CASE WHEN {{reason}} = '{Reason.SIGNAL}' THEN signal END AS signal
        FROM tasks WHERE state = 'failed' ORDER BY ending DESC LIMIT ?) AS latest
    GROUP BY reason, exit_code, signal"""


def last_endings_before(transaction: Transaction, state: State, times: Sequence[float]) -> list[int]:
    """For each time, the ending up to which the tasks in `state` had ended before it. Later times never give less."""
    step = 1 << transaction.counter(POOL, "endings").bit_length()
    searches = [(step, state.value, time) for time in times]
    found = transaction.rows_for_each(_LAST_ENDING_BEFORE, searches)
    return [found[search][0][0] for search in searches]


def throughput(transaction: Transaction, edges: Sequence[float]) -> list[Throughput]:
    """What ended between each two of the times in `edges`."""
    succeeded, failed = (_count_between(transaction, state, edges) for state in (State.SUCCEEDED, State.FAILED))
    return [
        Throughput(Window(*pair), *counts) for pair, *counts in zip(pairwise(edges), succeeded, failed, strict=True)
    ]


def _count_between(transaction: Transaction, state: State, edges: Sequence[float]) -> list[int]:
    ranges = [(state.value, *pair) for pair in pairwise(last_endings_before(transaction, state, edges))]
    counts = transaction.rows_for_each(_COUNT, ranges)
    return [counts[each][0][0] for each in ranges]


def latest_work(transaction: Transaction, seconds: float) -> Window | None:
    """From the start of the attempts that ended in the last `seconds` of work, to its end. None if there was none."""
    running_since = transaction.value(_FIRST_RUNNING)
    ends = [transaction.now] if running_since else [transaction.value(_LATEST_END, state.value) for state in ENDED]
    queued_again = [Window(*row) for query in _QUEUED_AGAIN for row in transaction.rows(query)]
    ends += [attempt.end for attempt in queued_again]
    if (end := max(filter(None, ends), default=None)) is None:
        return None
    since = max(end - seconds, 0.0)
    starts = [end, running_since, transaction.value(_EARLIEST_START, since, State.RUNNING.value, 0)]
    starts += [attempt.start for attempt in queued_again if attempt.end >= since]
    for state in ENDED:
        [before] = last_endings_before(transaction, state, [since])
        starts.append(transaction.value(_EARLIEST_START, since, state.value, before + 1))
    return Window(min(filter(None, starts)), end)


def causes(transaction: Transaction, most: int) -> list[Cause]:
    """The causes of the latest `most` failed tasks, with the most frequent first."""
    rows = transaction.rows(_CAUSES.format(reason=reasons.of_task(transaction)), most)
    return sorted(map(Cause._make, rows), key=lambda cause: (-cause.tasks, -cause.latest_task))
