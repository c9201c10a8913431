"""Noticing that a file of a running pool was deleted or moved. It uses inotify, so an idle pool does not wake."""

import fcntl
import os
import select
from collections.abc import Iterable
from contextlib import suppress

from ptaskd.config.paths import Paths
from ptaskd.system import libc
from ptaskd.system.descriptors import close_all
from ptaskd.system.files import is_deleted
from ptaskd.system.flock import try_lock

_LOSES_A_FILE = libc.IN_DELETE | libc.IN_MOVED_FROM
_LOSES_ITS_NAME = libc.IN_ATTRIB | libc.IN_MOVE_SELF


class FileWatch:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._inotify: int | None = None
        self._locks: dict[str, int] = {}

    def open(self, poller: select.epoll) -> None:
        """Raises OSError if the user has no inotify instance left. The other methods still work after that."""
        self._inotify = libc.inotify_init()
        poller.register(self._inotify, select.EPOLLIN)

    def watch(self, files: Iterable[str]) -> None:
        """Tasks delete files of their own in the pool's directory, so only `files` are watched there."""
        if self._inotify is None:
            return
        paths = self._paths
        watched = dict.fromkeys(files, _LOSES_ITS_NAME) | {paths.root: libc.IN_MOVE_SELF}
        watched |= dict.fromkeys((paths.state, paths.slots, paths.spool), _LOSES_A_FILE | libc.IN_MOVE_SELF)
        for path, events in watched.items():
            with suppress(OSError):
                libc.inotify_add_watch(self._inotify, path, events)

    def take_events(self, readable: list[int]) -> bool:
        """Whether a file has been deleted or moved since the last call."""
        if self._inotify is None or self._inotify not in readable:
            return False
        os.read(self._inotify, 1 << 16)
        return True

    def lock_directories(self) -> bool:
        """Take the shared flocks that make systemd-tmpfiles spare the pool. False if another process is in the way."""
        locked = [self._lock(directory) for directory in (self._paths.root, self._paths.state)]
        return all(locked)

    def close(self) -> None:
        close_all(self._locks.values())
        if self._inotify is not None:
            os.close(self._inotify)

    def _lock(self, directory: str) -> bool:
        if directory in self._locks and is_deleted(self._locks[directory]):
            os.close(self._locks.pop(directory))
        with suppress(OSError):
            if directory not in self._locks:
                self._locks[directory] = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            return try_lock(self._locks[directory], fcntl.LOCK_SH)
        return True
