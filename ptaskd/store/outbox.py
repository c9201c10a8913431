"""The outbox: ended tasks for which an `on_finish` hook has yet to run. Each event is committed with its ending.

`completion` adds the events for the pool's hook. Those for a task's own are added by a trigger, so that none is missed
when the first release ends the task. They have a table of their own, from which that release's supervisor takes none.
"""

import json
from typing import Any, NamedTuple

from ptaskd.model.task import Task
from ptaskd.store import environments
from ptaskd.store.database import Database
from ptaskd.store.queries import read_tasks
from ptaskd.store.transaction import Transaction

_NEXT_FOR_TASK = "SELECT due_at, task, ending, tries, NULL FROM task_outbox ORDER BY due_at, task LIMIT 1"
_NEXT_FOR_POOL = "SELECT due_at, task, ending, tries, payload FROM outbox ORDER BY due_at, task LIMIT 1"
_THE_COPY = "FROM ended_tasks WHERE id = ? AND ending = ?"


class HookEvent(NamedTuple):
    task: int
    ending: int
    tries: int
    payload: str | None
    """The task's JSON for the pool's hook. It is None for the task's own, which `read_task` serves."""

    @property
    def table(self) -> str:
        return "task_outbox" if self.payload is None else "outbox"


class EndedTask(NamedTuple):
    task: Task
    options: dict[str, Any]
    environment: bytes | None


class Outbox:
    def __init__(self, database: Database, host: str) -> None:
        self._database = database
        self._host = host

    def take(self, seconds: float, has_pool_hook: bool = True) -> HookEvent | float | None:
        """The next event, hidden from other hosts for `seconds`; or the seconds until one is due."""
        with self._database.write() as transaction:
            rows = transaction.rows_of_all([_NEXT_FOR_TASK, _NEXT_FOR_POOL] if has_pool_hook else [_NEXT_FOR_TASK])
            if not rows:
                return None
            due_at, *columns = min(rows, key=lambda row: row[0])
            if due_at > transaction.now:
                return float(due_at - transaction.now)
            event = HookEvent(*columns)
            self._postpone(transaction, event, seconds, self._host)
            return event

    def read_task(self, event: HookEvent, directory: str) -> EndedTask:
        """A task with a hook of its own, as it was when it ended. It may have been retried or pruned since."""
        copies = f"(SELECT * FROM ended_tasks WHERE ending = {event.ending:d})"
        with self._database.read() as transaction:
            [task] = read_tasks(transaction, f"({event.task:d})", directory, copies)
            [(options, environment)] = transaction.rows(
                f"SELECT options, (SELECT content FROM environments WHERE digest = environment) {_THE_COPY}",
                event.task,
                event.ending,
            )
        return EndedTask(task, json.loads(options), environment)

    def put_back(self, event: HookEvent, seconds: float) -> None:
        with self._database.write() as transaction:
            self._postpone(transaction, event, seconds, None)

    def discard(self, event: HookEvent) -> None:
        with self._database.write() as transaction:
            transaction.run(f"DELETE FROM {event.table} WHERE task = ? AND ending = ?", event.task, event.ending)
            if event.payload is None:
                digest = transaction.value(f"SELECT environment {_THE_COPY}", event.task, event.ending)
                transaction.run(f"DELETE {_THE_COPY}", event.task, event.ending)
                environments.forget_unused(transaction, [digest])

    def _postpone(self, transaction: Transaction, event: HookEvent, seconds: float, host: str | None) -> None:
        transaction.run(
            f"UPDATE {event.table} SET due_at = ?, host = ?, tries = ? WHERE task = ? AND ending = ?",
            transaction.now + seconds,
            host,
            event.tries,
            event.task,
            event.ending,
        )
