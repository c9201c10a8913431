"""Finding a wait that can never end, because tasks that wait hold all that the awaited tasks need.

Whatever is not held by a waiting task is taken to come free in the end: a paused queue is resumed,
a delay runs out, and a host that is down comes back.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Wait(NamedTuple):
    """An attempt that waits for the `needed` tasks. `capacity` is how much of each resource its host can hand out."""

    task: int
    token: str
    needed: Sequence[int]
    capacity: Mapping[str, int]
    renewed_at: float


class Job(NamedTuple):
    """What an open task takes up while it runs."""

    id: int
    queue: str
    needs: Mapping[str, int]
    priority: int
    host: str | None


class Machine(NamedTuple):
    """A live host. `most` is how much of each resource one task may have there."""

    name: str
    workers: int
    most: Mapping[str, int]

    def suits(self, job: Job) -> bool:
        return all(count <= self.most.get(name, 0) for name, count in job.needs.items())


class Obstacle(NamedTuple):
    """Why a task cannot end before one of `holders` has."""

    reason: str
    holders: Sequence[Job]


class Situation(NamedTuple):
    """`waiters` are the tasks of `waits`, and `queued` those of their needed tasks that have yet to start."""

    waits: Mapping[str, Wait]
    waiters: Sequence[Job]
    queued: Mapping[int, Job]
    first_with_needs: Sequence[Job]
    machines: Sequence[Machine]
    limits: Mapping[str, int]


def explain(situation: Situation, key: str) -> str | None:
    """Why the wait with this key has to fail, if it does.

    One that is only held up by a deadlock of others does not: it can go on once one of them has failed.
    """
    waits, stuck = situation.waits, {job.id: job for job in situation.waiters}
    while True:
        holding = _Holding(situation, stuck)
        obstacles = {name: found for name, wait in waits.items() if (found := holding.obstacle(wait))}
        still = {waits[name].task for name in obstacles}
        if key not in obstacles:
            return None
        if still >= stuck.keys():
            break
        stuck = {task: job for task, job in stuck.items() if task in still}
    behind = {job.id for job in obstacles[key].holders}
    while (
        more := {job.id for name, each in obstacles.items() if waits[name].task in behind for job in each.holders}
        - behind
    ):
        behind |= more
    return obstacles[key].reason if waits[key].task in behind else None


class _Holding:
    """What is left if the `stuck` tasks never end."""

    def __init__(self, situation: Situation, stuck: Mapping[int, Job]) -> None:
        self._situation = situation
        self._stuck = stuck
        self._capacity = {
            stuck[wait.task].host: wait.capacity for wait in situation.waits.values() if wait.task in stuck
        }
        self._on = {each.name: [job for job in stuck.values() if job.host == each.name] for each in situation.machines}

    def obstacle(self, wait: Wait) -> Obstacle | None:
        for task in wait.needed:
            if task in self._stuck:
                return Obstacle(f"task {task} is waiting too, and cannot end before this one", [self._stuck[task]])
            if (job := self._situation.queued.get(task)) and (found := self._limit(job) or self._everywhere(job)):
                return found._replace(reason=f"task {task} can never start: {found.reason}")
        return None

    def _limit(self, job: Job) -> Obstacle | None:
        if (limit := self._situation.limits.get(job.queue)) is None:
            return None
        holders = [each for each in self._stuck.values() if each.queue == job.queue]
        if len(holders) < limit:
            return None
        return Obstacle(f"tasks that are waiting fill queue {job.queue}, whose limit is {limit}", holders)

    def _everywhere(self, job: Job) -> Obstacle | None:
        found = []
        for machine in self._situation.machines:
            if machine.suits(job):
                if not (
                    obstacle := self._workers(machine) or self._short(job, machine) or self._reserved(job, machine)
                ):
                    return None
                found.append(obstacle)
        return Obstacle(found[0].reason, [holder for each in found for holder in each.holders]) if found else None

    def _workers(self, machine: Machine) -> Obstacle | None:
        """After a `scale`, surplus workers count against the wanted number until they leave."""
        holders = self._on[machine.name]
        if len(holders) < machine.workers:
            return None
        return Obstacle(
            "every worker runs a task that is waiting" if machine.workers else "the pool is stopping", holders
        )

    def _short(self, job: Job, machine: Machine) -> Obstacle | None:
        for name, count in job.needs.items():
            holders = [each for each in self._on[machine.name] if name in each.needs]
            if holders and sum(each.needs[name] for each in holders) + count > self._capacity[machine.name].get(
                name, 0
            ):
                return Obstacle(f"tasks that are waiting hold the resource {name}", holders)
        return None

    def _reserved(self, job: Job, machine: Machine) -> Obstacle | None:
        """A task that is short of a resource keeps those behind it from taking any, until it starts on some host."""
        for other in self._situation.first_with_needs:
            ahead = (-other.priority, other.id) < (-job.priority, job.id)
            if ahead and other.needs.keys() & job.needs.keys() and machine.suits(other) and not self._limit(other):
                short = [
                    self._workers(each) or self._short(other, each)
                    for each in self._situation.machines
                    if each.suits(other)
                ]
                if all(short) and (found := self._short(other, machine)):
                    return found._replace(reason=f"task {other.id} is ahead of it, and {found.reason}")
        return None
