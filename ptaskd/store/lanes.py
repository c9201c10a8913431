"""Lanes: ready tasks are indexed by queue and needs, so a claim never scans past blocked tasks."""

from collections.abc import Mapping
from typing import NamedTuple

from ptaskd.schedule import Head, Throttle
from ptaskd.store.database import Database
from ptaskd.store.schema import READY

_FIRST_AFTER_LANE = f"""
    SELECT lane, id, priority, queue, paused, most_running, spacing, last_start,
           (SELECT value FROM counters WHERE queue = task.queue AND name = 'running'),
           (SELECT value FROM counters WHERE queue = task.queue AND name = 'queued'),
           (SELECT max(lane) FROM tasks WHERE {READY})
    FROM tasks AS task JOIN queues ON queues.name = task.queue
    WHERE {READY} AND lane > ? ORDER BY lane, priority DESC, id LIMIT 1"""


class Front(NamedTuple):
    """The head of every lane. `several` is false only if no second task can be ready."""

    heads: list[Head]
    several: bool


def lane_of(queue: str, needs: Mapping[str, int]) -> str:
    return " ".join([queue, *(f"{name}={count}" for name, count in sorted(needs.items()))])


def needs_of(lane: str) -> dict[str, int]:
    if " " not in lane:
        return {}
    return {name: int(count) for name, count in (pair.split("=") for pair in lane.split()[1:])}


def front(database: Database) -> Front:
    heads: list[Head] = []
    lane, last, queued = "", None, 0
    while lane != last and (rows := database.rows(_FIRST_AFTER_LANE, lane)):
        lane, task, priority, queue, paused, limit, spacing, last_start, running, queued, last = rows[0]
        running = (running or 0) + database.pending.get((queue, "running"), 0)
        queued = (queued or 0) + database.pending.get((queue, "queued"), 0)
        throttle = Throttle(bool(paused), running, limit, spacing, last_start)
        heads.append(Head(task, priority, needs_of(lane), throttle))
    return Front(heads, len(heads) > 1 or queued > 1)
