"""What the caller of Python functions does with its tasks: it follows, reads and cancels them, all in bulk."""

import io
import select
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from ptaskd.config.paths import Paths
from ptaskd.model.task import ENDED, MAX_ID, State
from ptaskd.store import stored_options
from ptaskd.store.blobs import Blobs
from ptaskd.store.completion import Completion, Ended
from ptaskd.store.database import Database
from ptaskd.store.reservations import Reservations
from ptaskd.store.schema import ENDING, PRUNED_ENDING
from ptaskd.store.transaction import POOL, Row, Transaction

_ENDINGS_PER_LOOK = 2000
_CANCELS_PER_TRANSACTION = 20_000
_POLL_EVERY = 1.0
"""A wake-up can be lost, and the first release sends none."""

_COUNTER = "SELECT value FROM counters WHERE queue = ? AND name = ?"
_RUNNING = "SELECT id FROM tasks WHERE state = 'running'"
_REST_OF_ENDING = "SELECT ending, id FROM tasks WHERE state = ? AND ending = ? AND id > ? ORDER BY ending, id LIMIT ?"
_LATER_ENDINGS = "SELECT ending, id FROM tasks WHERE state = ? AND ending > ? ORDER BY ending, id LIMIT ?"
_ENDINGS = f"""
    SELECT id, state, reason, token,
           (SELECT value FROM call_values WHERE task = id AND attempt = attempts),
           coalesce((SELECT coalesce(length(stdout) + length(stderr), 1) FROM attempts AS attempt
                     WHERE task = id AND number = tasks.attempts), 0) > 0
    FROM tasks WHERE id IN {{ids}} AND {ENDING} > 0 ORDER BY id"""
_UNSTARTED = f"""SELECT id, queue, has_dependents, unmet FROM tasks
                 WHERE id IN {{ids}} AND {ENDING} = 0 AND attempts = 0 ORDER BY id"""
_KEYS = """SELECT task, keys, (SELECT state FROM tasks WHERE id = task) FROM call_keys
           WHERE task > ? ORDER BY task LIMIT 500"""


class Ending(NamedTuple):
    """How a task ended. The rest is about its latest attempt."""

    task: int
    state: str
    reason: str | None
    token: str | None
    value: bytes | None
    """None if the value is large, or if there is none. `Calls.open_value` tells which."""
    has_output: bool


class Progress(NamedTuple):
    running: list[int]
    ended: list[Ending]
    pruned: list[int]
    """The tasks that were deleted before their endings were seen."""
    more: bool
    """Whether the next look has more to tell already."""


class Calls:
    def __init__(
        self, database: Database, paths: Paths, blobs: Blobs, completion: Completion, reservations: Reservations
    ) -> None:
        self._database = database
        self._paths = paths
        self._blobs = blobs
        self._completion = completion
        self._reservations = reservations

    def watch(self) -> "Watcher":
        """Follow the tasks that end from now on."""
        return Watcher(self._database)

    def is_call(self, task: int) -> bool:
        with self._database.read() as transaction:
            return stored_options.is_call(transaction.value("SELECT options FROM tasks WHERE id = ?", task) or "")

    def endings(self, ids: Sequence[int]) -> list[Ending]:
        """Those of `ids` that have ended."""
        with self._database.read() as transaction:
            return _endings(transaction, ids)

    def open_value(self, ending: Ending) -> BinaryIO | None:
        """What the function returned or raised, of any size. None if the attempt left nothing, or it is pruned."""
        if ending.value is not None:
            return io.BytesIO(ending.value)
        if ending.token is None:
            return None
        with suppress(FileNotFoundError):
            return open(self._paths.call_result(ending.task, ending.token), "rb")
        with self._database.read() as transaction:
            size = transaction.value("SELECT size FROM blobs WHERE name = ?", ending.token)
        return None if size is None else self._blobs.open_chunks(ending.token, size)

    def successes(self) -> Iterator[tuple[int, bytes]]:
        """The id and the keys of each task that has keys and has succeeded, in order."""
        last = 0
        while True:
            with self._database.read() as transaction:
                rows = transaction.rows(_KEYS, last)
            if not rows:
                return
            yield from ((task, keys) for task, keys, state in rows if state == State.SUCCEEDED)
            last, _, _ = rows[-1]

    def cancel_unstarted(self, ids: Sequence[int]) -> list[int]:
        """Cancel those of `ids` that have had no attempt, and return them. None of those ever starts."""
        ordered, cancelled = sorted(ids), []
        for start in range(0, len(ordered), _CANCELS_PER_TRANSACTION):
            cancelled += self._cancel_unstarted(ordered[start : start + _CANCELS_PER_TRANSACTION])
        return cancelled

    def _cancel_unstarted(self, ids: Sequence[int]) -> list[int]:
        """Only a task with something `unmet` can be reserved. For the others, no host has to close its ready list.

        SQLite is not synced, since callers cancel in loops, and a power cut ends the caller too.
        """
        with self._database.write(durable=self._database.shared) as transaction:
            rows = transaction.rows_for_ids(_UNSTARTED, ids)
            if not any(unmet for *_, unmet in rows):
                return self._cancel(transaction, rows)
        with self._reservations.revoked() as transaction:
            return self._cancel(transaction, transaction.rows_for_ids(_UNSTARTED, ids))

    def _cancel(self, transaction: Transaction, rows: list[Row]) -> list[int]:
        tasks = [Ended(task, queue, has_dependents, State.CANCELLED.value) for task, queue, has_dependents, _ in rows]
        self._completion.end_queued(transaction, tasks)
        transaction.wake_worker |= bool(tasks)  # a task that waited for a resource may have held up others
        return [task.id for task in tasks]


class Watcher:
    """Reads the index of endings from where it last stopped, so a look costs as much as has changed."""

    def __init__(self, database: Database) -> None:
        self._database = database
        with database.read() as transaction:
            self._safe_to_prune = transaction.counter(POOL, "endings")
            """No task with an ending up to this one can be missed any more."""
        self._positions = {state.value: (self._safe_to_prune, MAX_ID) for state in ENDED}
        """For each state, the ending and the id of the last task that was seen."""
        self._may_have_missed = False
        """Finding the pruned tasks takes a search for each open one, so it waits until all endings are read."""

    def look(self, wanted: Collection[int]) -> Progress:
        """What has become of `wanted`, which must have every open id that was submitted before this call."""
        with self._database.read() as transaction:
            transaction.prefetch(_RUNNING)
            for name in ("endings", PRUNED_ENDING):
                transaction.prefetch(_COUNTER, POOL, name)
            pages = self._next_pages(transaction)
            running = [task for (task,) in transaction.rows(_RUNNING) if task in wanted]
            latest, latest_pruned = transaction.counter(POOL, "endings"), transaction.counter(POOL, PRUNED_ENDING)
            ended = _endings(transaction, sorted(task for page in pages.values() for _, task in page if task in wanted))
            unread = [page[-1][0] - 1 for page in pages.values() if len(page) >= _ENDINGS_PER_LOOK]
            may_have_missed = self._may_have_missed or latest_pruned > self._safe_to_prune
            pruned = _deleted(transaction, wanted) if may_have_missed and not unread else []
        self._may_have_missed = may_have_missed and bool(unread)
        self._positions |= {state: page[-1] for state, page in pages.items() if page}
        self._safe_to_prune = min(unread, default=latest)
        return Progress(running, ended, pruned, bool(unread))

    def wait(self, timeout: float | None, *descriptors: int) -> None:
        """Return when there may be something new, when one of `descriptors` is readable, or after `timeout`."""
        if (wakeups := self._database.listen_for_calls()) is None:
            return
        poller = select.poll()
        for descriptor in (wakeups, *descriptors):
            poller.register(descriptor, select.POLLIN)
        poller.poll(1000 * (_POLL_EVERY if timeout is None else max(0.0, min(timeout, _POLL_EVERY))))

    def close(self) -> None:
        self._database.stop_listening_for_calls()

    def _next_pages(self, transaction: Transaction) -> dict[str, list[tuple[int, int]]]:
        queries: dict[str, list[Row]] = {
            state: [
                (_REST_OF_ENDING, state, ending, task, _ENDINGS_PER_LOOK),
                (_LATER_ENDINGS, state, ending, _ENDINGS_PER_LOOK),
            ]
            for state, (ending, task) in self._positions.items()
        }
        for rest, later in queries.values():
            transaction.prefetch(*rest)
            transaction.prefetch(*later)
        return {
            state: (transaction.rows(*rest) + transaction.rows(*later))[:_ENDINGS_PER_LOOK]
            for state, (rest, later) in queries.items()
        }


def _endings(transaction: Transaction, ids: Sequence[int]) -> list[Ending]:
    return list(map(Ending._make, transaction.rows_for_ids(_ENDINGS, ids)))


def _deleted(transaction: Transaction, wanted: Collection[int]) -> list[int]:
    ids = sorted(wanted)
    stored = set(transaction.ids_where("TRUE", ids))
    return [task for task in ids if task not in stored]
