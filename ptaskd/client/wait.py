"""Waiting for tasks to end. A wait polls the store, so it needs no help from the pool."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self

from ptaskd.client.session import Session
from ptaskd.client.wait_deadlock import DeadlockDetector, OwnAttempt, own_attempt
from ptaskd.client.wait_result import PoolTracker, TaskTracker, WaitResult
from ptaskd.errors import NotRunning, StoreAway, UsageError, WaitTimeout
from ptaskd.model.task import ENDED, OPEN, Selection
from ptaskd.model.units import show_duration
from ptaskd.store.waits import Totals, Waits

Progress = Callable[[int, int], None]
"""Called now and then with how many tasks have ended during the wait, and how many are left."""

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.04
"""The store may be 0.05 seconds behind the journal, and a wait is to be at most 0.1 behind."""
_REST_AFTER_READING_ALL = 10
"""Reading every tracked task is followed by this many times as long in which a poll only looks for one open task."""
_TASKS_PER_LOOK = 32


class Waiter:
    """One wait. Use it as a context manager.

    Its result lists all the tasks. If `most_failures` is given, it lists only that many of the unsuccessful ones.
    """

    def __init__(
        self,
        session: Session,
        timeout: float | None = None,
        progress: Progress | None = None,
        most_failures: int | None = None,
    ) -> None:
        self._session = session
        self._store = session.store
        self._waits = Waits(session.store)
        self._timeout = timeout
        self._progress = progress
        self._most_failures = most_failures
        self._began = time.monotonic()
        self._read_all_at = 0.0
        self._maybe_open: list[int] = []
        self._tracker: TaskTracker | None = None
        self._deadlock: DeadlockDetector | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._deadlock:
            self._deadlock.close()

    def wait(self, selection: Selection | None) -> WaitResult:
        """With no selection, wait until no task is open, and report on all that ended since the last such wait."""
        if selection is None:
            return self._until_pool_is_empty()
        self._catch_up()
        with self._store.snapshot():
            self.track(self._session.select(selection), self._waits.totals())
        return self.until_ended()

    def track(self, ids: Sequence[int], totals: Totals) -> None:
        """Begin to wait for `ids`, none of which was pruned when `totals` were read."""
        self._tracker, self._maybe_open = TaskTracker(self._store, ids, totals), []
        own = self._refuse_own_task(ids)
        if own and self._timeout is None:  # a wait with a timeout frees its worker in the end
            self._deadlock = DeadlockDetector(self._session, own)

    def until_ended(self) -> WaitResult:
        """Returns at a moment when none of the tracked tasks is open."""
        tracker, up = self._tracker, True
        assert tracker is not None
        total = 0
        while True:
            with suppress(StoreAway), self._store.snapshot():
                self._poll(tracker, read_all=not up)
                if not tracker.open:
                    return self._result(list(tracker.states), tracker.unsuccessful(), tracker.pruned)
                if not up:
                    raise self.not_running(len(tracker.open))
            total = max(total, len(tracker.open))
            up = self.sleep(total - len(tracker.open), len(tracker.open))

    def refresh(self) -> None:
        """Read the tracked tasks again. A caller that polls in a loop of its own does this after each `sleep`."""
        if self._tracker:
            with suppress(StoreAway):
                self._poll(self._tracker, read_all=False)

    def sleep(self, done: int, left: int) -> bool:
        """Sleep until the next poll is due. Returns whether the pool is up."""
        if self._deadlock and self._tracker and self._tracker.open:
            self._deadlock.check(self._tracker.open)
        if self._progress:
            self._progress(done, left)
        pause = _poll_interval(done, left, waited=time.monotonic() - self._began)
        if (time_left := self._time_left()) is not None and time_left <= 0:
            raise self._timed_out(f"{left} task{'s are' if left > 1 else ' is'} still open")
        time.sleep(min(pause, time_left or pause))
        with suppress(StoreAway):
            return self._session.is_up()
        return True

    def not_running(self, left: int) -> NotRunning:
        tasks = "tasks" if left > 1 else "task"
        return NotRunning(f"the pool is not running, so {left} {tasks} cannot end; run 'ptaskd start'")

    def _poll(self, tracker: TaskTracker, read_all: bool) -> None:
        """One open task shows that the wait goes on, so most polls need not read the others."""
        if read_all or time.monotonic() >= self._read_all_at or not self._finds_open_task():
            began = time.monotonic()
            tracker.refresh()
            self._maybe_open = list(tracker.open)
            self._read_all_at = began + (1 + _REST_AFTER_READING_ALL) * (time.monotonic() - began)

    def _finds_open_task(self) -> bool:
        """Look from the highest id down, since those tasks tend to end last."""
        while self._maybe_open:
            if any(state in OPEN for state in self._waits.states(self._maybe_open[-_TASKS_PER_LOOK:]).values()):
                return True
            del self._maybe_open[-_TASKS_PER_LOOK:]
        return False

    def _refuse_own_task(self, ids: Sequence[int] | None) -> OwnAttempt | None:
        """Returns the attempt in which this process runs, if any. If `ids` is None, the wait is for all tasks."""
        own = own_attempt(self._waits)
        if own and (ids is None or self._store.queries.waits_for(ids, own.task)):
            raise UsageError(f"task {own.task} would wait for itself; name the other tasks, by id, --name or --queue")
        return own

    def _result(self, ended: Sequence[int], unsuccessful: Sequence[int], pruned: int) -> WaitResult:
        wanted = ended if self._most_failures is None else unsuccessful[: self._most_failures]
        return WaitResult([*self._session.tasks(wanted)], self._store.queries.causes(unsuccessful), pruned)

    def _until_pool_is_empty(self) -> WaitResult:
        """A task may write a line as its last act, so the pool is empty only if it stays so across a sync."""
        queries, stats = self._store.queries, self._store.stats
        with self._store.snapshot():
            self._refuse_own_task(None)
            tracker, counts = PoolTracker(self._store, self._session.paths.wait_mark), stats.counts()
        ended_before = sum(counts[state] for state in ENDED)
        left, empty_at, up = 0, None, True
        self._catch_up()
        while True:
            try:
                with self._store.snapshot():
                    counts, mark = stats.counts(), queries.mark()
                    left, ended = sum(counts[state] for state in OPEN), sum(counts[state] for state in ENDED)
                    if not left and empty_at == mark:
                        everything = tracker.ended() if self._most_failures is None else []
                        unsuccessful = tracker.unsuccessful()
                        result = self._result(everything, unsuccessful, tracker.count_pruned(len(unsuccessful)))
                        result = result._replace(has_expired_failure=tracker.has_expired_failure)
                        break
            except StoreAway:
                self.sleep(0, max(left, 1))
                continue
            if not left:
                empty_at = mark
                self._catch_up()
            elif not up:
                raise self.not_running(left)
            else:
                up = self.sleep(max(0, ended - ended_before), left)
        tracker.save_mark(*mark)
        return result

    def _catch_up(self) -> None:
        time_left = self._time_left()
        try:
            if not self._session.catch_up(None if time_left is None else max(time_left, 1.0)):
                self._require_empty_spools()
        except TimeoutError:
            raise self._timed_out("lines in the FIFO are not tasks yet") from None

    def _require_empty_spools(self) -> None:
        from ptaskd.intake import Intake

        intake = Intake(self._session.paths, self._session.settings)
        try:
            with self._store.transaction():
                if lines := sum(len(each.drafts) for each in intake.arrivals(self._store.enqueue.position)):
                    raise self.not_running(lines)
        finally:
            intake.lock.close()

    def _time_left(self) -> float | None:
        return None if self._timeout is None else self._began + self._timeout - time.monotonic()

    def _timed_out(self, detail: str) -> WaitTimeout:
        return WaitTimeout(f"after {show_duration(self._timeout or 0)}, {detail}; the work goes on")


def _poll_interval(done: int, left: int, waited: float) -> float:
    """A share of the time waited so far, which is larger while the end is far off."""
    share = max(0.01, min(left / done / 4, 1) if done else 0)
    return min(max(waited * share, _SHORTEST_PAUSE), _LONGEST_PAUSE)
