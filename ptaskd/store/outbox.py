"""The outbox: ended tasks for which the `on_finish` hook has yet to run. Each row is committed with its ending."""

from typing import NamedTuple

from ptaskd.store.database import Database
from ptaskd.store.transaction import Transaction


class HookEvent(NamedTuple):
    task: int
    ending: int
    tries: int
    payload: str


class Outbox:
    def __init__(self, database: Database, host: str) -> None:
        self._database = database
        self._host = host

    def take(self, seconds: float) -> HookEvent | float | None:
        """The next event, hidden from other hosts for `seconds`; or the seconds until one is due."""
        with self._database.write() as transaction:
            rows = transaction.rows(
                "SELECT task, ending, tries, payload, due_at FROM outbox ORDER BY due_at, task LIMIT 1"
            )
            if not rows:
                return None
            [(task, ending, tries, payload, due_at)] = rows
            if due_at > transaction.now:
                return float(due_at - transaction.now)
            event = HookEvent(task, ending, tries, payload)
            self._postpone(transaction, event, seconds, self._host)
            return event

    def put_back(self, event: HookEvent, seconds: float) -> None:
        with self._database.write() as transaction:
            self._postpone(transaction, event, seconds, None)

    def discard(self, event: HookEvent) -> None:
        with self._database.write() as transaction:
            transaction.run("DELETE FROM outbox WHERE task = ? AND ending = ?", event.task, event.ending)

    def _postpone(self, transaction: Transaction, event: HookEvent, seconds: float, host: str | None) -> None:
        transaction.run(
            "UPDATE outbox SET due_at = ?, host = ?, tries = ? WHERE task = ? AND ending = ?",
            transaction.now + seconds,
            host,
            event.tries,
            event.task,
            event.ending,
        )
