"""Reading tasks and their attempts. Nothing here holds up a writer."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ptaskd.model.calls import decode_label
from ptaskd.model.task import (
    ENDED,
    MAX_ID,
    Attempt,
    Draft,
    Kind,
    Output,
    Reason,
    Selection,
    State,
    Task,
    decode_command,
    failure_cause,
    join_inputs,
    parse_json,
)
from ptaskd.store import dependencies, reasons, suspensions
from ptaskd.store.database import Database
from ptaskd.store.lanes import parse_needs
from ptaskd.store.schema import ENDING, STATE
from ptaskd.store.selection import select_ids
from ptaskd.store.transaction import POOL, Row, Transaction, id_lists

_ATTEMPTS = """
    SELECT number, host, worker, started_at, finished_at, {reason}, error, exit_code, signal, cpu_time, peak_memory
    FROM attempts WHERE task = ? AND number BETWEEN ? AND ? ORDER BY number"""
_FIRST_PARENTS = "SELECT parent FROM edges WHERE child BETWEEN ? AND ? ORDER BY child, parent LIMIT ?"


class _TaskRow(NamedTuple):
    id: int
    name: str | None
    queue: str
    kind: str
    command: bytes
    options: str
    priority: int
    needs: str | None
    state: str
    reason: str | None
    error: str | None
    exit_code: int | None
    signal: int | None
    attempts: int
    worker: int | None
    host: str | None
    submitted_at: float
    started_at: float | None
    finished_at: float | None
    grants: str | None
    suspended: bool


class Queries:
    def __init__(self, database: Database, directory: str) -> None:
        self._database = database
        self._directory = directory

    def select(self, selection: Selection) -> list[int]:
        with self._database.read() as transaction:
            return select_ids(transaction, selection)

    def tasks(self, ids: Sequence[int]) -> Iterator[Task]:
        """Those of `ids`, which are in order, that exist. No transaction is left open between two of them."""
        for some in id_lists(ids):
            with self._database.read() as transaction:
                tasks = read_tasks(transaction, some, self._directory)
            yield from tasks

    def excerpts(self, ids: Sequence[int], longest_command: int, most_parents: int) -> list[Task]:
        """As `tasks`, but with only the first bytes of each command and the first parents of each task."""
        with self._database.read() as transaction:
            columns = _task_columns(transaction, command=f"substr(command, 1, {longest_command:d})")
            rows = transaction.rows_for_ids(f"SELECT {columns} FROM tasks WHERE id IN {{ids}} ORDER BY id", ids)
            parents = transaction.rows_for_each(_FIRST_PARENTS, ((task, task, most_parents) for task, *_ in rows))
        return [
            _task(_TaskRow._make(row), [parent for (parent,) in own], self._directory)
            for row, own in zip(rows, parents.values(), strict=True)
        ]

    def still_open(self, ids: Sequence[int]) -> list[int]:
        with self._database.read() as transaction:
            return transaction.ids_where(f"{ENDING} = 0", ids)

    def never_started(self, ids: Sequence[int]) -> list[int]:
        """Those of `ids` that still wait for their first attempt."""
        with self._database.read() as transaction:
            return transaction.ids_where(f"{ENDING} = 0 AND attempts = 0", ids)

    def unsuccessful(self, ids: Sequence[int]) -> list[int]:
        with self._database.read() as transaction:
            return transaction.ids_where(f"{ENDING} > 0 AND {STATE} <> 'succeeded'", ids)

    def causes(self, ids: Sequence[int]) -> Counter[str]:
        """How many of `ids`, none of which has succeeded, ended for each cause."""
        with self._database.read() as transaction:
            columns = f"{reasons.of_task(transaction)}, exit_code, signal"
            rows = transaction.rows_for_ids(f"SELECT {columns} FROM tasks WHERE id IN {{ids}}", ids)
        return Counter(failure_cause(*row) for row in rows)

    def successes(self, ids: Sequence[int]) -> Iterator[Draft]:
        """The name, command and kept options of each of `ids` that has succeeded."""
        for some in id_lists(ids):
            with self._database.read() as transaction:
                rows = transaction.rows(
                    f"SELECT kind, command, options, name FROM tasks WHERE id IN {some} AND {STATE} = 'succeeded'"
                )
            for kind, command, options, name in rows:
                yield Draft(Kind(kind), bytes(command), json.loads(options) | {"name": name})

    def running(self) -> list[Task]:
        with self._database.read() as transaction:
            return list(self.tasks(sorted(_ids(transaction, "SELECT id FROM tasks WHERE state = 'running'"))))

    def next_and_latest(self, queued: int, ended: int, states: Sequence[str] = ENDED) -> list[Task]:
        """The first `queued` tasks that wait, and the last `ended` that ended in one of `states`."""
        with self._database.read() as transaction:
            first = "SELECT id FROM tasks WHERE state = 'queued' ORDER BY ending, id LIMIT ?"
            last = "SELECT ending, id FROM tasks WHERE state = ? ORDER BY ending DESC, id DESC LIMIT ?"
            latest = sorted(row for state in states for row in transaction.rows(last, str(state), ended))
            return list(self.tasks(sorted(_ids(transaction, first, queued) + [task for _, task in latest[-ended:]])))

    def mark(self) -> tuple[str, int]:
        """This store's identity, and a number that every later ending exceeds."""
        with self._database.read() as transaction:
            identity = transaction.value("SELECT value FROM meta WHERE name = 'identity'")
            return identity, transaction.counter(POOL, "endings")

    def last_id(self) -> int:
        with self._database.read() as transaction:
            return transaction.counter(POOL, "ids")

    def ended_since(self, mark: int, states: Sequence[str]) -> list[int]:
        with self._database.read() as transaction:
            since = "SELECT id FROM tasks WHERE state = ? AND ending > ?"
            return sorted(task for state in states for task in _ids(transaction, since, str(state), mark))

    def waits_for(self, ids: Sequence[int], task: int) -> bool:
        """Whether one of `ids` is `task`, or cannot start before `task` has ended."""
        with self._database.read() as transaction:
            return not dependencies.below(transaction, [task]).keys().isdisjoint(ids)

    def attempts(self, task: Task, first: int = 1, count: int | None = None) -> list[Attempt]:
        """Its attempts from the number `first` on: all of them, or at most `count`."""
        last = first + count - 1 if count else MAX_ID
        with self._database.read() as transaction:
            rows = transaction.rows(_ATTEMPTS.format(reason=reasons.of_attempt(transaction)), task.id, first, last)
        attempts = [_attempt(row) for row in rows]
        is_unrecorded = first + len(attempts) <= task.attempts <= last
        if is_unrecorded and task.host and task.worker and task.started_at:
            attempts.append(Attempt(task.attempts, task.host, task.worker, task.started_at, *[None] * 7))
        return attempts

    def options(self, task: int) -> dict[str, Any]:
        """The options that are kept with a task and have no column of their own. Empty if it is gone."""
        with self._database.read() as transaction:
            stored: dict[str, Any] = json.loads(
                transaction.value("SELECT options FROM tasks WHERE id = ?", task) or "{}"
            )
        return stored

    def outputs(self, ids: Sequence[int], attempt: int | None = None) -> Iterator[Output]:
        """Where the output of each task's latest attempt is, or of the attempt with that number."""
        for start in range(0, len(ids), 32):
            [some] = id_lists(ids[start : start + 32])
            with self._database.read() as transaction:
                rows = transaction.rows(
                    f"""SELECT id, ending, attempts, tasks.token, attempts.token, stdout, stderr, attempts.reason
                        FROM tasks LEFT JOIN attempts ON task = id AND number = coalesce(?, attempts)
                        WHERE id IN {some} ORDER BY id""",
                    attempt,
                )
            for task, ending, attempts, latest, recorded, stdout, stderr, reason in rows:
                token = recorded or (latest if attempt in (None, attempts) else None)
                ended, interrupted = recorded is not None, reason == Reason.INTERRUPTED
                yield Output(task, attempt or attempts, token, ended, not ending, stdout, stderr, interrupted)


def read_tasks(transaction: Transaction, id_list: str, directory: str, source: str = "tasks") -> list[Task]:
    """The stored tasks among one of the lists that `id_lists` gives. `source` may be a subquery of copied rows."""
    edges = f"SELECT child, parent FROM edges WHERE child IN {id_list} ORDER BY child, parent"
    transaction.prefetch(edges)
    columns = _task_columns(transaction)
    rows = transaction.rows(f"SELECT {columns} FROM {source} AS tasks WHERE id IN {id_list} ORDER BY id")
    parents = defaultdict(list)
    for child, parent in transaction.rows(edges):
        parents[child].append(parent)
    return [_task(row, parents[row.id], directory) for row in map(_TaskRow._make, rows)]


def _task_columns(transaction: Transaction, **computed: str) -> str:
    computed |= {"reason": reasons.of_task(transaction), "suspended": suspensions.is_suspended(transaction)}
    return ", ".join(computed.get(field, field) for field in _TaskRow._fields)


def _ids(transaction: Transaction, statement: str, *parameters: object) -> list[int]:
    return [task for (task,) in transaction.rows(statement, *parameters)]


def _task(row: _TaskRow, parents: list[int], directory: str) -> Task:
    options = parse_json(row.options)
    is_item = row.kind == Kind.DATA and "function" not in options
    return Task(
        id=row.id,
        name=row.name,
        queue=row.queue,
        command=decode_label(row.command) if "function" in options else decode_command(row.kind, row.command),
        cwd=os.path.join(directory, options["cwd"]) if options.get("cwd") else directory,
        priority=row.priority,
        after=parents,
        resources=parse_needs(row.needs),
        state=State(row.state),
        reason=Reason(row.reason) if row.reason else None,
        error=row.error,
        exit_code=row.exit_code,
        signal=row.signal,
        attempts=row.attempts,
        worker=row.worker,
        host=row.host,
        submitted_at=datetime.fromtimestamp(row.submitted_at, UTC),
        started_at=_moment(row.started_at),
        finished_at=_moment(row.finished_at),
        params=dict(options.get("params", ())),
        inputs=join_inputs([row.command]) if is_item else options.get("inputs"),
        grants=json.loads(row.grants) if row.grants else {},
        suspended=bool(row.suspended),
    )


def _attempt(row: Row) -> Attempt:
    number, host, worker, started_at, finished_at, reason, error, exit_code, signal, cpu_time, peak_memory = row
    start, end = datetime.fromtimestamp(started_at, UTC), _moment(finished_at)
    return Attempt(
        number,
        host,
        worker,
        start,
        end,
        Reason(reason) if reason else None,
        error,
        exit_code,
        signal,
        cpu_time,
        peak_memory,
    )


def _moment(unix_time: float | None) -> datetime | None:
    return None if unix_time is None else datetime.fromtimestamp(unix_time, UTC)
