"""The outbox: ended tasks that `on_finish` has yet to hear of. A row is committed with its ending."""

from typing import NamedTuple

from ptaskd.store.database import Database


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
        database = self._database
        with database.write():
            rows = database.rows(
                "SELECT task, ending, tries, payload, due_at FROM outbox ORDER BY due_at, task LIMIT 1"
            )
            if not rows:
                return None
            task, ending, tries, payload, due_at = rows[0]
            if due_at > database.now:
                return float(due_at - database.now)
            event = HookEvent(task, ending, tries, payload)
            self._postpone(event, seconds, self._host)
            return event

    def put_back(self, event: HookEvent, seconds: float) -> None:
        with self._database.write():
            self._postpone(event, seconds, None)

    def discard(self, event: HookEvent) -> None:
        with self._database.write():
            self._database.run("DELETE FROM outbox WHERE task = ? AND ending = ?", event.task, event.ending)

    def _postpone(self, event: HookEvent, seconds: float, host: str | None) -> None:
        self._database.run(
            "UPDATE outbox SET due_at = ?, host = ?, tries = ? WHERE task = ? AND ending = ?",
            self._database.now + seconds,
            host,
            event.tries,
            event.task,
            event.ending,
        )
