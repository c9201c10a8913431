"""Counts and histograms, from the counters: they cost the same whatever the number of tasks."""

from collections import Counter, defaultdict

from ptaskd.model.status import BUCKETS, Histogram, QueueStats
from ptaskd.model.task import ENDED, State
from ptaskd.store import lanes
from ptaskd.store.database import Database
from ptaskd.store.schema import READY
from ptaskd.store.transaction import POOL, Transaction

_MOST_PRIORITIES = 64
_FIRST_BELOW_PRIORITY = f"""SELECT priority, coalesce(ready_at, submitted_at) FROM tasks
                            WHERE {READY} AND lane = ? AND priority < ? ORDER BY priority DESC, id LIMIT 1"""
_FIRST_TO_ARRIVE = """SELECT queue, coalesce(ready_at, submitted_at), unmet, due_at FROM tasks
                      WHERE state = 'queued' ORDER BY ending, id LIMIT 100"""


class Stats:
    def __init__(self, database: Database, host: str) -> None:
        self._database = database
        self._host = host

    def counts(self) -> dict[State, int]:
        with self._database.read() as transaction:
            counters = self._counters(transaction).values()
        return {state: sum(each[state] for each in counters) for state in State}

    def paused(self) -> list[str]:
        with self._database.read() as transaction:
            return [name for (name,) in transaction.rows("SELECT name FROM queues WHERE paused = 1 ORDER BY name")]

    def respawns(self) -> int:
        with self._database.read() as transaction:
            return transaction.counter(POOL, f"respawns {self._host}")

    def queues(self) -> list[QueueStats]:
        with self._database.read() as transaction:
            counters, oldest = self._counters(transaction), self._oldest_ready(transaction)
            rows = transaction.rows("SELECT name, paused, most_running, spacing FROM queues ORDER BY name")
        return [
            QueueStats(
                name=name,
                paused=bool(paused),
                limit=limit,
                spacing=spacing,
                counts={state: counters[name][state] for state in State},
                ended={state: counters[name][f"ended {state}"] for state in ENDED},
                oldest_ready=oldest.get(name, 0.0),
                wait=_histogram(counters[name], "wait"),
                run=_histogram(counters[name], "run"),
            )
            for name, paused, limit, spacing in rows
        ]

    def _counters(self, transaction: Transaction) -> dict[str, Counter[str]]:
        counters: dict[str, Counter[str]] = defaultdict(Counter)
        for queue, name, value in transaction.rows("SELECT queue, name, value FROM counters"):
            counters[queue][name] = value
        return counters

    def _oldest_ready(self, transaction: Transaction) -> dict[str, float]:
        """By queue, the longest wait among the first tasks of each lane and priority, and the first to arrive.

        An exact answer would need one more index, which every task would pay for.
        """
        ages: dict[str, float] = defaultdict(float)
        for queue, ready_at, unmet, due_at in transaction.rows(_FIRST_TO_ARRIVE):
            if not unmet and due_at is None:
                ages[queue] = max(ages[queue], transaction.now - ready_at)
        queues, steps = {}, []
        for lane, queue, priority in lanes.head_of_each_lane(transaction):
            queues[lane] = queue
            steps.append((lane, priority + 1))
        for _ in range(_MOST_PRIORITIES):
            found, steps = transaction.rows_for_each(_FIRST_BELOW_PRIORITY, steps), []
            for (lane, _), rows in found.items():
                for priority, ready_at in rows:
                    ages[queues[lane]] = max(ages[queues[lane]], transaction.now - ready_at)
                    steps.append((lane, priority))
        return ages


def _histogram(counters: Counter[str], name: str) -> Histogram:
    return Histogram([counters[f"{name} {index}"] for index in range(len(BUCKETS) + 1)], counters[f"{name} sum"] / 1e6)
