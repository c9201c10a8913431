"""A dispatch: the one transaction that records the journal, takes in new lines, and hands out the next tasks.

A task is handed out in one of two ways. It is *claimed* for a free worker, and is `running` from the commit on. Or it
is *reserved* for the host's ready list, from which the next free worker takes it. The more tasks a second the host gets
through, the more are reserved. With long tasks none is.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from ptaskd.config.settings import Settings
from ptaskd.ipc.scoreboard import Scoreboard, encode_entry
from ptaskd.model import reserving
from ptaskd.model.requests import Action, AttemptRequest
from ptaskd.model.task import Assignment
from ptaskd.store.attempts import Attempts
from ptaskd.store.database import Database
from ptaskd.store.lanes import Lanes, Next, note_ready
from ptaskd.store.recording import Recording, prefetch_tasks
from ptaskd.store.requests import PENDING, parse_pending
from ptaskd.store.reservations import Holding, Reservations
from ptaskd.store.schema import DELAYED
from ptaskd.store.transaction import Transaction
from ptaskd.system.process import boot_time

_NEXT_DUE = f"SELECT due_at FROM tasks WHERE {DELAYED} ORDER BY due_at LIMIT 1"
_RELEASE_DUE = f"""UPDATE tasks SET ready_at = due_at, due_at = NULL
                   WHERE id IN (SELECT id FROM tasks WHERE {DELAYED} AND due_at <= ? ORDER BY due_at LIMIT 2000)"""
_PAUSED = "SELECT name FROM queues WHERE paused = 1"
_LONGEST_RESERVED_COMMAND = 16 << 10
_REPEAT_REQUEST_AFTER = 0.5


class Request(NamedTuple):
    own_worker: int | None = None
    """The caller, if it is a worker that wants a task."""
    for_host: bool = False
    """Also see to the timers and the requests to attempts and, on a shared store, claim for the workers that wait."""
    may_start: bool = True
    may_reserve: bool = True
    ingest: Callable[[], bool] | None = None
    """Adds spooled lines inside the transaction, and returns whether more are left."""


@dataclass
class Result:
    recording: Recording
    own_claim: Assignment | None = None
    promised: dict[int, Assignment] = field(default_factory=dict)
    """The claims for other workers. The caller has to deliver them."""
    reserved: int = 0
    requests: list[AttemptRequest] = field(default_factory=list)
    """What users have asked of this host's attempts. The caller has to deliver it."""
    more_lines: bool = False
    more_ready: bool = False
    """Whether a task may be left that a free worker could start."""
    next_timer: float | None = None
    """The seconds until a delayed task is due, a queue's rate allows a start, or a request is to be repeated."""

    def changed_tasks(self) -> list[int]:
        claims = [*self.promised.values(), *filter(None, [self.own_claim])]
        return [
            *self.recording.started,
            *(end.task for end, _ in self.recording.ended),
            *(claim.id for claim in claims),
        ]


class Dispatch:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        attempts: Attempts,
        reservations: Reservations,
        scoreboard: Scoreboard,
    ) -> None:
        self._database = database
        self._settings = settings
        self._attempts = attempts
        self._lanes: Lanes = attempts.lanes
        self._reservations = reservations
        self._scoreboard = scoreboard
        self._claim_in_doubt: Assignment | None = None

    def run(self, request: Request) -> Result:
        if self._claim_in_doubt:  # the transaction seemed to fail, but may have committed a claim that nobody has run
            self._scoreboard.decline(self._claim_in_doubt.id, self._claim_in_doubt.token)
            self._claim_in_doubt = None
        with self._database.write() as transaction:
            if request.own_worker and not (request.for_host or request.ingest) and self._scoreboard.has_entries():
                # Many workers find the list empty at once, and the first to get the lock has filled it.
                return Result(self._attempts.recording(transaction), more_ready=True)
            self._prefetch(transaction, request)
            holding = self._reservations.read(transaction)
            result = Result(holding.recording)
            self._dispatch(transaction, request, holding, result)
            self._claim_in_doubt = result.own_claim
        self._claim_in_doubt = None
        return result

    def _prefetch(self, transaction: Transaction, request: Request) -> None:
        if request.for_host:
            host = self._settings.host
            for statement, *parameters in ((_NEXT_DUE,), (_PAUSED,), (PENDING, host, host)):
                transaction.prefetch(statement, *parameters)
        scoreboard = self._scoreboard
        if self._database.shared and not (scoreboard.has_entries() or reserving.list_length(*scoreboard.pace)):
            # With long tasks little changes before we have the lock, so all queries can go with the request for it.
            prefetch_tasks(transaction, scoreboard.peek())
            self._lanes.prefetch(transaction, max(1, len(self._free_workers(request, scoreboard.waiting_workers()))))

    def _dispatch(self, transaction: Transaction, request: Request, holding: Holding, result: Result) -> None:
        scoreboard, reservations, due_at = self._scoreboard, self._reservations, None
        if request.for_host:
            due_at = transaction.value(_NEXT_DUE)
            result.requests = parse_pending(transaction.rows(PENDING, self._settings.host, self._settings.host))
        paused = {name for (name,) in transaction.rows(_PAUSED)} if scoreboard.has_entries() else set()
        if reservations.is_displaced(holding):
            request = request._replace(may_start=False)
        may_reserve = reservations.may_reserve(transaction, holding)
        close = not request.may_start or (not may_reserve and scoreboard.has_entries())
        reservations.catch_up(transaction, holding, close)
        if request.ingest:
            result.more_lines = request.ingest()
        if due_at is not None:
            result.next_timer = self._release_due(transaction, due_at)

        rate, duration = scoreboard.pace
        rate = reserving.recent_rate(rate, len(holding.recording.ended), transaction.began - scoreboard.dispatched_at)
        if holding.listed and reserving.has_waited_too_long(boot_time() - holding.listed[0].made_at, duration):
            rate = 0.0
            reservations.catch_up(transaction, holding, close=True)
        elif any(entry.queue in paused for entry in holding.listed):
            reservations.catch_up(transaction, holding, close=True)

        wanted = reserving.list_length(rate, duration) if request.may_reserve and may_reserve else 0
        entries = self._hand_out(transaction, request, holding, wanted, result)
        reservations.save(transaction, holding)
        if result.requests:
            _keep_unanswered(result)

        def publish() -> None:
            scoreboard.publish(holding.generation, holding.position, entries)
            took = boot_time() - transaction.began
            scoreboard.note_dispatch(transaction.began, rate, reserving.typical_duration(duration, took))

        transaction.on_commit(publish)

    def _release_due(self, transaction: Transaction, due_at: float | None) -> float | None:
        """Make the delayed tasks that are due ready. Returns the seconds until the next one is."""
        if due_at is not None and due_at <= transaction.now:
            transaction.run(_RELEASE_DUE, transaction.now)
            note_ready(transaction)
            due_at = transaction.value(_NEXT_DUE)
        return None if due_at is None else max(0.0, due_at - transaction.now)

    def _hand_out(
        self, transaction: Transaction, request: Request, holding: Holding, wanted: int, result: Result
    ) -> bytes:
        """Claim a task for each free worker, and fill the list up to `wanted`. Returns the new entries."""
        if not (request.may_start or request.for_host):
            return b""
        workers = self._free_workers(request, holding.waiting) if request.may_start else []
        upcoming = self._upcoming(transaction, holding, workers, wanted)
        if holding.listed and upcoming and _place(upcoming[0]) < (-holding.listed[-1].priority, holding.listed[-1].id):
            self._reservations.catch_up(transaction, holding, close=True)  # a task has become ready ahead of the list
            upcoming = self._upcoming(transaction, holding, workers, wanted)
        if (wait := self._lanes.rate_wait) is not None:
            result.next_timer = min(wait, result.next_timer if result.next_timer is not None else wait)

        claims = {
            worker: self._attempts.claim(transaction, found, os.urandom(8).hex(), worker)
            for worker, found in zip([] if holding.listed else workers, upcoming, strict=False)
        }
        entries: list[bytes] = []
        # An empty list is filled only for a worker that is free now: a running task may be about to change the order.
        if holding.listed or (claims and all(claim.is_plain for claim in claims.values())):
            entries = self._reserve(
                transaction, holding, upcoming[len(claims) :][: max(0, wanted - len(holding.listed))]
            )
        result.reserved = len(entries)
        result.more_ready = bool(holding.listed or entries or upcoming[len(claims) :] or self._lanes.has_more)
        transaction.work_left = result.more_ready and request.may_start and not self._database.shared
        result.own_claim = None if request.own_worker is None else claims.pop(request.own_worker, None)
        result.promised = self._scoreboard.promise(claims) if claims else {}
        return b"".join(entries)

    def _free_workers(self, request: Request, waiting: list[int]) -> list[int]:
        own = [] if request.own_worker is None else [request.own_worker]
        others = waiting if request.for_host and self._database.shared else []
        return own + [worker for worker in others if worker != request.own_worker]

    def _upcoming(self, transaction: Transaction, holding: Holding, workers: Sequence[int], wanted: int) -> list[Next]:
        """At least the next task, which shows whether any is ready and whether the list is still in order."""
        count = wanted - len(holding.listed) if holding.listed or not workers else len(workers) + wanted
        return self._attempts.upcoming(transaction, max(count, 1) if holding.listed or workers else 1)

    def _reserve(self, transaction: Transaction, holding: Holding, upcoming: list[Next]) -> list[bytes]:
        """The list ends before the first task that must be claimed."""
        tokens, room = os.urandom(8 * len(upcoming)).hex(), self._scoreboard.room_in_list()
        entries, ids = [], []
        for number, found in enumerate(upcoming):
            entry = self._attempts.assignment(found, tokens[16 * number : 16 * number + 16], transaction.began)
            if not entry.is_plain or len(entry.command) > _LONGEST_RESERVED_COMMAND:
                break
            encoded = encode_entry(entry)
            if (room := room - len(encoded)) < 0:
                break
            entries.append(encoded)
            ids.append(entry.id)
        if ids:
            self._reservations.reserve(transaction, holding, ids)
        return entries


def _keep_unanswered(result: Result) -> None:
    """A worker misses a request that comes before it has begun the attempt, so one with no answer is repeated."""
    result.requests = [each for each in result.requests if (each.token, each.number) not in result.recording.answered]
    if any(each.action is not Action.CANCEL for each in result.requests):
        result.next_timer = min(_REPEAT_REQUEST_AFTER, inf if result.next_timer is None else result.next_timer)


def _place(found: Next) -> tuple[int, int]:
    return -found.task.priority, found.task.id
