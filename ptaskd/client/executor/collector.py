"""The futures whose tasks are open. It reads what has changed in the store, in bulk, and passes that on to them."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from ptaskd.client.executor import outcomes
from ptaskd.client.executor.connection import Connection
from ptaskd.client.executor.future import TaskFuture
from ptaskd.store.calls import Ending


class Collector:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.futures: dict[int, TaskFuture[Any]] = {}
        self.initializer_error: BaseException | None = None
        self._ended: deque[Ending] = deque()
        """The store tells of an ending once, so it stays here if the store goes away before its value is read."""

    def adopt(self, future: TaskFuture[Any]) -> None:
        """Follow a task that was submitted elsewhere, and may have ended since."""
        session, task = self._connection.session, future.task_id
        self._connection.watch()
        with session.store.snapshot():
            endings, exists = session.store.calls.endings([task]), any(session.tasks([task]))
        if exists:
            self.futures[task] = future
            self._ended += endings
        else:
            future.set_exception(outcomes.pruned(task))

    def collect(self) -> bool:
        """Returns whether there is more to collect at once."""
        watcher = self._connection.watch()
        with self._connection.session.store.snapshot():
            self._connection.check_same_store()
            progress = watcher.look(self.futures)
            self._ended += progress.ended
            for task in progress.pruned:
                self.futures.pop(task).set_exception(outcomes.pruned(task))
        if private := self._connection.private:
            private.forward_output()  # what a call has printed comes before its result
        for task in progress.running:
            self.futures[task]._mark_running()
        resolved = []
        while self._ended:
            self._resolve(self._ended[0])
            resolved.append(self._ended.popleft().task)
        self._release(resolved)
        return progress.more

    def withdraw(self, futures: Iterable[TaskFuture[Any]]) -> None:
        """Cancel the tasks that have not started. The others have, even those that now wait for a retry."""
        tasks = {task for future in futures if (task := future._task) is not None and task in self.futures}
        if not tasks:
            return
        self._connection.check_same_store()
        cancelled = self._connection.session.store.calls.cancel_unstarted(list(tasks))
        for task in cancelled:
            self.futures.pop(task)._is_withdrawn = True
        for task in tasks.difference(cancelled):
            self.futures[task]._mark_running()
        self._release(cancelled)

    def _resolve(self, ending: Ending) -> None:
        if ending.task not in self.futures:
            return
        outcome = outcomes.read_outcome(self._connection.session, ending)
        if isinstance(outcome, BaseException):
            self._note_failure(outcome)
        self.futures.pop(ending.task)._set_outcome(outcome)

    def _note_failure(self, error: BaseException) -> None:
        from ptaskd.client.executor.broken import InitializerFailed

        if isinstance(error, InitializerFailed):
            self.initializer_error = error

    def _release(self, tasks: list[int]) -> None:
        if tasks and (private := self._connection.private):
            private.release(tasks)
