"""The START and END lines of a task script. They are derived from the store, so no crash can drop or repeat one."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from ptaskd.model.task import Attempt, Reason, State, Task
from ptaskd.report import text
from ptaskd.store import Store


class Announcement(NamedTuple):
    time: datetime
    is_start: bool
    message: str
    task: Task
    ends_latest_attempt: bool = False

    @property
    def line(self) -> bytes:
        return f"[{text.local(self.time)}] {self.message}\n".encode()


class Announcer:
    """Gives each attempt a START and an END, so the lines never show more running tasks than there are workers."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lines_made: dict[int, int] = {}
        """For each open task, the number of its lines so far. It is odd in the middle of an attempt."""

    def awaiting_end(self) -> set[int]:
        """The tasks whose last line was a START."""
        return {task for task, count in self._lines_made.items() if count % 2}

    def take_new(self, tasks: Iterable[Task]) -> list[Announcement]:
        """The announcements about `tasks` that no earlier call has returned.

        An END has the same time as its worker's next START, and comes before it.
        """
        new = []
        for task in tasks:
            if task.state is State.RUNNING and self._lines_made.get(task.id) == 2 * task.attempts - 1:
                continue
            announcements = list(_announce(task, self._store.queries.attempts(task)))
            new += announcements[self._lines_made.pop(task.id, 0) :]
            if task.finished_at is None:
                self._lines_made[task.id] = len(announcements)
        return sorted(new, key=lambda each: (each.time, each.is_start))


def _announce(task: Task, attempts: list[Attempt]) -> Iterator[Announcement]:
    name = text.label_of(task)
    for attempt in attempts:
        number = f" (attempt {attempt.number})" if attempt.number > 1 else ""
        start = attempt.started_at
        yield Announcement(start, True, f"START {name}{number}", task)
        if attempt.finished_at:
            end = max(attempt.finished_at, start + start.resolution)
            is_latest = attempt.number == task.attempts
            result = _describe_result(attempt, is_final=is_latest and task.state is not State.QUEUED)
            yield Announcement(end, False, f"END   {name}{result}", task, ends_latest_attempt=is_latest)


def _describe_result(attempt: Attempt, is_final: bool) -> str:
    if attempt.reason is None:
        return ""
    if attempt.reason is Reason.INTERRUPTED:
        return f" interrupted: {attempt.error}"
    if is_final:
        return f" failed: {attempt.error}"
    return f" failed: {attempt.error}; it will be retried"
