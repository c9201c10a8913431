"""Requests to running attempts, from the command that asks to the worker's answer.

A request names the token of an attempt, so no later attempt gets it. Each dispatch of the attempt's host passes it on
until the answer has come back through the journal. A cancel is read and passed on with the others. It is stored in
`tasks.cancel_requested`, which the first release knows, and its answer is the end of the attempt.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ptaskd.errors import UsageError
from ptaskd.model.requests import ENDED_FIRST, Action, AttemptRequest
from ptaskd.model.task import Selection, State
from ptaskd.store import schema
from ptaskd.store.database import Database
from ptaskd.store.recording import ANSWER
from ptaskd.store.reservations import Reservations
from ptaskd.store.selection import select_ids
from ptaskd.store.suspensions import is_suspended
from ptaskd.store.transaction import POOL, Row, Transaction

_CANCELS = f"""SELECT 0, worker, token, '{Action.CANCEL}', NULL FROM tasks
               WHERE state = 'running' AND host = ? AND cancel_requested = 1"""
_WORKER = f"(SELECT worker FROM tasks WHERE id = task AND tasks.token = requests.token AND {schema.STATE} = 'running')"
PENDING = f"""{_CANCELS} UNION ALL
              SELECT number, {_WORKER}, token, action, argument FROM requests WHERE host = ? AND answer IS NULL"""
"""It takes the host's name twice. `parse_pending` reads its rows."""
_TARGETS = f"""
    SELECT id, token, host, options, (SELECT seen_at + lease FROM hosts WHERE name = tasks.host),
           coalesce((SELECT supervisor FROM host_code WHERE host_code.host = tasks.host), 1) >= {schema.REQUESTS}
    FROM tasks WHERE id IN {{ids}} AND {schema.STATE} = 'running' ORDER BY id"""
_ADD = "INSERT INTO requests (task, number, token, host, action, argument) VALUES (?, ?, ?, ?, ?, ?)"
_PROGRESS = f"SELECT task, number, host, answer, {_WORKER} IS NOT NULL FROM requests WHERE task IN {{ids}}"


class _Target(NamedTuple):
    """A row of `_TARGETS`."""

    id: int
    token: str
    host: str
    options: str
    lease_ends: float | None
    takes_requests: bool


class Progress(NamedTuple):
    """How the requests of one command stand, by task. A task whose request has taken effect is in neither."""

    refusals: dict[int, str]
    waiting: dict[int, str]
    """The host that has yet to answer."""


class Requests:
    def __init__(self, database: Database, host: str, reservations: Reservations) -> None:
        self._database = database
        self._host = host
        self._reservations = reservations

    def running(self, selection: Selection) -> list[int]:
        """The selected tasks that run. One that is named by its id and does not run is an error."""
        with self._reservations.revoked() as transaction:  # a short task may have started without the store knowing
            running = transaction.ids_where(f"{schema.STATE} = 'running'", select_ids(transaction, selection))
            states = transaction.rows_for_ids("SELECT id, state FROM tasks WHERE id IN {ids}", selection.ids)
        for task, state in sorted(states):
            if state != State.RUNNING:
                raise UsageError(f"task {task} is not running (its state is {state}); select only running tasks")
        return running

    def add(self, ids: Sequence[int], action: Action, argument: Any) -> int:
        """Ask the running attempt of each task. Returns the number that all of these requests have.

        The argument of a LIMIT names the limits. Their values are those that the task has now, so the attempt ends up
        with the stored ones, in whichever order two edits get here.
        """
        with self._database.write(durable=True) as transaction:
            number = transaction.counter(POOL, "requests") + 1
            transaction.count(POOL, "requests")
            targets = [*map(_Target._make, transaction.rows_for_ids(_TARGETS, ids))]
            rows = [
                (each.id, number, each.token, each.host, str(action), _encode(action, argument, each))
                for each in targets
            ]
            transaction.run_many(_ADD, rows)
            refusals = [(self._refusal(transaction, each), each.id, number) for each in targets]
            transaction.run_many(ANSWER, [row for row in refusals if row[0]])
            transaction.wake_supervisor = True
        return number

    def pending(self) -> list[AttemptRequest]:
        """What this host's workers have yet to do."""
        with self._database.read() as transaction:
            if not transaction.has_migration(schema.REQUESTS):
                return parse_pending(transaction.rows(_CANCELS, self._host))
            return parse_pending(transaction.rows(PENDING, self._host, self._host))

    def refuse(self, token: str, why: str) -> None:
        """Answer for the worker of an attempt on this host."""
        with self._database.write() as transaction:
            refusal = "UPDATE requests SET answer = ?, argument = NULL WHERE host = ? AND answer IS NULL AND token = ?"
            transaction.run(refusal, why, self._host, token)

    def progress(self, ids: Sequence[int], number: int) -> Progress:
        with self._database.read() as transaction:
            rows = {task: rest for task, asked, *rest in transaction.rows_for_ids(_PROGRESS, ids) if asked == number}
        progress = Progress({}, {})
        for task in ids:
            host, answer, is_running = rows.get(task, ("", None, False))
            if answer is None and is_running:
                progress.waiting[task] = host
            elif answer != "":
                progress.refusals[task] = answer or ENDED_FIRST
        return progress

    def forget(self, ids: Sequence[int], number: int) -> None:
        """Delete requests whose answers have been read. Any that a command leaves behind go with their task."""
        with self._database.write() as transaction:
            transaction.run_for_ids(f"DELETE FROM requests WHERE task IN {{ids}} AND number = {number:d}", ids)

    def suspended(self) -> list[int]:
        """The suspended tasks of this host."""
        with self._database.read() as transaction:
            query = f"SELECT id FROM tasks WHERE state = 'running' AND host = ? AND {is_suspended(transaction)}"
            return sorted(task for (task,) in transaction.rows(query, self._host))

    def _refusal(self, transaction: Transaction, target: _Target) -> str | None:
        """Why there is no use in asking the worker."""
        if self._database.shared and (target.lease_ends is None or target.lease_ends < transaction.now):
            return f"host {target.host} has been silent for its whole lease; 'ptaskd status' shows the hosts"
        if not target.takes_requests:
            return f"host {target.host} runs an earlier release of ptaskd; upgrade it, and run 'ptaskd reload' there"
        return None


def _encode(action: Action, argument: Any, target: _Target) -> str:
    if action is Action.LIMIT:
        stored = json.loads(target.options)
        argument = {key: stored.get(key, 0) for key in argument}  # a limit that was removed is not stored
    return json.dumps(argument)


def parse_pending(rows: Iterable[Row]) -> list[AttemptRequest]:
    """In the order of asking. A request whose attempt has ended has no worker, and is left out."""
    return [
        AttemptRequest(number, worker, token, Action(action), argument and json.loads(argument))
        for number, worker, token, action, argument in sorted(rows, key=lambda row: row[0])
        if worker is not None
    ]
