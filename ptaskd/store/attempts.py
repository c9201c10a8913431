"""Attempts in the store: which tasks would start next, claiming them, and looking up those that run.

Results come in through `recording`.
"""

import json
import time
from collections.abc import Sequence

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.ipc.journal import End
from ptaskd.model.task import Assignment, Claim, Grants, Kind, Outcome, State, parse_json
from ptaskd.store.completion import Completion
from ptaskd.store.database import Database
from ptaskd.store.lanes import Lanes, Next
from ptaskd.store.recording import Recording, count_start
from ptaskd.store.schema import STATE
from ptaskd.store.stored_options import is_call
from ptaskd.store.transaction import Transaction

_CLAIM = f"""
    UPDATE tasks SET state = 'running', attempts = attempts + 1, token = ?, host = ?, worker = ?, grants = ?,
                     started_at = ?, reason = NULL, error = NULL, exit_code = NULL, signal = NULL
    WHERE id = ? AND {STATE} = 'queued'"""
_RUNNING = """SELECT worker, id, attempts, token, queue, kind, command, options, environment, grants, priority
              FROM tasks WHERE state = 'running' AND host = ? AND started_at < ?"""
_HELD = "SELECT grants FROM tasks WHERE state = 'running' AND host = ? AND grants IS NOT NULL"
_KINDS = {kind.value: kind for kind in Kind}


class Attempts:
    def __init__(self, database: Database, paths: Paths, settings: Settings, completion: Completion) -> None:
        self._database = database
        self._paths = paths
        self._settings = settings
        self._completion = completion
        self.lanes = Lanes(settings.resources, prefetches=database.shared)
        self._environment_digest: int | None = None
        self._environment: bytes | None = None

    def upcoming(self, transaction: Transaction, count: int) -> list[Next]:
        """Up to `count` tasks, in the order in which they would start if there were a free worker for each."""
        return self.lanes.upcoming(transaction, lambda: self.held(transaction), count)

    def assignment(self, found: Next, token: str, made_at: float) -> Assignment:
        task = found.task
        policy = self._settings.policy(task.queue, parse_json(task.options))
        is_plain = not (found.is_constrained or task.has_dependents or policy.get("on_interrupt") == "fail")
        grants = json.dumps(found.grants) if found.grants else None
        return Assignment(
            task.id, task.attempts + 1, token, task.queue, task.kind, task.command, task.options, task.environment,
            grants, task.priority, is_plain, made_at,
        )  # fmt: skip

    def claim(self, transaction: Transaction, found: Next, token: str, worker: int) -> Assignment:
        """Put an attempt on record as running, before the worker has it."""
        claim, now = self.assignment(found, token, transaction.began), transaction.now
        transaction.run(_CLAIM, token, self._settings.host, worker, claim.grants, now, claim.id)
        transaction.wake_callers |= is_call(claim.options)
        if found.has_rate:
            transaction.run("UPDATE queues SET last_start = ? WHERE name = ?", now, claim.queue)
        count_start(transaction, claim.queue, now - found.task.ready_at)
        return claim

    def to_claim(self, assignment: Assignment, worker: int) -> Claim:
        """What a worker needs to run an attempt. Only a new stored environment is read from the store."""
        task, attempt, token, queue, kind, command, options, digest, grants, *_ = assignment
        if digest != self._environment_digest:
            self._environment, self._environment_digest = self._read_environment(digest), digest
        granted = parse_json(grants) if grants else {}
        return Claim(
            task, attempt, token, worker, queue, _KINDS[kind], command, parse_json(options), self._environment, granted
        )

    def recording(self, transaction: Transaction) -> Recording:
        return Recording(transaction, self._settings, self._completion, self._paths)

    def finish(self, claim: Claim, outcome: Outcome) -> State | None:
        """Record an end that no worker will report. Returns the task's new state, or None if the attempt has one."""
        return self.finish_all([(claim, outcome)])[0]

    def finish_all(self, results: Sequence[tuple[Claim, Outcome]]) -> list[State | None]:
        with self._database.write() as transaction:
            recording = self.recording(transaction)
            recording.add([End(claim.id, claim.token, time.time(), outcome) for claim, outcome in results], set())
        states = {end.token: State(state) for end, state in recording.ended}
        return [states.pop(claim.token, None) for claim, _ in results]

    def running(self, host: str | None = None, started_before: float = float("inf")) -> list[Claim]:
        """The attempts that a host, by default this one, has on record as running.

        It is a durable write, so that a commit in doubt settles first, and so that no crash of a server
        can bring back an attempt that was seen to have ended.
        """
        with self._database.write(durable=True) as transaction:
            rows = transaction.rows(_RUNNING, host or self._settings.host, started_before)
            return [self.to_claim(Assignment(*columns), worker) for worker, *columns in rows]

    def held(self, transaction: Transaction) -> list[Grants]:
        """What the running tasks of this host hold."""
        return [parse_json(grants) for (grants,) in transaction.rows(_HELD, self._settings.host)]

    def _read_environment(self, digest: int | None) -> bytes | None:
        if digest is None:
            return None
        with self._database.read() as transaction:
            content: bytes | None = transaction.value("SELECT content FROM environments WHERE digest = ?", digest)
        return content
