"""A copy of a SQLite store: which files belong with it, and making a pool's own store of it."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.ipc.journal import Decline
from ptaskd.model.task import Reason
from ptaskd.store import Store, schema
from ptaskd.store.sqlite import SQLite
from ptaskd.store.transaction import POOL, Transaction

_ROWS_PER_QUERY = 1000
_STREAM_IN_FILES = "(stdout IS NULL OR stderr IS NULL)"
_RESULT_IN_FILE = f"""(
    (SELECT substr(options, 1, {len(schema.START_OF_CALL)}) FROM tasks WHERE id = task) = '{schema.START_OF_CALL}'
    AND NOT EXISTS (SELECT 1 FROM call_values WHERE call_values.task = attempts.task AND attempt = number))"""
_ATTEMPTS = f"""SELECT rowid, task, token, {_STREAM_IN_FILES} AND reason IS NOT '{Reason.INTERRUPTED}' FROM attempts
                WHERE rowid > ? AND ({_STREAM_IN_FILES} OR {{result_in_file}})
                ORDER BY rowid LIMIT {_ROWS_PER_QUERY}"""
_ABOUT_THE_ORIGINAL = {
    1: ("DELETE FROM hosts", "UPDATE outbox SET host = NULL, due_at = 0 WHERE host IS NOT NULL"),
    schema.HOST_CODE: ("DELETE FROM host_code",),
    schema.RESERVATIONS: ("DELETE FROM reservations",),
    schema.NEWER_OPTIONS: ("UPDATE task_outbox SET host = NULL, due_at = 0 WHERE host IS NOT NULL",),
    schema.REQUESTS: ("DELETE FROM requests", "DELETE FROM suspensions"),
}
"""By migration, the statements that forget the processes of the pool that was copied."""


class AttemptFiles(NamedTuple):
    """An attempt that has ended, and may have files. With `has_output`, it must have some."""

    task: int
    token: str
    has_output: bool


class Reopened(NamedTuple):
    """`unrepeatable` are the tasks that were running with `on_interrupt = "fail"`."""

    unrepeatable: list[int]
    pending_hooks: int


def has_had_tasks(paths: Paths) -> bool:
    """Whether there is a store that has ever given out an id."""
    if not os.path.lexists(paths.database):
        return False
    with closing(SQLite(paths, None, create=False, durable=False)) as database, database.read() as transaction:
        return transaction.counter(POOL, "ids") > 0


def copy_store(original: Paths, copy: Paths) -> None:
    with closing(SQLite(original, None, create=False, durable=False)) as database:
        database.copy_to(copy.database)


def attempts_with_files(transaction: Transaction) -> Iterator[AttemptFiles]:
    result_in_file = _RESULT_IN_FILE if transaction.has_migration(schema.CALLS) else "FALSE"
    query, last = _ATTEMPTS.format(result_in_file=result_in_file), 0
    while rows := transaction.rows(query, last):
        yield from (AttemptFiles(task, token, bool(has_output)) for _, task, token, has_output in rows)
        last = rows[-1][0]


def blobs_in_use(transaction: Transaction) -> list[str]:
    if not transaction.has_migration(schema.CALLS):
        return []
    return [name for (name,) in transaction.rows("SELECT name FROM blobs WHERE expires_at IS NULL")]


def reopen(store: Store, settings: Settings, queues: Iterable[str]) -> Reopened:
    """Queue every open task, and pause `queues` and those of the store.

    An attempt that was running is taken back, not counted as a crash. So the store keeps no token of a process that may
    still run in the original pool, and recovery has nothing to look for.
    """
    with store.transaction() as transaction:
        running = transaction.rows("SELECT id, token, queue, options FROM tasks WHERE state = 'running' ORDER BY id")
        store.attempts.recording(transaction).add([Decline(task, token) for task, token, _, _ in running], set())
        if transaction.has_migration(schema.RESERVATIONS):
            for (tasks,) in transaction.rows("SELECT tasks FROM reservations"):
                transaction.run_for_ids(f"UPDATE tasks SET {schema.UNRESERVE} WHERE id IN {{ids}}", json.loads(tasks))
        for migration, statements in _ABOUT_THE_ORIGINAL.items():
            for statement in statements if transaction.has_migration(migration) else ():
                transaction.run(statement)
        store.changes.set_paused([*queues, *(queue.name for queue in store.stats.queues())], True)
        unrepeatable = [
            task
            for task, _, queue, options in running
            if settings.policy(queue, json.loads(options)).get("on_interrupt") == "fail"
        ]
        return Reopened(store.queries.still_open(unrepeatable), _count_hook_events(transaction, settings))


def _count_hook_events(transaction: Transaction, settings: Settings) -> int:
    count = int(transaction.value("SELECT count(*) FROM outbox")) if settings.on_finish else 0
    if transaction.has_migration(schema.NEWER_OPTIONS):
        count += transaction.value("SELECT count(*) FROM task_outbox")
    return count
