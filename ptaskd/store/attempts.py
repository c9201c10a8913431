"""Attempts: claiming a task, and recording how it went. Each step is guarded by the attempt's token."""

import json
import os
from bisect import bisect_left
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

from ptaskd.config.settings import Settings
from ptaskd.model import schedule
from ptaskd.model.status import BUCKETS
from ptaskd.model.task import Claim, Grants, Kind, Outcome, State, printable
from ptaskd.store import bulk, lanes
from ptaskd.store.completion import THIS_ENDING, Completion, Ended
from ptaskd.store.database import Database, Row
from ptaskd.store.schema import STATE

_CLAIM_COLUMNS = "id, attempts, token, worker, queue, kind, command, options, environment, grants"
_START = f"""
    UPDATE tasks SET state = 'running', attempts = attempts + 1, token = ?, host = ?, worker = ?, grants = ?,
                     started_at = ?, reason = NULL, error = NULL, exit_code = NULL, signal = NULL
    WHERE id = ? AND {STATE} = 'queued'"""
_STILL_RUNNING = f"""SELECT cancel_requested, failures, crashes, has_dependents, host, started_at FROM tasks
                    WHERE id = ? AND token = ? AND {STATE} = 'running'"""
_RECORD = "INSERT INTO attempts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_END = f"""
    UPDATE tasks SET state = ?, failures = ?, crashes = ?, reason = ?, error = ?, exit_code = ?, signal = ?,
                     finished_at = ?, ending = {THIS_ENDING}
    WHERE id = ? AND token = ? AND {STATE} = 'running'"""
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


class ClaimStatus(Enum):
    """Whether an attempt may go on."""

    GOOD = "good"
    CANCELLED = "cancelled"
    LOST = "lost"  # its host's lease ended, and the task was queued again


class Attempts:
    def __init__(self, database: Database, settings: Settings, endings: Completion) -> None:
        self._database = database
        self._settings = settings
        self._completion = endings
        self.lanes = lanes.Lanes(database, settings.resources)
        self._limited = {name for name, queue in settings.queues.items() if queue.limit}
        self._environment: tuple[int | None, bytes | None] = None, None

    def claim(self, worker: int) -> Claim | None:
        """Start an attempt of the next task that may run. If others may be left, a worker is woken."""
        database, settings = self._database, self._settings
        with database.write():
            found, now = self.lanes.next(self._choose_to_claim), database.now
            database.work_left = found is not None and found.several
            if found is None:
                return None
            head, grants = found.head, found.grants
            token, granted = os.urandom(8).hex(), json.dumps(grants) if grants else None
            _, queue, attempts, ready_at, *what = found.task
            claim = self._claim((head.id, attempts + 1, token, worker, queue, *what, granted))
            database.run(_START, token, settings.host, worker, granted, now, head.id)
            if head.throttle.spacing:
                database.run("UPDATE queues SET last_start = ? WHERE name = ?", now, claim.queue)
            database.count(claim.queue, "queued", -1)
            database.count(claim.queue, "running")
            self._observe(claim.queue, _WAIT_BUCKETS, "wait sum", now - ready_at)
            return claim

    def choose(self, heads: list[schedule.Head]) -> tuple[schedule.Head, Grants] | None:
        resources = self._settings.resources
        held = self.held() if resources and any(head.needs for head in heads) else []
        return schedule.choose(heads, resources, held, self._database.now)

    def finish(self, claim: Claim, outcome: Outcome) -> State | None:
        """Record an attempt, and return its task's new state. None if the attempt no longer counts."""
        return self.finish_all([(claim, outcome)])[0]

    def finish_all(self, results: Sequence[tuple[Claim, Outcome]]) -> list[State | None]:
        """Do `finish` for any number of attempts, in as few round trips as for one."""
        database = self._database
        with database.write():
            self.lanes.foresee_next()
            running = bulk.rows_for_each(database, _STILL_RUNNING, ((claim.id, claim.token) for claim, _ in results))
            heads_before = database.foreseen
            states: list[State | None] = []
            ended = []
            for claim, outcome in results:
                if not (rows := running.pop((claim.id, claim.token), None)):
                    states.append(None)
                    continue
                task = _Running._make(rows[0])
                states.append(state := self._record(claim, outcome, task))
                if state is not State.QUEUED:
                    ended.append(Ended(claim.id, claim.queue, task.has_dependents, str(state)))
            self._completion.follow(ended)
            if State.QUEUED not in states and not any(task.has_dependents for task in ended):
                database.foreseen = heads_before  # no task has become ready, so a claim need not ask again
            return states

    def standing(self, claim: Claim) -> ClaimStatus:
        with self._database.read():
            rows = self._database.rows(_STILL_RUNNING, claim.id, claim.token)
        return ClaimStatus.LOST if not rows else ClaimStatus.CANCELLED if rows[0][0] else ClaimStatus.GOOD

    def running(self, host: str | None = None, started_before: float = float("inf")) -> list[Claim]:
        """The attempts that a host, by default this one, has on record as running.

        It is a durable write, so that a commit in doubt settles first, and so that no crash of a server
        can bring back an attempt that was seen to have ended.
        """
        with self._database.write(durable=True):
            rows = self._database.rows(
                f"SELECT {_CLAIM_COLUMNS} FROM tasks WHERE state = 'running' AND host = ? AND started_at < ?",
                host or self._settings.host,
                started_before,
            )
            return [self._claim(row) for row in rows]

    def workers_to_cancel(self) -> list[int]:
        with self._database.read():
            rows = self._database.rows(
                "SELECT worker FROM tasks WHERE state = 'running' AND host = ? AND cancel_requested = 1",
                self._settings.host,
            )
        return [worker for (worker,) in rows]

    def held(self) -> list[Grants]:
        """What the running tasks of this host hold."""
        rows = self._database.rows(
            "SELECT grants FROM tasks WHERE state = 'running' AND host = ? AND grants IS NOT NULL",
            self._settings.host,
        )
        return [_parse(grants) for (grants,) in rows]

    def _choose_to_claim(self, heads: list[schedule.Head]) -> tuple[schedule.Head, Grants] | None:
        """The supervisor keeps the timer for a head that waits for its queue's rate."""
        database = self._database
        for head in heads:
            database.wake_supervisor |= bool(head.throttle.spacing) and head.throttle.obstacle(database.now) == "rate"
        return self.choose(heads)

    def _record(self, claim: Claim, outcome: Outcome, task: _Running) -> State:
        """Write the attempt, and queue its task again or end it."""
        database, queue = self._database, claim.queue
        now = database.now
        reason, error = outcome.reason and outcome.reason.value, outcome.error and printable(outcome.error)
        status = (outcome.exit_code, outcome.signal)
        usage = (outcome.cpu_time, outcome.peak_memory, outcome.stdout, outcome.stderr)
        identity = (claim.id, claim.attempt, task.host, claim.worker, claim.token, task.started_at, now)
        database.run(_RECORD, *identity, reason, error, *status, *usage)
        database.count(queue, "running", -1)
        database.wake_worker |= queue in self._limited
        self._observe(queue, _RUN_BUCKETS, "run sum", now - task.started_at)

        policy, chance = self._settings.policy(queue, claim.options), int(claim.token[:4], 16) / 0x10000
        state, failures, crashes, delay = schedule.transition(
            outcome, policy, task.failures, task.crashes, task.cancel_requested, chance
        )
        if state is State.QUEUED:
            database.run(_REQUEUE, failures, crashes, now + delay if delay else None, now, claim.id, claim.token)
            database.count(queue, "queued")
            lanes.note_ready(database)
            database.wake_worker = database.wake_supervisor = True
        else:
            verdict = (None, None) if state is State.CANCELLED else (reason, error)
            database.run(_END, str(state), failures, crashes, *verdict, *status, now, claim.id, claim.token)
        return state

    def _claim(self, row: Row) -> Claim:
        task, attempt, token, worker, queue, kind, command, options, digest, grants = row
        if digest != self._environment[0]:
            content = self._database.value("SELECT content FROM environments WHERE digest = ?", digest)
            self._environment = digest, content
        environment, granted = self._environment[1], _parse(grants) if grants else {}
        return Claim(task, attempt, token, worker, queue, Kind(kind), command, _parse(options), environment, granted)

    def _observe(self, queue: str, buckets: list[str], total: str, seconds: float) -> None:
        self._database.count(queue, buckets[bisect_left(BUCKETS, seconds)])
        self._database.count(queue, total, max(0, int(seconds * 1e6)))


@lru_cache(maxsize=16)
def _parse(text: str) -> Any:
    return json.loads(text)
