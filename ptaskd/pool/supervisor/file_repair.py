"""Putting back the files of a running pool that were deleted, and following its directory when that moves."""

import os
import select
import time
from collections.abc import Callable
from functools import partial

from ptaskd.intake import Intake
from ptaskd.ipc import machine
from ptaskd.ipc.log import ERROR, WARNING
from ptaskd.ipc.slots import SUPERVISOR, Slots
from ptaskd.ipc.wakeup import WakeupPipe
from ptaskd.pool.pool import Pool
from ptaskd.pool.supervisor.file_watch import FileWatch
from ptaskd.pool.supervisor.worker_table import LEAVE, WorkerTable

_QUIET_PERIOD = 0.2
"""How long a repair waits after the last deletion. An `rm -r` would fail if it found new files behind it."""
_RETRY_AFTER = 1.0

_Restore = Callable[[], object]


class FileRepair:
    def __init__(
        self, pool: Pool, slots: Slots, intake: Intake, workers: WorkerTable, poller: select.epoll, wakeup: WakeupPipe
    ) -> None:
        self._pool = pool
        self._slots = slots
        self._intake = intake
        self._workers = workers
        self._poller = poller
        self._wakeup = wakeup
        self._watch = FileWatch(pool.paths)
        self._added: dict[str, _Restore] = {}
        self._reported_missing: set[str] = set()
        self._directory = pool.paths.directory
        self.due_at: float | None = None
        """The monotonic time at which `repair_if_due` next has work."""

    def add(self, path: str, restore: _Restore) -> None:
        """Call `restore` whenever `path` is missing. This is for files that only a daemon or a batch has."""
        self._added[path] = restore

    def start(self) -> None:
        try:
            self._watch.open(self._poller)
        except OSError as error:
            self._pool.log.write(
                f"deleted files of the pool will not be put back ({error.strerror}); "
                "raise fs.inotify.max_user_instances, and reload",
                WARNING,
            )
        self._watch_files()

    def schedule(self, readable: list[int]) -> bool:
        """If a file has been deleted or moved, make a repair due soon and return True."""
        if not self._watch.take_events(readable):
            return False
        self.due_at = time.monotonic() + _QUIET_PERIOD
        return True

    def repair_if_due(self) -> bool:
        """False if the pool's whole directory was deleted, so that the pool cannot go on."""
        if self.due_at is None or time.monotonic() < self.due_at:
            return True
        if self._pool.paths.is_deleted():
            self._pool.log.write(f"{self._directory} was deleted, with the pool's tasks; the pool stops", ERROR)
            self.due_at = None
            return False
        self.due_at = time.monotonic() + _RETRY_AFTER  # this stands if the repair fails
        self._follow_move()
        self._restore_missing_files()
        return True

    def is_displaced(self) -> bool:
        """Whether another pool has made its own slot 0 in place of ours, so that the files are now that pool's."""
        if (held := self._slots.held.get(SUPERVISOR)) is None:
            return False
        try:
            return not os.path.samestat(os.fstat(held), os.lstat(self._slots.path(SUPERVISOR)))
        except OSError:
            return False

    def close(self) -> None:
        self._watch.close()

    def _files(self) -> dict[str, _Restore | None]:
        """Each file, with the function that makes it again, or None if it can only be reported missing.

        The slots come first, because other repairs give orders through them.
        """
        paths, slots = self._pool.paths, self._slots
        files: dict[str, _Restore | None] = {
            slots.path(SUPERVISOR): partial(slots.restore, SUPERVISOR),
            **{slots.path(index): partial(self._workers.restore_slot, index) for index in self._workers.live},
            **self._added,
            paths.supervisor_wakeup: self._restore_supervisor_wakeup,
            paths.worker_wakeup: self._restore_worker_wakeup,
            machine.record_path(paths): partial(machine.record_machine, paths),
            **self._intake.files(),
        }
        if self._pool.settings.store is None:
            files[paths.database] = None
        return files

    def _follow_move(self) -> None:
        if self._directory != self._pool.paths.directory:
            self._directory = self._pool.paths.directory
            self._pool.log.write(f"the pool's directory has moved to {self._directory}; the pool goes on there")
            self._workers.order(LEAVE)

    def _restore_missing_files(self) -> None:
        paths, log = self._pool.paths, self._pool.log
        if not all(map(os.path.isdir, paths.subdirectories)):
            paths.create()
        log.close()  # it may have been deleted too
        self._watch_files()  # before we look, so that no deletion falls between the look and the watch
        missing = {path: restore for path, restore in self._files().items() if not os.path.lexists(path)}
        for path, restore in missing.items():
            if restore:
                restore()
            if os.path.lexists(path):
                message = f"{path} was deleted or moved, and is made anew"
                if os.path.dirname(path) == paths.spool:
                    message += "; lines that were in it and were not tasks yet may be lost"
                log.write(message, WARNING)
            elif path not in self._reported_missing:
                log.write(f"{path} is missing; put it back, or run 'ptaskd restart'", ERROR)
        self._reported_missing = {path for path in missing if not os.path.lexists(path)}
        self._watch_files()

    def _watch_files(self) -> None:
        self._watch.watch(self._files())
        self.due_at = None if self._watch.lock_directories() else time.monotonic() + _RETRY_AFTER

    def _restore_supervisor_wakeup(self) -> None:
        self._poller.unregister(self._wakeup)
        self._wakeup.close()
        self._wakeup.install()
        self._poller.register(self._wakeup, select.EPOLLIN)

    def _restore_worker_wakeup(self) -> None:
        """Every worker still listens to the deleted pipe, so each is replaced when its task has ended."""
        WakeupPipe(self._pool.paths.worker_wakeup).install()
        self._workers.order(LEAVE)
