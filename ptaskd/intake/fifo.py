"""A queue's FIFO on disk: two inodes, of which the public path names one at a time.

A FIFO is never deleted, because a writer that is blocked in `open` on it would stay there for ever.
A stop swaps the public path to the other inode, where new writers wait; a start reads both.
"""

import fcntl
import grp
import os
import shlex
import stat
from contextlib import suppress

from ptaskd.config import Queue
from ptaskd.errors import UsageError
from ptaskd.paths import SETTINGS, Paths, check_trusted, remove


class Fifo:
    def __init__(self, paths: Paths, queue: Queue) -> None:
        self._queue = queue
        self.path = queue.fifo
        directory, name = os.path.split(self.path)
        if not os.path.isdir(directory):
            raise UsageError(f"the FIFO cannot be made in {directory}; make that directory first")
        beside_state = directory == paths.directory and os.stat(directory).st_dev == os.stat(paths.state).st_dev
        stem = f"{paths.fifos}/{queue.name}" if beside_state else f"{directory}/.{name}"
        self.inodes = (f"{stem}.a", f"{stem}.b")

    def check(self, ours_are_reading: bool) -> None:
        """Refuse anything but a FIFO that only this pool reads and only trusted users write."""
        self._group()
        for path in (self.path, *self.inodes):
            if not os.path.lexists(path):
                continue
            status = os.lstat(path)
            if stat.S_ISREG(status.st_mode):
                raise UsageError(
                    f"{path} is a regular file, written while there was no pool; "
                    f"move it away, start, then pass it to 'ptaskd submit --file' (mv {shlex.quote(path)} early.txt)"
                )
            if not stat.S_ISFIFO(status.st_mode):
                raise UsageError(f"{path} is a link, a directory or a device, not a FIFO; move it away")
            check_trusted(path, status)
        if not ours_are_reading and self._another_pool_reads():
            raise UsageError(f"another pool reads {self.path}; stop that one, or choose another --fifo")

    def install(self) -> None:
        """Make what is missing. A FIFO that the user made becomes one of the two inodes."""
        if os.path.lexists(self.path) and self.public() is None:
            _link_over(self.path, self.inodes[0])
        for inode in self.inodes:
            with suppress(FileExistsError):
                os.mkfifo(inode, 0o600)
            os.chown(inode, -1, self._group(), follow_symlinks=False)
            os.chmod(inode, self._queue.fifo_mode)
        with suppress(FileExistsError):
            os.link(self.inodes[0], self.path)

    def public(self) -> int | None:
        """Which of the two inodes the public path names."""
        for index, inode in enumerate(self.inodes):
            with suppress(FileNotFoundError):
                if os.path.samestat(os.lstat(inode), os.lstat(self.path)):
                    return index
        return None

    def swap(self) -> None:
        if (public := self.public()) is not None:
            _link_over(self.inodes[1 - public], self.path)

    def _group(self) -> int:
        name = self._queue.fifo_group
        try:
            group = -1 if name is None else int(name) if name.isdigit() else grp.getgrnam(name).gr_gid
        except KeyError:
            raise UsageError(f"{SETTINGS}: fifo_group: there is no group {name!r}; make it first") from None
        if os.geteuid() != 0 and group not in (-1, os.getegid(), *os.getgroups()):
            raise UsageError(f"{SETTINGS}: fifo_group: you are not in the group {name!r}; join it first")
        return group

    def _another_pool_reads(self) -> bool:
        """Pools hold a shared flock on the FIFOs that they read."""
        try:
            probe = os.open(self.path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        except OSError:
            return False
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(probe)
        return False


def check_sharing(queue: Queue, mode: int) -> None:
    if mode & (stat.S_IWGRP | stat.S_IWOTH) and not queue.runner and not queue.allow_shared_shell:
        raise UsageError(
            f"with fifo_mode {mode & 0o777:04o}, others could run any command as you through {queue.fifo}; "
            f"give the queue a handler, or set allow_shared_shell = true in {SETTINGS}"
        )


def _link_over(source: str, target: str) -> None:
    directory, name = os.path.split(target)
    temporary = f"{directory}/.{name}.new"
    remove(temporary)
    os.link(source, temporary)
    os.rename(temporary, target)
