"""Lanes: ready tasks are indexed by queue and by which resources they need, so a claim never scans past blocked ones.

The amounts are no part of a lane. A head that is short of a resource reserves it, so nothing behind it could start.
The exception is a head that needs more than this host has: behind that, each distinct need has a head of its own.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ptaskd.config import Resource
from ptaskd.schedule import Head, Throttle, beyond
from ptaskd.store.database import Database, Row
from ptaskd.store.schema import READY

_HEAD = f"""
    SELECT lane, needs, id, priority, queue, paused, most_running, spacing, last_start,
           (SELECT value FROM counters WHERE queue = task.queue AND name = 'running'),
           (SELECT value FROM counters WHERE queue = task.queue AND name = 'queued'),
           (SELECT lane FROM tasks WHERE {READY} ORDER BY lane DESC LIMIT 1) AS last,
           attempts, coalesce(ready_at, submitted_at), kind, command, options, environment
    FROM tasks AS task LEFT JOIN queues ON queues.name = task.queue WHERE {READY}"""
_FIRST_AFTER_LANE = f"{_HEAD} AND lane > ? ORDER BY lane, priority DESC, id LIMIT 1"
_FIRST_AFTER_NEEDS = f"{_HEAD} AND lane = ? AND needs > ? ORDER BY needs, priority DESC, id LIMIT 1"
_LAST_LANE = 11


class Front(NamedTuple):
    """The tasks that could be next. `several` is false only if no second task can be ready."""

    heads: list[Head]
    several: bool
    tasks: dict[int, Row]
    """By the id of each head: its queue, attempts, ready time, kind, command, options and environment."""


def columns(queue: str, needs: Mapping[str, int]) -> tuple[str, str | None]:
    """A task's `lane` and `needs`."""
    names = sorted(needs)
    return " ".join([queue, *names]), " ".join(f"{name}={needs[name]}" for name in names) or None


def parse_needs(column: str | None) -> dict[str, int]:
    return {name: int(count) for name, count in (pair.split("=") for pair in column.split())} if column else {}


def foresee(database: Database) -> None:
    """Prepare for `front`, which then needs no round trip unless a lane is new."""
    for lane in ("", *database.last_lanes[:-1]):
        database.foresee(_FIRST_AFTER_LANE, lane)


def front(database: Database, resources: Mapping[str, Resource]) -> Front:
    if database.shared:
        foresee(database)
    heads: list[Head] = []
    tasks: dict[int, Row] = {}
    queued = 0
    for row in _head_rows(database, resources):
        _, needs, task, priority, queue, paused, limit, spacing, last_start, running, queued = row[:_LAST_LANE]
        running = (running or 0) + database.pending.get((queue, "running"), 0)
        queued = (queued or 0) + database.pending.get((queue, "queued"), 0)
        throttle = Throttle(bool(paused), running, limit, spacing, last_start)
        heads.append(Head(task, priority, parse_needs(needs), throttle))
        tasks[task] = (queue, *row[_LAST_LANE + 1 :])
    return Front(heads, len(heads) > 1 or queued > 1, tasks)


def _head_rows(database: Database, resources: Mapping[str, Resource]) -> Iterator[Row]:
    lanes, lane, last = [], "", None
    while lane != last and (rows := database.rows(_FIRST_AFTER_LANE, lane)):
        lane, last, needs = rows[0][0], rows[0][_LAST_LANE], parse_needs(rows[0][1])
        lanes.append(lane)
        if needs and beyond(needs, resources) and needs.keys() <= resources.keys():
            after = ""
            while rows := database.rows(_FIRST_AFTER_NEEDS, lane, after):
                after = rows[0][1]
                yield rows[0]
        else:
            yield rows[0]
    database.last_lanes = lanes
