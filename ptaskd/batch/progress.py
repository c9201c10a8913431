"""Reading from the store what has changed, and passing that on to the output, the counts, the bar and the report."""

from collections import Counter
from collections.abc import Sequence

from ptaskd.batch.announcements import Announcement, Announcer
from ptaskd.batch.console import Console
from ptaskd.batch.output import Printer
from ptaskd.model.task import ENDED, State, Task
from ptaskd.report import junit, text
from ptaskd.store import Store

_BAR_INTERVAL = 0.2
_MOST_TASKS_ON_BAR = 8
_LABEL_WIDTH = 30


class Progress:
    """Sees the end of each task of this run exactly once."""

    def __init__(
        self, store: Store, console: Console, printer: Printer, announce: bool, report: junit.Report | None
    ) -> None:
        self._store = store
        self._console = console
        self._printer = printer
        self._announcer = Announcer(store) if announce else None
        self._report = report
        _, self._last_ending = store.queries.mark()
        self._running: list[Task] = []
        self.queued = self.open = self.succeeded = self.failed = 0
        self.failures: list[Task] = []
        self.causes = Counter[str]()

    @property
    def interval(self) -> float | None:
        """How soon a refresh is due even without a hint. None means never."""
        if not self.open:
            return None
        if self._printer.interval:
            return self._printer.interval
        return _BAR_INTERVAL if self._console.bar.shown else None

    def refresh(self, hinted: set[int], stopping: bool) -> list[int]:
        """Print what has happened since the last refresh, and return the ids of the tasks that have ended.

        Printing can block, so it waits until the snapshot of the store is closed.
        """
        queries = self._store.queries
        self._printer.begin_round()
        with self._store.snapshot():
            ended = list(queries.tasks(queries.ended_since(self._last_ending, ENDED)))
            _, self._last_ending = queries.mark()
            counts = self._store.stats.counts()
            if self._announcer or self.interval:
                self._running = queries.running()
            announcements = self._find_announcements(ended, hinted)
        self.queued = counts[State.QUEUED]
        self.open = counts[State.QUEUED] + counts[State.RUNNING]
        self._count(ended)
        self._print(ended, announcements, stopping)
        return [task.id for task in ended]

    def draw(self, unread: int | None) -> None:
        notes = []
        if self.failed:
            notes.append(f"{self.failed:,} failed")
        if shown := self._running[:_MOST_TASKS_ON_BAR]:
            notes.append("▸ " + ", ".join(text.clip(text.label_of(task), _LABEL_WIDTH) for task in shown))
        remaining = self.open + (unread or 0)
        self._console.bar.update(self.succeeded + self.failed, remaining, "  ".join(notes), unread is None)

    def close(self) -> None:
        """Print the output that was held back, and add the tasks that stay open to the report."""
        self._printer.close()
        if self._report:
            for task in self._store.queries.next_and_latest(queued=self.open, ended=0, states=()):
                self._report.add(task, *self._printer.excerpts(task, junit.MOST_OUTPUT))

    def _find_announcements(self, ended: list[Task], hinted: set[int]) -> list[Announcement]:
        if self._announcer is None:
            return []
        queries = self._store.queries
        changed = (hinted | self._announcer.awaiting_end()) - {task.id for task in self._running}
        requeued = queries.tasks(queries.still_open(sorted(changed)))
        return self._announcer.take_new([*ended, *self._running, *requeued])

    def _print(self, ended: list[Task], announcements: list[Announcement], stopping: bool) -> None:
        """A task's output comes just before its last END line. In a stopping batch, no attempt has a successor."""
        unprinted = {task.id: task for task in ended}
        for announcement in announcements:
            task = announcement.task
            if announcement.ends_latest_attempt and (stopping or task.finished_at):
                self._printer.print_ended([unprinted.pop(task.id, task)])
            self._console.write("stdout", announcement.line, author=self._announcer)
        self._printer.print_ended(list(unprinted.values()))
        self._printer.print_running(self._running)

    def _count(self, ended: Sequence[Task]) -> None:
        for task in ended:
            if task.state is State.SUCCEEDED:
                self.succeeded += 1
            else:
                self.failed += 1
                self.causes[text.cause_of(task)] += 1
                if len(self.failures) < text.MOST_NAMED:
                    self.failures.append(task)
            if self._report:
                self._report.add(task, *self._printer.excerpts(task, junit.MOST_OUTPUT))
