"""The outbox: ended tasks that `on_finish` has yet to hear of. A row is committed with its ending."""

from typing import NamedTuple

from ptaskd.store.database import Database


class Letter(NamedTuple):
    task: int
    ending: int
    tries: int
    payload: str


class Outbox:
    def __init__(self, database: Database, host: str) -> None:
        self._database = database
        self._host = host

    def take(self, seconds: float) -> Letter | float | None:
        """The next letter, hidden from other hosts for `seconds`; or the seconds until one is due."""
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
            letter = Letter(task, ending, tries, payload)
            self._postpone(letter, seconds, self._host)
            return letter

    def put_back(self, letter: Letter, seconds: float) -> None:
        with self._database.write():
            self._postpone(letter, seconds, None)

    def discard(self, letter: Letter) -> None:
        with self._database.write():
            self._database.run("DELETE FROM outbox WHERE task = ? AND ending = ?", letter.task, letter.ending)

    def _postpone(self, letter: Letter, seconds: float, host: str | None) -> None:
        self._database.run(
            "UPDATE outbox SET due_at = ?, host = ?, tries = ? WHERE task = ? AND ending = ?",
            self._database.now + seconds,
            host,
            letter.tries,
            letter.task,
            letter.ending,
        )
