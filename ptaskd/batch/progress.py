"""Looking at the store for what has changed, and passing it on to whatever prints or counts it."""

from collections.abc import Sequence

from ptaskd.batch.announcements import Announcer
from ptaskd.batch.console import Console
from ptaskd.batch.output import Printer
from ptaskd.model.task import ENDED, State, Task
from ptaskd.report import junit, text
from ptaskd.store import Store


class Watch:
    """Sees each task of this run end, once."""

    def __init__(
        self, store: Store, console: Console, printer: Printer, announce: bool, report: junit.Report | None
    ) -> None:
        self._store = store
        self._console = console
        self._printer = printer
        self._announcer = Announcer(store) if announce else None
        self._report = report
        self._mark = store.queries.mark()[1]
        self._running: list[Task] = []
        self.queued = self.open = self.succeeded = self.failed = 0
        self.failures: list[Task] = []

    @property
    def timeout(self) -> float | None:
        """How soon to look again, even without a hint."""
        return (self._printer.timeout or (0.2 if self._console.bar.shown else None)) if self.open else None

    def look(self, hinted: set[int], stopping: bool) -> list[int]:
        """Returns the tasks that have ended since the last look. Nothing is printed while the store is read.

        When the batch is `stopping`, a script's call will have no further attempt, so its output is printed too.
        """
        queries, announcer = self._store.queries, self._announcer
        self._printer.begin_round()
        with self._store.snapshot():
            ended = list(queries.tasks(queries.ended_since(self._mark, ENDED)))
            self._mark, counts = queries.mark()[1], self._store.stats.counts()
            if announcer or self.timeout:
                self._running = queries.running()
            news = announcer.news([*ended, *self._still_open(hinted | announcer.in_mid_attempt())]) if announcer else []
        self.queued, self.open = counts[State.QUEUED], counts[State.QUEUED] + counts[State.RUNNING]
        self._tally(ended)
        unprinted = {task.id: task for task in ended}
        for each in news:
            if each.latest and (stopping or each.task.finished_at):
                self._printer.show([unprinted.pop(each.task.id, each.task)])
            self._console.write("stdout", each.line, author=announcer)
        self._printer.show(list(unprinted.values()))
        self._printer.follow(self._running)
        return [task.id for task in ended]

    def draw(self, unread: int | None) -> None:
        if self._console.can_draw:
            running = ", ".join(text.clip(text.label_of(task), 30) for task in self._running[:8])
            note = (f"{self.failed:,} failed  " * bool(self.failed) + f"▸ {running}" * bool(running)).strip()
            self._console.bar.update(self.succeeded + self.failed, self.open + (unread or 0), note, unread is None)

    def close(self) -> None:
        """Account for the tasks that the batch leaves open."""
        self._printer.close()
        if self._report:
            for task in self._store.queries.lately(queued=self.open, ended=0, states=()):
                self._report.add(task, *self._printer.excerpts(task, junit.MOST_OUTPUT))

    def _still_open(self, ids: set[int]) -> list[Task]:
        others = self._store.queries.still_open(sorted(ids - {task.id for task in self._running}))
        return [*self._running, *self._store.queries.tasks(others)]

    def _tally(self, ended: Sequence[Task]) -> None:
        for task in ended:
            if task.state is State.SUCCEEDED:
                self.succeeded += 1
            else:
                self.failed += 1
                self.failures += [task] * (self.failed <= text.MOST_NAMED)
            if self._report:
                self._report.add(task, *self._printer.excerpts(task, junit.MOST_OUTPUT))
