"""Recording what workers report: the starts and ends of attempts and answers to requests, any number in one go.

A start counts only for a task that this host has reserved. An end counts only if its token is that of the running
attempt. So a report that comes twice, or after the task was given to another host, changes nothing.
"""

import os
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.ipc import pending_output
from ptaskd.ipc.journal import Answer, End, Record, Start
from ptaskd.model.escaping import printable
from ptaskd.model.status import BUCKETS
from ptaskd.model.task import Reason, State, parse_json
from ptaskd.model.transition import transition
from ptaskd.store import lanes
from ptaskd.store.completion import THIS_ENDING, Completion, Ended
from ptaskd.store.schema import UNRESERVE
from ptaskd.store.stored_options import is_call
from ptaskd.store.transaction import Bookkeeping, Row, Transaction, id_lists

_TASKS = """SELECT id, state, token, attempts, queue, options, cancel_requested, failures, crashes, has_dependents,
                   host, worker, started_at, coalesce(ready_at, submitted_at) FROM tasks"""
_BEGIN_ATTEMPT = f"attempts = attempts + 1, token = ?, host = ?, worker = ?, started_at = ?, grants = NULL, {UNRESERVE}"
_START = f"UPDATE tasks SET state = 'running', {_BEGIN_ATTEMPT} WHERE id = ?"
_START_AND_SUCCEED = f"""
    UPDATE tasks SET state = 'succeeded', {_BEGIN_ATTEMPT}, exit_code = ?, finished_at = ?, ending = {THIS_ENDING}
    WHERE id = ?"""
_ADD_ATTEMPT = Bookkeeping("INSERT INTO attempts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")
_ADD_VALUE = Bookkeeping("INSERT INTO call_values (task, attempt, value) VALUES (?, ?, ?)")
_END = Bookkeeping(f"""
    UPDATE tasks SET state = ?, failures = ?, crashes = ?, reason = ?, error = ?, exit_code = ?, signal = ?,
                     finished_at = ?, ending = {THIS_ENDING}
    WHERE id = ?""")
_REQUEUE = "UPDATE tasks SET state = 'queued', failures = ?, crashes = ?, due_at = ?, ready_at = ? WHERE id = ?"
_UNCLAIM = """
    UPDATE tasks SET state = 'queued', attempts = attempts - 1, grants = NULL, (token, host, worker, started_at) = (
        SELECT token, host, worker, started_at FROM attempts WHERE task = tasks.id AND number = tasks.attempts - 1)
    WHERE id = ?"""
_ADD_REASON = Bookkeeping("INSERT INTO newer_reasons (task, attempt, reason) VALUES (?, ?, ?)")
ANSWER = Bookkeeping("UPDATE requests SET answer = ?, argument = NULL WHERE task = ? AND number = ?")
_SUSPEND = Bookkeeping("""INSERT INTO suspensions (task, token) VALUES (?, ?)
                          ON CONFLICT (task) DO UPDATE SET token = excluded.token""")
_UNSUSPEND = Bookkeeping("DELETE FROM suspensions WHERE task = ? AND token = ?")
_STATEMENTS = (_START, _START_AND_SUCCEED, _ADD_ATTEMPT, _ADD_VALUE, _ADD_REASON, _END, _REQUEUE, _UNCLAIM)

_WAIT_BUCKETS = [f"wait {index}" for index in range(len(BUCKETS) + 1)]
_RUN_BUCKETS = [f"run {index}" for index in range(len(BUCKETS) + 1)]


class _Task(NamedTuple):
    """A row of `_TASKS`."""

    id: int
    state: str
    token: str | None
    attempts: int
    queue: str
    options: str
    cancel_requested: bool
    failures: int
    crashes: int
    has_dependents: bool
    host: str
    worker: int
    started_at: float
    ready_at: float


class Recording:
    """What one transaction makes of some records. It gathers rows first, and writes each kind with one statement."""

    def __init__(self, transaction: Transaction, settings: Settings, completion: Completion, paths: Paths) -> None:
        self._paths = paths
        self.started: set[int] = set()
        """The reserved tasks that have begun an attempt, and so are reserved no more."""
        self.ended: list[tuple[End, str]] = []
        """Each end that counted, with its task's new state."""
        self.late: list[End] = []
        """The ends that came after the store had another ending for the attempt."""
        self.answered: set[tuple[str, int]] = set()
        """The token and the number of each request that was answered."""
        self._transaction = transaction
        self._settings = settings
        self._completion = completion
        self._rows: dict[str, list[Row]] = {statement: [] for statement in _STATEMENTS}
        self._finished: list[Ended] = []
        self._cancelled: list[Ended] = []

    def add(self, records: Sequence[Record], reserved: set[int]) -> None:
        if not records:
            return
        tasks = self._read_tasks(records)
        self._transaction.wake_callers |= any(is_call(task.options) for task in tasks.values())
        self._now = self._transaction.now
        self._clock_offset = self._transaction.clock_offset
        starts: dict[str, Start] = {}
        for record in records:
            task = tasks.get(record.task)
            if type(record) is Start:
                if task and task.id in reserved and task.state == "queued" and task.attempts + 1 == record.attempt:
                    starts[record.token] = record
                continue
            if type(record) is Answer:
                self._answer(task, record)
                continue
            start = starts.pop(record.token, None)
            if task is None or not (start or (task.state == "running" and task.token == record.token)):
                if type(record) is End:
                    self.late.append(record)
                continue
            del tasks[task.id]
            if type(record) is End:
                self._end(task, start, record)
            elif start is None:  # a declined task that was only reserved is released with the others
                self._unclaim(task)
        for start in starts.values():
            self._rows[_START].append((*self._start(tasks[start.task], start), start.task))
        self._write()

    def _read_tasks(self, records: Sequence[Record]) -> dict[int, _Task]:
        rows = [row for query in prefetch_tasks(self._transaction, records) for row in self._transaction.rows(*query)]
        return {task.id: task for task in map(_Task._make, rows)}

    def _start(self, task: _Task, start: Start) -> tuple[str, str, int, float]:
        """Count the start of a reserved task. Returns the attempt's token, host, worker and time."""
        started_at = min(max(start.at + self._clock_offset, task.ready_at), self._now)
        self.started.add(task.id)
        count_start(self._transaction, task.queue, started_at - task.ready_at)
        return start.token, self._settings.host, start.worker, started_at

    def _answer(self, task: _Task | None, answer: Answer) -> None:
        self.answered.add((answer.token, answer.number))
        self._transaction.run(ANSWER, answer.refusal, answer.task, answer.number)
        if task and task.token == answer.token:
            self._transaction.run(_SUSPEND if answer.is_suspended else _UNSUSPEND, task.id, task.token)

    def _end(self, task: _Task, start: Start | None, end: End) -> None:
        """Add the attempt, and end its task or queue it again."""
        outcome, counters = end.outcome, self._transaction.counter_changes
        begun = self._start(task, start) if start else (end.token, task.host, task.worker, task.started_at)
        token, host, worker, started_at = begun
        finished_at = max(min(end.at + self._clock_offset, self._now), started_at)
        reason = outcome.reason.value if outcome.reason else None
        error = printable(outcome.error) if outcome.error else outcome.error
        stdout, stderr = outcome.stdout, outcome.stderr
        if stdout != b"" or stderr != b"":
            stdout, stderr = self._take_pending_output(end)
        attempt = start.attempt if start else task.attempts
        if outcome.reason is Reason.MEMORY:  # see `reasons`
            self._rows[_ADD_REASON].append((task.id, attempt, reason))
            reason = Reason.SIGNAL.value
        if outcome.value is not None:
            self._rows[_ADD_VALUE].append((task.id, attempt, outcome.value))
        self._rows[_ADD_ATTEMPT].append((
            task.id, attempt, host, worker, token, started_at, finished_at,
            reason, error, outcome.exit_code, outcome.signal, outcome.cpu_time, outcome.peak_memory,
            stdout, stderr,
        ))  # fmt: skip
        counters[task.queue, "running"] -= 1
        counters[task.queue, _RUN_BUCKETS[bisect_left(BUCKETS, finished_at - started_at)]] += 1
        counters[task.queue, "run sum"] += int((finished_at - started_at) * 1e6)
        if start and reason is None:  # the common case with short tasks, which needs only one update
            self._rows[_START_AND_SUCCEED].append((*begun, outcome.exit_code, finished_at, task.id))
            state = "succeeded"
        else:
            if start:
                self._rows[_START].append((*begun, task.id))
            state = self._apply_transition(task, end, finished_at, reason, error)
        if state != "queued":
            self._finished.append(Ended(task.id, task.queue, task.has_dependents, state))
        self.ended.append((end, state))

    def _take_pending_output(self, end: End) -> tuple[bytes | None, bytes | None]:
        """Each stream for the store: from the record, or else from its pending file, which goes after the commit."""
        streams = {"stdout": end.outcome.stdout, "stderr": end.outcome.stderr}
        directory = self._paths.attempt_output(end.task, end.token)
        if os.access(directory, os.F_OK):
            for stream, inline in streams.items():
                if inline is None:
                    streams[stream] = pending_output.read(directory, stream)
            stored = [stream for stream, content in streams.items() if content is not None]
            self._transaction.on_commit(partial(pending_output.remove, directory, stored))
        return streams["stdout"], streams["stderr"]

    def _apply_transition(self, task: _Task, end: End, at: float, reason: str | None, error: str | None) -> str:
        transaction, outcome = self._transaction, end.outcome
        policy, chance = self._settings.policy(task.queue, parse_json(task.options)), int(end.token[:4], 16) / 0x10000
        state, failures, crashes, delay = transition(
            outcome, policy, task.failures, task.crashes, task.cancel_requested, chance
        )
        queue = self._settings.queues.get(task.queue)
        transaction.wake_worker |= bool(queue and queue.limit)
        if state is State.QUEUED:
            self._rows[_REQUEUE].append((failures, crashes, at + delay if delay else None, at, task.id))
            self._count_requeued(task)
            transaction.wake_supervisor = True
        else:
            verdict = (None, None) if state is State.CANCELLED else (reason, error)
            status = (outcome.exit_code, outcome.signal)
            self._rows[_END].append((state.value, failures, crashes, *verdict, *status, at, task.id))
        return state.value

    def _unclaim(self, task: _Task) -> None:
        self._rows[_UNCLAIM].append((task.id,))
        self._transaction.count(task.queue, "running", -1)
        self._count_requeued(task)
        if task.cancel_requested:
            self._cancelled.append(Ended(task.id, task.queue, task.has_dependents, State.CANCELLED.value))

    def _count_requeued(self, task: _Task) -> None:
        self._transaction.count(task.queue, "queued")
        self._transaction.wake_worker = True
        lanes.note_ready(self._transaction)

    def _write(self) -> None:
        for statement, rows in self._rows.items():
            if rows:
                self._transaction.run_many(statement, rows)
                self._rows[statement] = []
        if self._cancelled:
            self._completion.write_endings(self._transaction, self._cancelled)
        self._completion.propagate(self._transaction, self._finished + self._cancelled)
        self._finished, self._cancelled = [], []


def prefetch_tasks(transaction: Transaction, records: Sequence[Record]) -> list[Row]:
    """Announce the queries for the tasks of `records`, and return each as a statement and its parameters.

    Tasks that ran one after another mostly have neighbouring ids, for which one prepared statement serves.
    """
    ids = sorted({record.task for record in records})
    queries: list[Row]
    if ids and ids[-1] - ids[0] < 2 * len(ids):
        queries = [(f"{_TASKS} WHERE id BETWEEN ? AND ? ORDER BY id", ids[0], ids[-1])]
    else:
        queries = [(f"{_TASKS} WHERE id IN {some} ORDER BY id",) for some in id_lists(ids)]
    for query in queries:
        transaction.prefetch(*query)
    return queries


def count_start(transaction: Transaction, queue: str, waited: float) -> None:
    counters = transaction.counter_changes
    counters[queue, "queued"] -= 1
    counters[queue, "running"] += 1
    counters[queue, _WAIT_BUCKETS[bisect_left(BUCKETS, waited)]] += 1
    counters[queue, "wait sum"] += max(0, int(waited * 1e6))
