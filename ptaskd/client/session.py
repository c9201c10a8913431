"""The operations on a pool that the commands and `Client` share. They take selections, and return task ids."""

import os
import re
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from ptaskd.client.selection import parse_one
from ptaskd.client.submission import current_environment, relative_to
from ptaskd.config.paths import REPAIR_TIMEOUT, Paths
from ptaskd.config.settings import Launch, Settings, read_settings_file
from ptaskd.errors import NotRunning, StoreError, UnknownName, UsageError
from ptaskd.ipc.slots import SUPERVISOR, Slots
from ptaskd.model.requests import Action
from ptaskd.model.status import Status
from ptaskd.model.task import OPEN, UNSUCCESSFUL, Draft, Selection, State, Task
from ptaskd.store import Store, names, stored_options
from ptaskd.store.selection import missing

_CANCEL_TIMEOUT = 10.0


class Session:
    """A pool's store, slots and settings, opened for one operation in one thread.

    If a stopped pool's settings file is invalid, a `strict` session raises. Any other uses the last valid settings.
    """

    def __init__(self, paths: Paths, strict: bool = False, repair_timeout: float = REPAIR_TIMEOUT) -> None:
        paths.wait_for_repair(repair_timeout)
        if not os.path.lexists(paths.state) and os.path.exists(paths.settings):
            paths.create()
        paths.check()
        self.paths = paths = paths.pinned()
        try:
            self.slots = Slots(paths)
            self.settings = self._current_settings(strict)
            if self.settings.store is None:  # even a reader can damage a SQLite store that another machine has open
                self.slots.refuse_other_machine()
            if self.settings.store is None and not os.path.lexists(paths.database) and self.slots.in_use():
                raise StoreError(
                    f"{paths.database} is gone while the pool runs; put it back, "
                    "or run 'ptaskd restart' to begin with no tasks"
                )
            self.store = Store(paths, self.settings)
        except BaseException:
            paths.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.store.close()
        self.paths.close()

    def is_up(self) -> bool:
        """Whether anything, on any host, could still end a task."""
        local = self.slots.holder(SUPERVISOR) is not None or self.slots.workers()
        return bool(local) or any(host.alive for host in self.store.hosts.all())

    def status(self) -> Status:
        """The pool's workers, counts and warnings. A store that cannot be read is a warning, not an error."""
        from ptaskd.client.status import read_status

        return read_status(self.paths, self.settings, self.store)

    def queue_names(self) -> list[str]:
        """The queues of the settings, and then those of the store. A name may appear twice."""
        return [*self.settings.queues, *(each.name for each in self.store.stats.queues())]

    def catch_up(self, timeout: float | None = None) -> bool:
        """Return once every line written so far is a task. Returns False if no supervisor runs."""
        from ptaskd.ipc import control

        try:
            control.ask(self.paths, {"do": "sync"}, timeout)
        except NotRunning:
            return False
        return True

    def settings_for_new_tasks(self) -> Settings:
        """If no pool runs here, the store says which queues take data, since other hosts may serve them."""
        if self.slots.holder(SUPERVISOR) is not None:
            return self.settings
        return self.settings.with_runners(self.store.hosts.runners())

    def submit(self, drafts: Sequence[Draft], environment: bytes | None = None, durable: bool = True) -> list[int]:
        """Add the tasks and return their ids, by default with this process's environment and once all are on disk."""
        self._refuse_finished_batch()
        self.require_support([draft.options for draft in drafts])
        moves_with_pool = self.settings.store is None and not (Launch.load(self.paths) or Launch()).batch
        return self.store.enqueue.submit(
            relative_to(self.paths.directory, drafts) if moves_with_pool else drafts,
            current_environment() if environment is None else environment,
            durable,
            as_last=True,
        )

    def check_submit(self, drafts: Sequence[Draft]) -> None:
        """Raise what `submit` would raise for the options of `drafts`, and add nothing."""
        self._refuse_finished_batch()
        self.require_support([draft.options for draft in drafts])
        self.store.enqueue.try_out(drafts)

    def require_support(self, each_task: Sequence[Mapping[str, Any]]) -> None:
        """Refuse options that no running pool could honour. What a stopped pool will be able to do is not known."""
        stored_options.require_support(self.store.migrations, each_task)
        if any(options.get("max_cpus") for options in each_task):
            self.store.hosts.check_cpu_limit()

    def resolve(self, selection: Selection, of_several: Sequence[State] = ()) -> Selection:
        """Check the queue and look up the names. Every selection passes through here on its way to the store."""
        self._check_queue(selection.queue, "to select a task by its id or name, leave out --queue")
        if not selection.names:
            return selection
        try:
            with self.store.snapshot() as transaction:
                return names.resolve(transaction, selection, self.store.hosts.submitter, of_several)
        except UnknownName as error:
            if error.name in self.queue_names():
                raise UnknownName(error.name, ["--queue", error.name]) from None
            raise

    def select(self, selection: Selection) -> list[int]:
        return self.store.queries.select(self.resolve(selection))

    def select_one(self, which: int | str | None) -> tuple[int, int]:
        """The task that an id means, the latest of a name, or else the pool's latest; and of how many it is one."""
        if isinstance(which, str):
            resolved = self.resolve(Selection(names=(which,)))
            ids = resolved.ids + resolved.found
            return max(ids), len(ids)
        if which is None:
            with self.store.snapshot() as transaction:
                return names.latest_task(transaction), 1
        return which, 1

    def tasks(self, ids: Iterable[int]) -> Iterator[Task]:
        return self.store.queries.tasks(sorted(set(ids)))

    def task(self, task: int) -> Task:
        if found := next(self.tasks([task]), None):
            return found
        with self.store.snapshot() as transaction:
            raise missing(transaction, task, task)

    def obstacles(self, task: Task) -> list[str]:
        """Why a queued task is not running."""
        from ptaskd.client.obstacles import read_obstacles
        from ptaskd.report.obstacles import describe_obstacle

        return [describe_obstacle(each) for each in read_obstacles(self, [task]).get(task.id, ())]

    def cancel(self, selection: Selection, dry_run: bool = False) -> list[int]:
        """If the pool is up, this returns only when the running tasks have ended."""
        from ptaskd.client.requests import cancel_running

        with suppress(TimeoutError):
            self.catch_up(_CANCEL_TIMEOUT)
        ids = self.store.changes.cancel(self.resolve(selection), dry_run)
        if not dry_run:
            self._log_change("cancelled", ids, dry_run)
            cancel_running(self)
            deadline, running = time.monotonic() + self.settings.grace + _CANCEL_TIMEOUT, ids
            while (running := self.store.queries.still_open(running)) and self.is_up() and time.monotonic() < deadline:
                time.sleep(0.01)
        return ids

    def request(
        self, selection: Selection, action: Action, argument: object = None, dry_run: bool = False
    ) -> list[int]:
        """Ask something of the running tasks of `selection`, and return once it has taken effect."""
        from ptaskd.client.requests import ask

        return ask(self, self.resolve(selection), action, argument, dry_run)

    def retry(self, selection: Selection, dry_run: bool = False, given: Mapping[str, Any] | None = None) -> list[int]:
        """The name of a sweep does not run its successes again."""
        from ptaskd.client import editing

        self._refuse_finished_batch()
        ids = editing.retry(self, self.resolve(selection, of_several=UNSUCCESSFUL), given or {}, dry_run)
        return self._log_change("retried", ids, dry_run)

    def edit(
        self,
        selection: Selection,
        given: Mapping[str, Any],
        dry_run: bool = False,
        warn: Callable[[str], object] = warnings.warn,
    ) -> list[int]:
        from ptaskd.client import editing

        return editing.edit(self, self.resolve(selection), given, dry_run, warn)

    def set_paused(self, queue: str | None, paused: bool) -> None:
        verb = "pause" if paused else "resume"
        instead = (
            f"to stop a running task for a while, use 'ptaskd suspend {queue}'"
            if paused
            else f"to continue a task, use 'ptaskd unsuspend {queue}', and to run one again, 'ptaskd retry {queue}'"
        )
        self._check_queue(queue, f"{verb} takes a queue, not a task; {instead}")
        known = [queue] if queue else self.queue_names()
        self.store.changes.set_paused(known, paused)

    def prune(self, selection: Selection, dry_run: bool = False) -> list[int]:
        from ptaskd.client.pruning import prune_tasks

        return prune_tasks(self, selection, dry_run)

    def _log_change(self, action: str, ids: list[int], dry_run: bool) -> list[int]:
        from ptaskd.client import audit

        if not dry_run:
            audit.log_tasks(self, action, ids)
        return ids

    def _refuse_finished_batch(self) -> None:
        """No pool ever starts on a batch's record, so a task that is queued there would never run."""
        if self.slots.holder(SUPERVISOR) is None and (launch := Launch.load(self.paths)) and launch.batch:
            record = self.paths.directory
            if launch.is_executor:
                raise UsageError(
                    f"{record} is the record of an Executor; "
                    "run its program again, which repeats only the calls that have not succeeded"
                )
            raise UsageError(
                f"{record} is the record of a batch; run the batch again with '--record {record} --resume'"
            )

    def _check_queue(self, name: object, advice_for_task: str) -> None:
        """A misspelt queue is an error, not an empty selection."""
        if name is None or name in self.queue_names():
            return
        if re.fullmatch(r"[0-9]+(-[0-9]+)?", str(name)) or self._names_tasks(str(name)):
            raise UsageError(f"there is no queue {name!r:.80}; {advice_for_task}")
        self.settings.queue(str(name))

    def _names_tasks(self, word: str) -> bool:
        try:
            self.select_one(parse_one(word))
        except UsageError:
            return False
        return True

    def _current_settings(self, strict: bool) -> Settings:
        """The settings that a running pool has loaded, or those that a stopped pool would start with."""
        paths, launch = self.paths, Launch.load(self.paths)
        if launch and (launch.batch or self.slots.holder(SUPERVISOR) is not None):
            return launch.settings(paths)
        last = launch or Launch()
        try:
            flags = {key: value for key, value in last.flags.items() if key not in ("handler", "call")}
            settings = last._replace(file=read_settings_file(paths), flags=flags).settings(paths)
        except UsageError:
            if strict or launch is None:
                raise
            return launch.settings(paths)
        if launch and settings.store and not (old := launch.settings(paths)).store:
            with Store(paths, old) as store:  # the pool will not start on the new store before these have ended
                if any(count for state, count in store.stats.counts().items() if state in OPEN):
                    return settings._replace(store=None)
        return settings
