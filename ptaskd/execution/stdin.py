"""A program whose stdin is a block of `map --pipe`.

The block is a range of a file that the batch's foreground holds open. The worker splices it into a pipe, from its own
event loop, so the bytes pass through no memory of ours and each attempt gets them from their start.
"""

import fcntl
import os
import select
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ptaskd.execution.child import CannotSpawn, Program
from ptaskd.execution.process_options import ProcessOptions
from ptaskd.model.task import Outcome, Reason
from ptaskd.system import libc

BLOCK_OPTION = "block"
"""The stored option that holds the fields of a task's Block."""

_PIPE_SIZE = 256 << 10
"""A larger pipe wakes the worker less often, but the kernel limits the size of all of a user's pipes together."""

_GONE = "the block that was its stdin is gone; run 'ptaskd map --pipe' again, with --resume"


class Block(NamedTuple):
    """`path` names a descriptor of the foreground. Its number may have been reused, so the file is checked."""

    path: str
    inode: int
    modified_ns: int | None
    """A temporary file has this too, since its inode may have been reused as well."""
    offset: int
    length: int
    digest: str | None
    """What `--resume` knows it by. Only a batch with a record computes it."""

    def open(self) -> int:
        """Raises CannotSpawn."""
        try:
            status = os.stat(self.path)
        except (FileNotFoundError, PermissionError):
            raise CannotSpawn(_GONE) from None
        if status.st_ino != self.inode or self.modified_ns not in (None, status.st_mtime_ns):
            raise CannotSpawn(_GONE)
        return os.open(self.path, os.O_RDONLY)


class FedProgram(Program):
    """Its one end is an epoll, which is readable when the program has exited or has room for more input."""

    def __init__(
        self,
        program: bytes,
        argv: Sequence[bytes],
        env: libc.Environment,
        cwd: bytes,
        block: Block,
        options: ProcessOptions | None,
    ) -> None:
        self._offset, self._end = block.offset, block.offset + block.length
        self._read_error: str | None = None
        with ExitStack() as feeding, ExitStack() as watching, ExitStack() as theirs:
            self._file = block.open()
            feeding.callback(os.close, self._file)
            reader, self._pipe = os.pipe()
            theirs.callback(os.close, reader)
            feeding.callback(os.close, self._pipe)
            with suppress(PermissionError):
                fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
            self._events = watching.enter_context(select.epoll())
            self._events.register(self._pipe, select.EPOLLOUT)
            super().__init__(program, argv, env, cwd, (reader,), options)
            self._feeding, self._watching = feeding.pop_all(), watching.pop_all()
        self._events.register(self.pidfd, select.EPOLLIN)
        self.ends = (self._events.fileno(),)

    def has_ended(self) -> bool:
        ready = dict(self._events.poll(0))
        if self._pipe in ready and not self._feed():
            self._events.unregister(self._pipe)
            self._feeding.close()
        return self.pidfd in ready

    def collect(self) -> Outcome:
        """A program that got only a part of its block has not done its work, whatever it says."""
        self._feeding.close()
        self._watching.close()
        outcome = super().collect()
        if self._read_error:
            return outcome._replace(reason=Reason.SPAWN, error=f"it got only a part of its stdin: {self._read_error}")
        return outcome

    def _feed(self) -> bool:
        """Fill the pipe. Returns whether there is more to give, and a reader to take it."""
        try:
            count = os.splice(
                self._file, self._pipe, self._end - self._offset, self._offset, flags=os.SPLICE_F_NONBLOCK
            )
        except BlockingIOError:
            return True
        except BrokenPipeError:
            return False
        except OSError as error:
            self._read_error = f"the file could not be read ({error.strerror})"
            return False
        if not count:
            self._read_error = "the file has become shorter"
            return False
        self._offset += count
        return self._offset < self._end
