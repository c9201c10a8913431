"""The foreground's event loop: it feeds the store from the source, follows progress, and decides when to stop."""

import os
import select
import time
from collections.abc import Iterable, Sequence

from ptaskd.batch.console import Console
from ptaskd.batch.processes import BatchProcesses
from ptaskd.batch.progress import Progress
from ptaskd.batch.record import Record
from ptaskd.batch.resume import ResumeFilter, reject_after_by_id
from ptaskd.batch.source import Source
from ptaskd.batch.supervisor import Shutdown, SupervisorProcess
from ptaskd.model.task import Draft
from ptaskd.store import Store
from ptaskd.system.descriptors import is_readable

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.025, 0.15
"""The pause between two refreshes. One refresh for many tasks costs much less than one for each."""
_PAUSE_PER_REFRESH = 20
"""Within those bounds, the pause is this many times as long as the last refresh took."""

_TIME_TO_DIE = 1.0
"""A killed process closes its pipes a moment before its pidfd turns readable."""

_STDOUT = 1


class Foreground:
    def __init__(
        self,
        record: Record,
        store: Store,
        console: Console,
        supervisor: SupervisorProcess,
        processes: BatchProcesses,
        progress: Progress,
        resume: ResumeFilter,
        fail_fast_now: bool,
    ) -> None:
        self._record = record
        self._store = store
        self._console = console
        self._supervisor = supervisor
        self._processes = processes
        self._progress = progress
        self._resume = resume
        self._shutdown_after_failure = Shutdown.STOP if fail_fast_now else Shutdown.DRAIN
        self._has_earlier_tasks = bool(store.queries.last_id())
        self._refreshed_at = 0.0
        self._pause = _SHORTEST_PAUSE
        self._store_changed = False
        self.shutdown: Shutdown | None = None
        """What the supervisor was last asked for."""
        self.signals: list[int] = []
        """The signals that have interrupted the batch."""
        self.stdout_closed = False
        self.supervisor_died = False

    def run(self, source: Source) -> None:
        """Returns when no task runs any more."""
        supervisor = self._supervisor
        while not supervisor.stopped:
            inputs = source.descriptors(self._progress.queued)
            readable = self._wait(source, inputs)
            self._store_changed |= supervisor.hint_pipe in readable
            self.stdout_closed |= _STDOUT in readable
            if supervisor.pidfd in readable:
                self._handle_supervisor_death(source)
            source.read(readable, self._enqueue)
            ended = self._refresh() if self._seconds_to_refresh() == 0 else []
            self._console.flush()
            if self.shutdown is None and not self.supervisor_died and (shutdown := self._choose_shutdown(source)):
                self.shut_down(shutdown)
            if self.shutdown is not None:
                source.stop()
            source.any_task_failed = bool(self._progress.failed)
            source.tasks_ended(ended)
            if self._console.can_draw and not any(map(os.isatty, inputs)):  # the bar would cover what is being typed
                self._progress.draw(source.estimate_unread())
        if self.shutdown is None and not self.supervisor_died and is_readable(supervisor.pidfd, _TIME_TO_DIE):
            self._handle_supervisor_death(source)

    def shut_down(self, shutdown: Shutdown) -> None:
        self.shutdown = shutdown
        self._supervisor.shut_down(shutdown)

    def interrupt(self, signal_number: int) -> None:
        """Handle Ctrl-C, TERM or a hangup. The first signal gives tasks their grace, and a second does not."""
        self.shut_down(Shutdown.KILL if self.signals else Shutdown.STOP)
        self.signals.append(signal_number)
        self._console.unblock()
        if self.supervisor_died:
            self._processes.kill()

    def _choose_shutdown(self, source: Source) -> Shutdown | None:
        if source.done and not self._progress.open:
            return Shutdown.FINISH
        if self._console.write_error or self.stdout_closed:
            return Shutdown.STOP
        if self._is_paused_by_failure():
            return self._shutdown_after_failure
        return None

    def _is_paused_by_failure(self) -> bool:
        """The store applies fail-fast by pausing the queue. A user's own `pause` must not end the batch."""
        return bool(self._record.settings.fail_fast and self._progress.failed and self._store.stats.paused())

    def _handle_supervisor_death(self, source: Source) -> None:
        """Kill the tasks, since nothing else would end them. A task script gets TERM, so that its EXIT trap runs."""
        self.supervisor_died = True
        source.stop()
        source.terminate()
        self._processes.kill(spared_groups=source.process_groups)

    def _wait(self, source: Source, inputs: Iterable[int]) -> set[int]:
        poller = select.poll()
        for descriptor in inputs:
            poller.register(descriptor, select.POLLIN)
        if not self._store_changed:
            poller.register(self._supervisor.hint_pipe, select.POLLIN)
        if not self.supervisor_died:
            poller.register(self._supervisor.pidfd, select.POLLIN)
        if not self.stdout_closed:
            poller.register(_STDOUT, 0)  # a pipe reports the loss of its last reader, even with nothing to print
        timeouts = [seconds * 1000 for seconds in (source.timeout, self._seconds_to_refresh()) if seconds is not None]
        return {descriptor for descriptor, _ in poller.poll(min(timeouts, default=None))}

    def _refresh(self) -> list[int]:
        """Returns the ids of the tasks that have ended since the last refresh."""
        self._refreshed_at, self._store_changed = time.monotonic(), False
        self._record.check_store()
        ended = self._progress.refresh(self._supervisor.read_hints(), stopping=self.shutdown is not None)
        duration = time.monotonic() - self._refreshed_at
        self._pause = min(max(_PAUSE_PER_REFRESH * duration, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        return ended

    def _seconds_to_refresh(self) -> float | None:
        interval = self._pause if self._store_changed else self._progress.interval
        if interval is None:
            return None
        return max(0.0, self._refreshed_at + interval - time.monotonic())

    def _enqueue(self, drafts: list[Draft]) -> Sequence[int]:
        store = self._store
        drafts = self._resume.remaining(drafts)
        if self._has_earlier_tasks:
            drafts = [reject_after_by_id(draft) for draft in drafts]
        with store.transaction():
            first = store.queries.last_id() + 1
            store.enqueue.ingest("batch", 0, drafts)
            ids = range(first, store.queries.last_id() + 1)
        self._progress.queued += len(ids)
        self._progress.open += len(ids)
        self._store_changed = True
        return ids
