"""Attempts: claiming a task, and recording how it went. Each step is guarded by the attempt's token."""

import json
import os
from bisect import bisect_left
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ptaskd.config.settings import Settings
from ptaskd.model import schedule
from ptaskd.model.escaping import printable
from ptaskd.model.status import BUCKETS
from ptaskd.model.task import Claim, Grants, Kind, Outcome, State
from ptaskd.store import lanes
from ptaskd.store.completion import THIS_ENDING, Completion, Ended
from ptaskd.store.database import Database
from ptaskd.store.schema import STATE
from ptaskd.store.transaction import Bookkeeping, Transaction

_START = f"""
    UPDATE tasks SET state = 'running', attempts = attempts + 1, token = ?, host = ?, worker = ?, grants = ?,
                     started_at = ?, reason = NULL, error = NULL, exit_code = NULL, signal = NULL
    WHERE id = ? AND {STATE} = 'queued'"""
_STILL_RUNNING = f"""SELECT cancel_requested, failures, crashes, has_dependents, host, started_at FROM tasks
                    WHERE id = ? AND token = ? AND {STATE} = 'running'"""
_RECORD = Bookkeeping("INSERT INTO attempts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")
_END = Bookkeeping(f"""
    UPDATE tasks SET state = ?, failures = ?, crashes = ?, reason = ?, error = ?, exit_code = ?, signal = ?,
                     finished_at = ?, ending = {THIS_ENDING}
    WHERE id = ? AND token = ? AND {STATE} = 'running'""")
_REQUEUE = f"""UPDATE tasks SET state = 'queued', failures = ?, crashes = ?, due_at = ?, ready_at = ?
              WHERE id = ? AND token = ? AND {STATE} = 'running'"""

_WAIT_BUCKETS = [f"wait {index}" for index in range(len(BUCKETS) + 1)]
_RUN_BUCKETS = [f"run {index}" for index in range(len(BUCKETS) + 1)]


class _Running(NamedTuple):
    """A row of `_STILL_RUNNING`."""

    cancel_requested: bool
    failures: int
    crashes: int
    has_dependents: bool
    host: str
    started_at: float


class _ClaimRow(NamedTuple):
    """The columns of a running task from which its Claim is made."""

    id: int
    attempts: int
    token: str
    worker: int
    queue: str
    kind: str
    command: bytes
    options: str
    environment: int | None
    grants: str | None


_CLAIM_COLUMNS = ", ".join(_ClaimRow._fields)


class ClaimStatus(Enum):
    """Whether an attempt may go on."""

    GOOD = "good"
    CANCELLED = "cancelled"
    LOST = "lost"  # its host's lease ended, and the task was queued again


class Attempts:
    def __init__(self, database: Database, settings: Settings, completion: Completion) -> None:
        self._database = database
        self._settings = settings
        self._completion = completion
        self.lanes = lanes.Lanes(settings.resources, prefetches=database.shared)
        self._limited = {name for name, queue in settings.queues.items() if queue.limit}
        self._environment_digest: int | None = None
        self._environment: bytes | None = None

    def claim(self, worker: int) -> Claim | None:
        """Start an attempt of the next task that may run. If others may be left, a worker is woken."""
        settings = self._settings
        with self._database.write() as transaction:
            found, now = self.lanes.next(transaction, partial(self._choose_to_claim, transaction)), transaction.now
            transaction.work_left = found is not None and found.several
            if found is None:
                return None
            head, grants = found.head, found.grants
            token, granted = os.urandom(8).hex(), json.dumps(grants) if grants else None
            task = found.task
            row = _ClaimRow(
                task.id,
                task.attempts + 1,
                token,
                worker,
                task.queue,
                task.kind,
                task.command,
                task.options,
                task.environment,
                granted,
            )
            claim = self._claim(transaction, row)
            transaction.run(_START, token, settings.host, worker, granted, now, head.id)
            if head.throttle.spacing:
                transaction.run("UPDATE queues SET last_start = ? WHERE name = ?", now, claim.queue)
            transaction.count(claim.queue, "queued", -1)
            transaction.count(claim.queue, "running")
            self._observe(transaction, claim.queue, _WAIT_BUCKETS, "wait sum", now - task.ready_at)
            return claim

    def choose(self, transaction: Transaction, heads: list[schedule.Head]) -> tuple[schedule.Head, Grants] | None:
        resources = self._settings.resources
        held = self.held(transaction) if resources and any(head.needs for head in heads) else []
        return schedule.choose(heads, resources, held, transaction.now)

    def finish(self, claim: Claim, outcome: Outcome) -> State | None:
        """Record an attempt, and return its task's new state. None if the attempt no longer counts."""
        return self.finish_all([(claim, outcome)])[0]

    def finish_all(self, results: Sequence[tuple[Claim, Outcome]]) -> list[State | None]:
        """Do `finish` for any number of attempts, in as few round trips as for one."""
        with self._database.write() as transaction:
            self.lanes.prefetch_next(transaction)
            running = transaction.rows_for_each(_STILL_RUNNING, ((claim.id, claim.token) for claim, _ in results))
            states: list[State | None] = []
            ended = []
            for claim, outcome in results:
                if not (rows := running.pop((claim.id, claim.token), None)):
                    states.append(None)
                    continue
                [task] = map(_Running._make, rows)
                states.append(state := self._record(transaction, claim, outcome, task))
                if state is not State.QUEUED:
                    ended.append(Ended(claim.id, claim.queue, task.has_dependents, str(state)))
            self._completion.propagate(transaction, ended)
            return states

    def claim_status(self, claim: Claim) -> ClaimStatus:
        with self._database.read() as transaction:
            rows = transaction.rows(_STILL_RUNNING, claim.id, claim.token)
        if not rows:
            return ClaimStatus.LOST
        [task] = map(_Running._make, rows)
        return ClaimStatus.CANCELLED if task.cancel_requested else ClaimStatus.GOOD

    def running(self, host: str | None = None, started_before: float = float("inf")) -> list[Claim]:
        """The attempts that a host, by default this one, has on record as running.

        It is a durable write, so that a commit in doubt settles first, and so that no crash of a server
        can bring back an attempt that was seen to have ended.
        """
        with self._database.write(durable=True) as transaction:
            rows = transaction.rows(
                f"SELECT {_CLAIM_COLUMNS} FROM tasks WHERE state = 'running' AND host = ? AND started_at < ?",
                host or self._settings.host,
                started_before,
            )
            return [self._claim(transaction, _ClaimRow._make(row)) for row in rows]

    def workers_to_cancel(self) -> list[int]:
        with self._database.read() as transaction:
            rows = transaction.rows(
                "SELECT worker FROM tasks WHERE state = 'running' AND host = ? AND cancel_requested = 1",
                self._settings.host,
            )
        return [worker for (worker,) in rows]

    def held(self, transaction: Transaction) -> list[Grants]:
        """What the running tasks of this host hold."""
        rows = transaction.rows(
            "SELECT grants FROM tasks WHERE state = 'running' AND host = ? AND grants IS NOT NULL",
            self._settings.host,
        )
        return [_parse(grants) for (grants,) in rows]

    def _choose_to_claim(
        self, transaction: Transaction, heads: list[schedule.Head]
    ) -> tuple[schedule.Head, Grants] | None:
        """The supervisor keeps the timer for a head that waits for its queue's rate."""
        for head in heads:
            transaction.wake_supervisor |= (
                bool(head.throttle.spacing) and head.throttle.obstacle(transaction.now) == "rate"
            )
        return self.choose(transaction, heads)

    def _record(self, transaction: Transaction, claim: Claim, outcome: Outcome, task: _Running) -> State:
        """Write the attempt, and queue its task again or end it."""
        queue = claim.queue
        now = transaction.now
        reason = outcome.reason.value if outcome.reason else None
        error = printable(outcome.error) if outcome.error else outcome.error
        status = (outcome.exit_code, outcome.signal)
        usage = (outcome.cpu_time, outcome.peak_memory, outcome.stdout, outcome.stderr)
        identity = (claim.id, claim.attempt, task.host, claim.worker, claim.token, task.started_at, now)
        transaction.run(_RECORD, *identity, reason, error, *status, *usage)
        transaction.count(queue, "running", -1)
        transaction.wake_worker |= queue in self._limited
        self._observe(transaction, queue, _RUN_BUCKETS, "run sum", now - task.started_at)

        policy, chance = self._settings.policy(queue, claim.options), int(claim.token[:4], 16) / 0x10000
        state, failures, crashes, delay = schedule.transition(
            outcome, policy, task.failures, task.crashes, task.cancel_requested, chance
        )
        if state is State.QUEUED:
            transaction.run(_REQUEUE, failures, crashes, now + delay if delay else None, now, claim.id, claim.token)
            transaction.count(queue, "queued")
            lanes.note_ready(transaction)
            transaction.wake_worker = transaction.wake_supervisor = True
        else:
            verdict = (None, None) if state is State.CANCELLED else (reason, error)
            transaction.run(_END, str(state), failures, crashes, *verdict, *status, now, claim.id, claim.token)
        return state

    def _claim(self, transaction: Transaction, row: _ClaimRow) -> Claim:
        if row.environment != self._environment_digest:
            self._environment = transaction.value("SELECT content FROM environments WHERE digest = ?", row.environment)
            self._environment_digest = row.environment
        options, grants = _parse(row.options), _parse(row.grants) if row.grants else {}
        return Claim(
            row.id,
            row.attempts,
            row.token,
            row.worker,
            row.queue,
            Kind(row.kind),
            row.command,
            options,
            self._environment,
            grants,
        )

    def _observe(self, transaction: Transaction, queue: str, buckets: list[str], total: str, seconds: float) -> None:
        transaction.count(queue, buckets[bisect_left(BUCKETS, seconds)])
        transaction.count(queue, total, max(0, int(seconds * 1e6)))


@lru_cache(maxsize=16)
def _parse(text: str) -> Any:
    return json.loads(text)
