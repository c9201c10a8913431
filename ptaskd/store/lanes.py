"""Lanes: ready tasks are indexed by queue and needs, so a claim never scans past blocked tasks."""

from collections.abc import Mapping
from typing import NamedTuple

from ptaskd.schedule import Head, Throttle
from ptaskd.store.database import Database, Row
from ptaskd.store.schema import READY

_FIRST_AFTER_LANE = f"""
    SELECT lane, id, priority, queue, paused, most_running, spacing, last_start,
           (SELECT value FROM counters WHERE queue = task.queue AND name = 'running'),
           (SELECT value FROM counters WHERE queue = task.queue AND name = 'queued'),
           (SELECT lane FROM tasks WHERE {READY} ORDER BY lane DESC LIMIT 1) AS last,
           attempts, coalesce(ready_at, submitted_at), kind, command, options, environment
    FROM tasks AS task LEFT JOIN queues ON queues.name = task.queue
    WHERE {READY} AND lane > ? ORDER BY lane, priority DESC, id LIMIT 1"""


class Front(NamedTuple):
    """The head of every lane. `several` is false only if no second task can be ready."""

    heads: list[Head]
    several: bool
    tasks: dict[int, Row]
    """By the id of each head: its queue, attempts, ready time, kind, command, options and environment."""


def lane_of(queue: str, needs: Mapping[str, int]) -> str:
    return " ".join([queue, *(f"{name}={count}" for name, count in sorted(needs.items()))])


def needs_of(lane: str) -> dict[str, int]:
    if " " not in lane:
        return {}
    return {name: int(count) for name, count in (pair.split("=") for pair in lane.split()[1:])}


def foresee(database: Database) -> None:
    """Prepare for `front`, which then needs no round trip unless a lane is new."""
    for lane in ("", *database.last_lanes[:-1]):
        database.foresee(_FIRST_AFTER_LANE, lane)


def front(database: Database) -> Front:
    if database.shared:
        foresee(database)
    heads: list[Head] = []
    tasks: dict[int, Row] = {}
    lanes, lane, last, queued = [], "", None, 0
    while lane != last and (rows := database.rows(_FIRST_AFTER_LANE, lane)):
        lane, task, priority, queue, paused, limit, spacing, last_start, running, queued, last = rows[0][:11]
        running = (running or 0) + database.pending.get((queue, "running"), 0)
        queued = (queued or 0) + database.pending.get((queue, "queued"), 0)
        throttle = Throttle(bool(paused), running, limit, spacing, last_start)
        heads.append(Head(task, priority, needs_of(lane), throttle))
        tasks[task] = (queue, *rows[0][11:])
        lanes.append(lane)
    database.last_lanes = lanes
    return Front(heads, len(heads) > 1 or queued > 1, tasks)
