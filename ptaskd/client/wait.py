"""Waiting for tasks to end. It looks at the store, less and less often, so it needs nothing of the pool."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self

from ptaskd.client.nested_wait import NestedWait, own_attempt
from ptaskd.client.session import Session
from ptaskd.client.tracking import Tracker, Verdict
from ptaskd.errors import NotRunning, StoreAway, UsageError, WaitTimeout
from ptaskd.model.task import ENDED, OPEN, UNSUCCESSFUL, Selection
from ptaskd.model.units import show_duration
from ptaskd.store.waits import Totals, Waits
from ptaskd.system.files import write_file

Progress = Callable[[int, int], None]
"""Called now and then with how many tasks have ended during the wait, and how many are left."""

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.2


class Waiter:
    """A context manager. Its verdict has the first `most_failures` unsuccessful tasks, or with None all tasks."""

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
        self._began = self._woke = time.monotonic()
        self._tracker: Tracker | None = None
        self._nested: NestedWait | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._nested:
            self._nested.close()

    def wait(self, selection: Selection | None) -> Verdict:
        """Without a selection, it answers for all that ended since the last such wait."""
        if selection is None:
            return self._for_everything()
        self._catch_up()
        with self._store.snapshot():
            self.track(self._session.select(selection), self._waits.totals())
        return self.until_ended()

    def track(self, ids: Sequence[int], totals: Totals) -> None:
        """Begin to wait for `ids`, none of which was pruned when `totals` were read."""
        self._tracker = Tracker(self._store, ids, totals)
        own = self._refuse_own_task(ids)
        if own and self._timeout is None:  # a wait that gives up in the end frees its worker
            self._nested = NestedWait(self._session, *own)

    def until_ended(self) -> Verdict:
        """Returns at a moment when none of the tracked tasks is open."""
        tracker, up = self._tracker, True
        assert tracker is not None
        total = 0
        while True:
            with suppress(StoreAway), self._store.snapshot():
                tracker.look()
                if not tracker.open:
                    return self._verdict(list(tracker.states), tracker.unsuccessful(), tracker.pruned)
                if not up:
                    raise self.down(len(tracker.open))
            total = max(total, len(tracker.open))
            up = self.pause(total - len(tracker.open), len(tracker.open))

    def look(self) -> None:
        """For one who follows the tracked tasks one by one, between two pauses."""
        if self._tracker:
            with suppress(StoreAway):
                self._tracker.look()

    def pause(self, done: int, left: int) -> bool:
        """Sleep before the next look. Returns whether the pool was up before that look."""
        if self._nested and self._tracker and self._tracker.open:
            self._nested.check(self._tracker.open)
        if self._progress:
            self._progress(done, left)
        now = time.monotonic()
        share = max(0.01, min(left / done / 4, 1) if done else 0)  # of the time so far; more while the end is far off
        pause = min(max((now - self._began) * share, _SHORTEST_PAUSE), _LONGEST_PAUSE) + min(4 * (now - self._woke), 2)
        if (time_left := self._time_left()) is not None and time_left <= 0:
            raise self._out_of_time(f"{left} task{'s are' if left > 1 else ' is'} still open")
        time.sleep(min(pause, time_left or pause))
        self._woke = time.monotonic()
        with suppress(StoreAway):
            return self._session.is_up()
        return True

    def down(self, left: int) -> NotRunning:
        return NotRunning(f"the pool is not running, so {left} task{'s' * (left > 1)} cannot end; run 'ptaskd start'")

    def _refuse_own_task(self, ids: Sequence[int] | None) -> tuple[int, str] | None:
        """None stands for all tasks. Returns the task and token of the attempt in which this process runs, if any."""
        own = own_attempt(self._waits)
        if own and (ids is None or self._store.queries.waits_for(ids, own[0])):
            raise UsageError(f"task {own[0]} would wait for itself; name the other tasks, by id, --name or --queue")
        return own

    def _verdict(self, ended: Sequence[int], unsuccessful: Sequence[int], pruned: int) -> Verdict:
        wanted = ended if self._most_failures is None else unsuccessful[: self._most_failures]
        return Verdict([*self._session.tasks(wanted)], len(unsuccessful), pruned)

    def _for_everything(self) -> Verdict:
        """A task may write a line as its last act, so the pool is empty only if it stays so across a sync."""
        queries, figures = self._store.queries, self._store.stats
        with self._store.snapshot():
            self._refuse_own_task(None)
            since, before, counts = self._read_mark(), self._waits.totals(), figures.counts()
            failed_before = len(queries.ended_since(since, UNSUCCESSFUL))
        first = ended = sum(counts[state] for state in ENDED)
        left, empty_at, up = 0, None, True
        self._catch_up()
        while True:
            try:
                with self._store.snapshot():
                    counts, mark = figures.counts(), queries.mark()
                    left, ended = sum(counts[state] for state in OPEN), sum(counts[state] for state in ENDED)
                    if not left and empty_at == mark:
                        verdict = self._verdict_since(since, before, failed_before)
                        break
            except StoreAway:
                self.pause(0, max(left, 1))
                continue
            if not left:
                empty_at = mark
                self._catch_up()
            elif not up:
                raise self.down(left)
            else:
                up = self.pause(max(0, ended - first), left)
        with suppress(OSError):
            write_file(self._session.paths.wait_mark, f"{mark[0]} {mark[1]}\n".encode())
        return verdict

    def _verdict_since(self, mark: int, before: Totals, failed_before: int) -> Verdict:
        """A failure that is missing was retried or pruned. The totals say how many can have been pruned."""
        queries, totals = self._store.queries, self._waits.totals()
        unsuccessful = queries.ended_since(mark, UNSUCCESSFUL)
        missing = failed_before + totals.failures - before.failures - len(unsuccessful)
        pruned = max(0, min(missing, totals.pruned_failures - before.pruned_failures))
        return self._verdict(
            queries.ended_since(mark, ENDED) if self._most_failures is None else [], unsuccessful, pruned
        )

    def _read_mark(self) -> int:
        identity = self._store.queries.mark()[0]
        with suppress(OSError, ValueError), open(self._session.paths.wait_mark) as file:
            store, number = file.read().split()
            return int(number) if store == identity else 0
        return 0

    def _catch_up(self) -> None:
        time_left = self._time_left()
        try:
            if not self._session.catch_up(None if time_left is None else max(time_left, 1.0)):
                self._require_empty_spools()
        except TimeoutError:
            raise self._out_of_time("lines in the FIFO are not tasks yet") from None
        self._woke = time.monotonic()

    def _require_empty_spools(self) -> None:
        from ptaskd.intake import Intake

        intake = Intake(self._session.paths, self._session.settings)
        try:
            with self._store.transaction():
                if lines := sum(len(each.drafts) for each in intake.arrivals(self._store.enqueue.position)):
                    raise self.down(lines)
        finally:
            intake.lock.close()

    def _time_left(self) -> float | None:
        return None if self._timeout is None else self._began + self._timeout - time.monotonic()

    def _out_of_time(self, detail: str) -> WaitTimeout:
        return WaitTimeout(f"after {show_duration(self._timeout or 0)}, {detail}; the work goes on")
