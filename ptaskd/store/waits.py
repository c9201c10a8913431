"""What a wait needs of the store: how its tasks stand, and which running tasks are waiting too.

A wait inside a task is a row of `meta`, which every format of the store has. The waiter renews its
row, so the row of one that was killed goes stale.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ptaskd.model.deadlock import Job, Wait
from ptaskd.model.task import ENDED, UNSUCCESSFUL, State
from ptaskd.store import Store
from ptaskd.store.lanes import parse_needs
from ptaskd.store.schema import ENDING, READY, STATE
from ptaskd.store.transaction import id_lists

_MOST_NEEDED = 500
_FORGOTTEN_AFTER = 60
_WAITS = "SELECT name, value FROM meta WHERE name LIKE 'wait %'"
_JOBS = "SELECT id, queue, needs, priority, host FROM tasks"
_FIRST_WITH_NEEDS = f"""SELECT min(id), queue, needs, priority, NULL FROM tasks
                        WHERE {READY} AND needs IS NOT NULL GROUP BY queue, needs, priority"""


class Totals(NamedTuple):
    """Numbers that never fall. Two readings tell what happened between them, even to tasks that are gone."""

    failures: int
    """How often a task has failed or was cancelled."""
    pruned_failures: int
    """How many such tasks were pruned. The first release does not count its retries, so those are in it too."""
    departures: int
    """How often an ended task was retried or pruned."""


class Waits:
    def __init__(self, store: Store) -> None:
        self._store = store

    def totals(self) -> Totals:
        sums = Counter[str]()
        with self._store.snapshot() as transaction:
            for name, value in transaction.rows("SELECT name, value FROM counters"):
                sums[name] += value
        failures = sum(sums[f"ended {state}"] for state in UNSUCCESSFUL)
        pruned = failures - sum(sums[state] for state in UNSUCCESSFUL) - sums["retried unsuccessful"]
        return Totals(failures, pruned, sum(sums[f"ended {state}"] - sums[state] for state in ENDED))

    def states(self, ids: Sequence[int]) -> dict[int, State]:
        """The state of each of `ids` that is still stored."""
        known = {state.value: state for state in State}
        with self._store.snapshot() as transaction:
            return {
                task: known[state]
                for some in id_lists(ids)
                for task, state in transaction.rows(f"SELECT id, state FROM tasks WHERE id IN {some} ORDER BY id")
            }

    def is_running(self, task: int, token: str) -> bool:
        with self._store.snapshot() as transaction:
            statement = f"SELECT 1 FROM tasks WHERE id = ? AND token = ? AND {STATE} = 'running'"
            return bool(transaction.rows(statement, task, token))

    def needed(self, ids: Sequence[int]) -> list[int]:
        """Some of the open tasks that have to end before `ids` can: these, and those that they depend on."""
        [some] = id_lists(ids[:_MOST_NEEDED])
        statement = f"""
            WITH RECURSIVE needed (task) AS (
                SELECT id FROM tasks WHERE id IN {some} AND {ENDING} = 0
                UNION
                SELECT parent FROM needed JOIN edges ON child = task
                WHERE (SELECT ending FROM tasks WHERE id = parent) = 0)
            SELECT task FROM needed LIMIT {2 * _MOST_NEEDED}"""
        with self._store.snapshot() as transaction:
            return [task for (task,) in transaction.rows(statement)]

    def renew(self, key: str, task: int, token: str, needed: list[int], capacity: Mapping[str, int]) -> float:
        """Put a wait on record. Returns the time, by the store's clock."""
        with self._store.unlocked_transaction() as transaction:
            value = json.dumps(Wait(task, token, needed, capacity, transaction.now)._asdict())
            upsert = (
                "INSERT INTO meta (name, value) VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"
            )
            transaction.run(upsert, f"wait {key}", value)
            return transaction.now

    def withdraw(self, key: str) -> None:
        """Take a wait off the record, along with any that killed waiters have left."""
        with self._store.transaction() as transaction:
            for name, value in transaction.rows(_WAITS):
                if name == f"wait {key}" or json.loads(value)["renewed_at"] < transaction.now - _FORGOTTEN_AFTER:
                    transaction.run("DELETE FROM meta WHERE name = ?", name)

    def renewed_since(self, moment: float) -> dict[str, Wait]:
        """By key, the waits of attempts that still run."""
        with self._store.snapshot() as transaction:
            waits = {name.removeprefix("wait "): Wait(**json.loads(value)) for name, value in transaction.rows(_WAITS)}
            running = set(
                transaction.rows("SELECT id, token FROM tasks WHERE state = 'running' AND cancel_requested = 0")
            )
        return {
            key: wait for key, wait in waits.items() if wait.renewed_at >= moment and (wait.task, wait.token) in running
        }

    def running(self, ids: Sequence[int]) -> list[Job]:
        return [
            job for some in id_lists(ids) for job in self._jobs(f"{_JOBS} WHERE id IN {some} AND {STATE} = 'running'")
        ]

    def queued(self, ids: Sequence[int]) -> list[Job]:
        return [
            job for some in id_lists(ids) for job in self._jobs(f"{_JOBS} WHERE id IN {some} AND {STATE} = 'queued'")
        ]

    def first_with_needs(self) -> list[Job]:
        """Of the ready tasks that need resources, the first of each kind. Those of paused queues reserve nothing."""
        with self._store.snapshot() as transaction:
            paused = {name for (name,) in transaction.rows("SELECT name FROM queues WHERE paused = 1")}
            return [job for job in self._jobs(_FIRST_WITH_NEEDS) if job.needs and job.queue not in paused]

    def limits(self) -> dict[str, int]:
        with self._store.snapshot() as transaction:
            return dict(transaction.rows("SELECT name, most_running FROM queues WHERE most_running IS NOT NULL"))

    def resources(self) -> dict[str, dict[str, int]]:
        """By host, the most of each resource that one task may have."""
        with self._store.snapshot() as transaction:
            return {name: json.loads(most) for name, most in transaction.rows("SELECT name, resources FROM hosts")}

    def _jobs(self, statement: str) -> list[Job]:
        with self._store.snapshot() as transaction:
            rows = transaction.rows(statement)
        return [Job(task, queue, parse_needs(needs), priority, host) for task, queue, needs, priority, host in rows]
