"""A queue's FIFO on disk: two inodes, of which the public path names one at a time.

A FIFO is never deleted, because a writer that is blocked in `open` on it would stay there for ever.
A stop swaps the public path to the other inode, where new writers wait; a start reads both.
The one exception is a FIFO that others could write and that now takes commands: it is made anew.
"""

import fcntl
import grp
import os
import re
import shlex
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ptaskd.config.paths import SETTINGS, Paths, check_trusted
from ptaskd.config.settings import Queue
from ptaskd.errors import UsageError, with_real_paths
from ptaskd.system.files import remove


class Fifo:
    def __init__(self, paths: Paths, queue: Queue) -> None:
        self._queue = queue
        self.path = paths.following(queue.fifo)
        directory, name = os.path.split(self.path)
        if not os.path.isdir(directory):
            raise UsageError(f"the FIFO cannot be made in {directory}; make that directory first")
        beside_state = directory == paths.root and os.stat(directory).st_dev == os.stat(paths.state).st_dev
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
                    f"move it away, start, then pass it to 'ptaskd submit --file' "
                    f"(mv {shlex.quote(with_real_paths(path))} early.txt)"
                )
            if not stat.S_ISFIFO(status.st_mode):
                raise UsageError(f"{path} is a link, a directory or a device, not a FIFO; move it away")
            check_trusted(path, status)
        if not ours_are_reading and self._another_pool_reads():
            raise UsageError(f"another pool reads {self.path}; stop that one, or choose another --fifo")

    def install(self, ours_are_reading: bool) -> None:
        """Make what is missing. A FIFO that the user made becomes one of the two inodes."""
        if self.public() is None:
            self._unlink_inodes_of_former_paths()
            if os.path.lexists(self.path):
                _link_over(self.path, self.inodes[0])
        elif not ours_are_reading and _opens_a_shell_to_others(self._queue, os.lstat(self.path).st_mode):
            self._disconnect_writers()
        for inode in self.inodes:
            with suppress(FileExistsError):
                os.mkfifo(inode, 0o600)
            os.chown(inode, -1, self._group(), follow_symlinks=False)
            os.chmod(inode, self._queue.fifo_mode)
        with suppress(FileExistsError):
            os.link(self.inodes[0], self.path)

    def restore(self) -> None:
        """Give the public path back to an inode that the pool reads."""
        for inode in self.inodes:
            with suppress(FileNotFoundError, FileExistsError):
                os.link(inode, self.path)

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

    def _unlink_inodes_of_former_paths(self) -> None:
        """After `fifo` has changed, the former path keeps its inode, since that path may become another queue's."""
        for inode in self.inodes:
            with suppress(FileNotFoundError):
                if os.lstat(inode).st_nlink > 1:
                    remove(inode)

    def _disconnect_writers(self) -> None:
        """Whoever opened the FIFO while a group could write it must not reach a shell: they get EPIPE."""
        with ExitStack() as old:
            names = [old.enter_context(_stable_name(inode)) for inode in self.inodes if os.path.lexists(inode)]
            for inode in self.inodes:
                remove(inode)
                os.mkfifo(inode, 0o600)
            _link_over(self.inodes[0], self.path)
            for name in names:
                os.close(os.open(name, os.O_RDONLY | os.O_NONBLOCK))

    def _group(self) -> int:
        name = self._queue.fifo_group
        if name is None:
            return -1
        try:
            group = int(name) if re.fullmatch("[0-9]{1,9}", name) else grp.getgrnam(name).gr_gid
        except KeyError:
            raise UsageError(f"{SETTINGS}: fifo_group: there is no group {name!r}; make it first") from None
        if os.geteuid() != 0 and group not in (os.getegid(), *os.getgroups()):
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
    if _opens_a_shell_to_others(queue, mode):
        raise UsageError(
            f"with fifo_mode {mode & 0o777:04o}, others could run any command as you through {queue.fifo}; "
            f"give the queue a handler, or set allow_shared_shell = true in {SETTINGS}"
        )


def _opens_a_shell_to_others(queue: Queue, mode: int) -> bool:
    return bool(mode & (stat.S_IWGRP | stat.S_IWOTH)) and not queue.runner and not queue.allow_shared_shell


@contextmanager
def _stable_name(path: str) -> Iterator[str]:
    """A name for an inode that outlasts `path`, and does not count as opening it."""
    descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _link_over(source: str, target: str) -> None:
    directory, name = os.path.split(target)
    temporary = f"{directory}/.{name}.new"
    remove(temporary)
    os.link(source, temporary)
    os.rename(temporary, target)
