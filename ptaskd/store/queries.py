"""Reading tasks and their attempts. Nothing here holds up a writer."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from ptaskd.model.task import ENDED, Attempt, Draft, Kind, Output, Reason, Selection, Task
from ptaskd.store import bulk, graph, records
from ptaskd.store.database import POOL, Database, id_lists
from ptaskd.store.records import moment
from ptaskd.store.schema import ENDING, STATE

_ATTEMPTS = """
    SELECT number, host, worker, started_at, finished_at, reason, error, exit_code, signal, cpu_time, peak_memory
    FROM attempts WHERE task = ? ORDER BY number"""


class Queries:
    def __init__(self, database: Database, directory: str) -> None:
        self._database = database
        self._directory = directory

    def select(self, selection: Selection) -> list[int]:
        with self._database.read():
            return records.select(self._database, selection)

    def tasks(self, ids: Sequence[int]) -> Iterator[Task]:
        return records.read(self._database, ids, self._directory)

    def still_open(self, ids: Sequence[int]) -> list[int]:
        return self._among(ids, f"{ENDING} = 0")

    def unsuccessful(self, ids: Sequence[int]) -> list[int]:
        return self._among(ids, f"{ENDING} > 0 AND {STATE} <> 'succeeded'")

    def successes(self, ids: Sequence[int]) -> Iterator[Draft]:
        """The name, command and kept options of each of `ids` that has succeeded."""
        for some in id_lists(ids):
            with self._database.read():
                rows = self._database.rows(
                    f"SELECT kind, command, options, name FROM tasks WHERE id IN {some} AND {STATE} = 'succeeded'"
                )
            for kind, command, options, name in rows:
                yield Draft(Kind(kind), bytes(command), json.loads(options) | {"name": name})

    def running(self) -> list[Task]:
        with self._database.read():
            return list(self.tasks(sorted(self._ids("SELECT id FROM tasks WHERE state = 'running'"))))

    def lately(self, queued: int, ended: int, states: Sequence[str] = ENDED) -> list[Task]:
        """The first `queued` tasks that wait, and the last `ended` that ended in one of `states`."""
        with self._database.read():
            first = "SELECT id FROM tasks WHERE state = 'queued' ORDER BY ending, id LIMIT ?"
            last = "SELECT ending, id FROM tasks WHERE state = ? ORDER BY ending DESC, id DESC LIMIT ?"
            latest = sorted(row for state in states for row in self._database.rows(last, str(state), ended))
            return list(self.tasks(sorted(self._ids(first, queued) + [task for _, task in latest[-ended:]])))

    def mark(self) -> tuple[str, int]:
        """This store's identity, and a number that every later ending exceeds."""
        with self._database.read():
            identity = self._database.value("SELECT value FROM meta WHERE name = 'identity'")
            return identity, self._database.counter(POOL, "endings")

    def last_id(self) -> int:
        with self._database.read():
            return self._database.counter(POOL, "ids")

    def ended_since(self, mark: int, states: Sequence[str]) -> list[int]:
        with self._database.read():
            since = "SELECT id FROM tasks WHERE state = ? AND ending > ?"
            return sorted(task for state in states for task in self._ids(since, str(state), mark))

    def waits_for(self, ids: Sequence[int], task: int) -> bool:
        """Whether one of `ids` is `task`, or cannot start before `task` has ended."""
        with self._database.read():
            return not graph.below(self._database, [task]).keys().isdisjoint(ids)

    def attempts(self, task: Task) -> list[Attempt]:
        with self._database.read():
            rows = self._database.rows(_ATTEMPTS, task.id)
        attempts = [
            Attempt(
                number,
                host,
                worker,
                datetime.fromtimestamp(start, UTC),
                moment(end),
                why and Reason(why),
                *rest,
            )
            for number, host, worker, start, end, why, *rest in rows
        ]
        if len(attempts) < task.attempts and task.host and task.worker and task.started_at:
            attempts.append(Attempt(task.attempts, task.host, task.worker, task.started_at, *[None] * 7))
        return attempts

    def outputs(self, ids: Sequence[int], attempt: int | None = None) -> Iterator[Output]:
        """Where the output of each task's latest attempt is, or of the attempt with that number."""
        for start in range(0, len(ids), 32):
            [some] = id_lists(ids[start : start + 32])
            with self._database.read():
                rows = self._database.rows(
                    f"""SELECT id, ending, attempts, tasks.token, attempts.token, stdout, stderr, attempts.reason
                        FROM tasks LEFT JOIN attempts ON task = id AND number = coalesce(?, attempts)
                        WHERE id IN {some} ORDER BY id""",
                    attempt,
                )
            for task, ending, attempts, latest, recorded, stdout, stderr, reason in rows:
                token = recorded or (latest if attempt in (None, attempts) else None)
                ended, interrupted = recorded is not None, reason == Reason.INTERRUPTED
                yield Output(task, attempt or attempts, token, ended, not ending, stdout, stderr, interrupted)

    def _among(self, ids: Sequence[int], condition: str) -> list[int]:
        with self._database.read():
            statement = f"SELECT id FROM tasks WHERE id IN {{ids}} AND {condition} ORDER BY id"
            return sorted(task for (task,) in bulk.rows_for_ids(self._database, statement, ids))

    def _ids(self, statement: str, *parameters: object) -> list[int]:
        return [task for (task,) in self._database.rows(statement, *parameters)]
