"""The source of `map --pipe`, which makes a task of each block of stdin.

A block of a regular file is a range of that file. Any other block is copied into a temporary file without a name,
which is closed when its task has ended, and which no kill can leave behind.
"""

import fcntl
import hashlib
import os
import resource
import stat
import tempfile
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from math import ceil

from ptaskd.batch.source import Enqueue, Source, SourceContext
from ptaskd.execution.stdin import BLOCK_OPTION, Block
from ptaskd.mapping.blocks import BlockCutter, Piece
from ptaskd.model.task import Draft

BYTES_AHEAD = 64 << 20
BLOCKS_AHEAD = 128
"""Beyond one block for each worker, reading pauses at the lower of these two limits, but not before one more block."""

_READ_SIZE = 1 << 20
_STDIN = 0


class PipeSource(Source):
    """`command` gives the draft for the block with a number, from 1. With `null`, lines end in NUL."""

    def __init__(
        self, context: SourceContext, command: Callable[[int], Draft], block_size: int, null: bool = False
    ) -> None:
        self._command = command
        self._block_size = block_size
        self._cutter = BlockCutter(block_size, b"\0" if null else b"\n")
        self._most_open = context.record.settings.workers + min(BLOCKS_AHEAD, ceil(BYTES_AHEAD / block_size))
        self._with_digests = not context.record.temporary
        self._count = 0
        self._current: _StoredBlock | None = None
        self._open: dict[int, _StoredBlock] = {}
        """The block of each task that has not ended."""
        self._offset = os.lseek(_STDIN, 0, os.SEEK_CUR) if _workers_can_read_stdin() else None
        """Where the next block begins in stdin, or None if blocks must be copied."""
        with suppress(OSError):  # stdin may be no pipe, or the user's pipes may be at their limit
            fcntl.fcntl(_STDIN, fcntl.F_SETPIPE_SZ, _READ_SIZE)
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)  # each copied block takes a descriptor
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    def descriptors(self, queued: int) -> list[int]:
        return [] if self.done or len(self._open) >= self._most_open else [_STDIN]

    def read(self, readable: Collection[int], enqueue: Enqueue) -> None:
        if self.done or _STDIN not in readable:
            return
        try:
            data = os.read(_STDIN, min(_READ_SIZE, (self._most_open - len(self._open)) * self._block_size))
        except BlockingIOError:
            return
        except OSError as error:
            self._fail(f"cannot read stdin: {error.strerror}; give --pipe a file or a pipe")
            return
        self.done = not data
        for piece in self._cutter.cut(data) if data else self._cutter.finish():
            try:
                block = self._store(piece)
            except OSError as error:
                where = tempfile.gettempdir()
                self._fail(f"cannot keep block {self._count + 1} in {where}: {error.strerror}; set TMPDIR to another")
                return
            if piece.ends_block:
                self._make_task(block, enqueue)

    def stop(self) -> None:
        self.done = True

    def estimate_unread(self) -> int | None:
        if self.done or self._offset is None:
            return super().estimate_unread()
        return ceil(max(0, os.fstat(_STDIN).st_size - self._offset) / self._block_size)

    def tasks_ended(self, ids: Sequence[int]) -> None:
        for task in ids:
            if task in self._open:
                self._open.pop(task).close()

    def close(self) -> None:
        self.tasks_ended(list(self._open))
        if self._current:
            self._current.close()

    def _store(self, piece: Piece) -> "_StoredBlock":
        self._current = self._current or _StoredBlock(self._offset, self._with_digests)
        self._current.append(piece.data)
        return self._current

    def _make_task(self, block: "_StoredBlock", enqueue: Enqueue) -> None:
        self._count += 1
        if self._offset is not None:
            self._offset += block.length
        draft = self._command(self._count)
        ids = enqueue([draft._replace(options={**draft.options, BLOCK_OPTION: block.describe()._asdict()})])
        self._current = None
        if ids:
            self._open[ids[0]] = block
        else:
            block.close()

    def _fail(self, error: str) -> None:
        self.done, self.error = True, error


class _StoredBlock:
    """A block that begins at `offset` in stdin, or else has a copy."""

    def __init__(self, offset: int | None, with_digest: bool) -> None:
        self.length = 0
        self._offset = offset or 0
        self._hash = hashlib.sha256() if with_digest else None
        self._copy = tempfile.TemporaryFile(buffering=0) if offset is None else None  # noqa: SIM115

    def append(self, data: bytes) -> None:
        self.length += len(data)
        if self._hash:
            self._hash.update(data)
        while self._copy and data:
            data = data[self._copy.write(data) :]

    def describe(self) -> Block:
        descriptor = self._copy.fileno() if self._copy else _STDIN
        status = os.fstat(descriptor)
        return Block(
            path=f"/proc/{os.getpid()}/fd/{descriptor}",
            inode=status.st_ino,
            modified_ns=status.st_mtime_ns if self._copy else None,
            offset=self._offset,
            length=self.length,
            digest=self._hash.hexdigest() if self._hash else None,
        )

    def close(self) -> None:
        if self._copy:
            self._copy.close()


def _workers_can_read_stdin() -> bool:
    """They open it anew, which `sudo -u` may forbid. A file in /proc, whose content is not fixed, has no size."""
    status = os.fstat(_STDIN)
    return stat.S_ISREG(status.st_mode) and status.st_size > 0 and os.access(f"/proc/self/fd/{_STDIN}", os.R_OK)
