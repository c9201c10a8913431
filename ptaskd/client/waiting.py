"""Waiting for tasks to end. It looks at the store, less and less often, so it needs nothing of the pool."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from ptaskd.client.session import Session
from ptaskd.errors import NotRunning, StoreAway, UsageError, WaitTimeout
from ptaskd.paths import write_file
from ptaskd.task import ENDED, OPEN, UNSUCCESSFUL, Selection, State
from ptaskd.units import show_duration

Progress = Callable[[int, int], None]
"""Called now and then with how many tasks have ended during the wait, and how many are left."""

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.2


class Waiter:
    def __init__(self, session: Session, timeout: float | None = None, progress: Progress | None = None) -> None:
        self._session = session
        self._store = session.store
        self._timeout = timeout
        self._progress = progress
        self._began = self._woke = time.monotonic()

    def wait(self, selection: Selection | None, only_unsuccessful: bool) -> list[int]:
        """The tasks that were waited for. Without a selection, all that ended since the last such wait."""
        if selection is None:
            return self._for_everything(UNSUCCESSFUL if only_unsuccessful else ENDED)
        self._catch_up()
        self.until_ended(ids := self._session.select(selection))
        return self._store.queries.unsuccessful(ids) if only_unsuccessful else ids

    def until_ended(self, ids: Sequence[int]) -> None:
        queries = self._store.queries
        self.refuse_own_task(ids)
        left = queries.still_open(ids)
        total = len(left)
        while left:
            up = self.pause(total - len(left), len(left))
            with suppress(StoreAway):
                if (left := queries.still_open(left)) and not up:
                    raise self.down(len(left))

    def pause(self, done: int, left: int) -> bool:
        """Sleep before the next look. Returns whether the pool was up before that look."""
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

    def refuse_own_task(self, ids: Sequence[int] | None) -> None:
        """None stands for all tasks."""
        own = os.environ.get("PTASKD_TASK_ID", "")
        if not own.isdigit() or os.environ.get("PTASKD_DIR") != self._session.paths.directory:
            return
        queries = self._store.queries
        outputs = queries.outputs([int(own)])
        inside = any(each.token == os.environ.get("PTASKD_TOKEN") and not each.attempt_ended for each in outputs)
        if inside and (ids is None or queries.waits_for(ids, int(own))):
            raise UsageError(f"task {own} would wait for itself; name the other tasks, by id, --name or --queue")

    def _for_everything(self, states: Sequence[State]) -> list[int]:
        """A task may write a line as its last act, so the pool is empty only if it stays so across a sync."""
        self.refuse_own_task(None)
        since, first, empty_at, up = self._read_mark(), None, None, True
        while True:
            with suppress(StoreAway), self._store.snapshot():
                counts, mark = self._store.figures.counts(), self._store.queries.mark()
                left, ended = sum(counts[state] for state in OPEN), sum(counts[state] for state in ENDED)
                if not left and empty_at == mark:
                    found = self._store.queries.ended_since(since, states)
                    break
            if first is None or not left:
                first, empty_at = ended if first is None else first, None if left else mark
                self._catch_up()
            elif not up:
                raise self.down(left)
            else:
                up = self.pause(max(0, ended - first), left)
        with suppress(OSError):
            write_file(self._session.paths.wait_mark, f"{mark[0]} {mark[1]}\n".encode())
        return found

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
            with self._store.turn():
                if lines := sum(len(each.drafts) for each in intake.arrivals(self._store.arrivals.position)):
                    raise self.down(lines)
        finally:
            intake.lock.close()

    def _time_left(self) -> float | None:
        return None if self._timeout is None else self._began + self._timeout - time.monotonic()

    def _out_of_time(self, detail: str) -> WaitTimeout:
        return WaitTimeout(f"after {show_duration(self._timeout or 0)}, {detail}; the work goes on")
