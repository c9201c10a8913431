"""The START and END lines of a task script. They follow from the store, so no death can drop or double one."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from ptaskd.model.task import Attempt, Reason, State, Task
from ptaskd.report import text
from ptaskd.store import Store


class Announcement(NamedTuple):
    """In sorted order an END comes before its worker's next START, which has the same time."""

    time: datetime
    starts: bool
    line: bytes
    task: Task
    latest: bool
    """It is the END of the task's latest attempt."""


class Announcer:
    """Each attempt has a START and an END, so the lines never show more at once than there are workers."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._made: dict[int, int] = {}

    def in_mid_attempt(self) -> set[int]:
        return {task for task, count in self._made.items() if count % 2}

    def news(self, tasks: Iterable[Task]) -> list[Announcement]:
        """What has not been said yet about `tasks`."""
        found = []
        for task in tasks:
            if task.state is State.RUNNING and self._made.get(task.id) == 2 * task.attempts - 1:
                continue
            lines = list(_announcements(task, self._store.queries.attempts(task)))
            found += lines[self._made.pop(task.id, 0) :]
            if task.finished_at is None:
                self._made[task.id] = len(lines)
        return sorted(found, key=lambda each: each[:2])


def _announcements(task: Task, attempts: list[Attempt]) -> Iterator[Announcement]:
    name = text.label_of(task)
    for attempt in attempts:
        again = f" (attempt {attempt.number})" if attempt.number > 1 else ""
        start = attempt.started_at
        yield Announcement(start, True, _line(start, f"START {name}{again}"), task, False)
        if attempt.finished_at:
            end = max(attempt.finished_at, start + start.resolution)
            latest = attempt.number == task.attempts
            verdict = _verdict(attempt, last=latest and task.state is not State.QUEUED)
            yield Announcement(end, False, _line(end, f"END   {name}{verdict}"), task, latest)


def _verdict(attempt: Attempt, last: bool) -> str:
    if attempt.reason is None:
        return ""
    if attempt.reason is Reason.INTERRUPTED:
        return f" interrupted: {attempt.error}"
    return f" failed: {attempt.error}{'' if last else '; it will be retried'}"


def _line(time: datetime, words: str) -> bytes:
    return f"[{text.local(time)}] {words}\n".encode()
