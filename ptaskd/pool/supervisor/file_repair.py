"""Files that are deleted or moved under a live pool: noticing it, and putting back what can be.

The kernel tells of each deletion, so an idle pool still does not wake.
"""

import fcntl
import os
import select
import time
from collections.abc import Callable
from contextlib import suppress

from ptaskd.config.paths import Paths
from ptaskd.ipc.log import ERROR, WARNING, Log
from ptaskd.system import libc
from ptaskd.system.files import is_deleted
from ptaskd.system.flock import try_lock

_QUIET = 0.2
"""How long deletions must have ceased. An `rm -r` that found new files behind it would fail."""
_RETRY_AFTER = 1.0
_LOSES_A_FILE = libc.IN_DELETE | libc.IN_MOVED_FROM
_LOSES_ITS_NAME = libc.IN_ATTRIB | libc.IN_MOVE_SELF


class Repairs:
    """It also holds a shared flock on the pool's directory, which makes systemd-tmpfiles spare all of it."""

    def __init__(self, paths: Paths, log: Log, poller: select.epoll) -> None:
        self._paths = paths
        self._log = log
        self._poller = poller
        self._restorers: dict[str, Callable[[], object] | None] = {}
        self._missing: set[str] = set()
        self._events: int | None = None
        self._locks: dict[str, int] = {}
        self._location = paths.directory
        self.due_at: float | None = None
        self.on_move: Callable[[], None] = lambda: None
        self.on_loss: Callable[[], None] = lambda: None
        """Called once the pool's directory itself is gone."""

    def keep(self, path: str, restore: Callable[[], object] | None) -> None:
        """Call `restore` whenever `path` is missing. With None, it is only reported."""
        self._restorers[path] = restore

    def start(self) -> None:
        try:
            self._events = libc.inotify_init()
            self._poller.register(self._events, select.EPOLLIN)
        except OSError as error:
            self._log.write(
                f"deleted files of the pool will not be put back ({error.strerror}); "
                "raise fs.inotify.max_user_instances, and reload",
                WARNING,
            )
        self._watch()

    def notice(self, readable: list[int]) -> bool:
        """Whether a file has been deleted or moved. If so, `tend` is soon due."""
        if self._events is None or self._events not in readable:
            return False
        os.read(self._events, 1 << 16)
        self.due_at = time.monotonic() + _QUIET
        return True

    def tend(self) -> None:
        if self.due_at is not None and time.monotonic() >= self.due_at:
            self.due_at = time.monotonic() + _RETRY_AFTER
            if self._paths.is_deleted():
                self._log.write(f"{self._location} was deleted, with the pool's tasks; the pool stops", ERROR)
                self.due_at = None
                self.on_loss()
            else:
                self._restore()

    def close(self) -> None:
        for descriptor in (*self._locks.values(), self._events):
            if descriptor is not None:
                os.close(descriptor)

    def _restore(self) -> None:
        paths = self._paths
        if self._location != paths.directory:
            self._location = paths.directory
            self._log.write(f"the pool's directory has moved to {self._location}; the pool goes on there")
            self.on_move()
        if not all(map(os.path.isdir, paths.subdirectories)):
            paths.create()
        self._watch()  # first, so that no deletion falls between the look and the watch
        missing = [path for path in self._restorers if not os.path.lexists(path)]
        missing.sort(key=lambda path: not path.startswith(paths.slots))  # other repairs give orders through these
        for path in missing:
            if restore := self._restorers[path]:
                restore()
            if os.path.lexists(path):
                self._log.write(f"{path} was deleted or moved, and is made anew", WARNING)
            elif path not in self._missing:
                self._log.write(f"{path} is missing; put it back, or run 'ptaskd restart'", ERROR)
        self._missing = {path for path in missing if not os.path.lexists(path)}
        self._watch()

    def _watch(self) -> None:
        """Tasks delete files of their own in the pool's directory, so there only our own files are watched."""
        paths = self._paths
        watched = dict.fromkeys(self._restorers, _LOSES_ITS_NAME) | {paths.root: libc.IN_MOVE_SELF}
        watched |= dict.fromkeys((paths.state, paths.slots, paths.spool), _LOSES_A_FILE | libc.IN_MOVE_SELF)
        if self._events is not None:
            for path, events in watched.items():
                with suppress(OSError):
                    libc.inotify_add_watch(self._events, path, events)
        locked = [self._lock(directory) for directory in (paths.root, paths.state)]
        self.due_at = None if all(locked) else time.monotonic() + _RETRY_AFTER

    def _lock(self, directory: str) -> bool:
        """False if another process has locked it for itself."""
        if directory in self._locks and is_deleted(self._locks[directory]):
            os.close(self._locks.pop(directory))
        with suppress(OSError):
            if directory not in self._locks:
                self._locks[directory] = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            return try_lock(self._locks[directory], fcntl.LOCK_SH)
        return True
