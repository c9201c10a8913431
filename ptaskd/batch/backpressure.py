"""With `--stream`, tasks print no faster than the batch's stdout is read.

The front counts its rounds of printing in memory that the workers share. Each round prints all that there is, and a
worker takes only so much output in one round. No byte is accounted for, so lost output cannot hold a task up.
"""

import mmap
import struct

from ptaskd.execution.output import Capture

BYTES_PER_ROUND = 8 << 20
SEGMENT_SIZE = 1 << 20
"""Output is kept in files of this size, so that it can be freed while its task runs."""

_ROUND = struct.Struct("I")


class Pacer:
    """The front makes it before it forks. Each worker then counts its own bytes, over all of its attempts."""

    def __init__(self) -> None:
        self._shared = mmap.mmap(-1, _ROUND.size)
        self._round = self._taken = 0

    def begin_round(self) -> None:
        self._round = (self._round + 1) % (1 << 32)
        self._shared[:] = _ROUND.pack(self._round)

    def take(self, size: int) -> None:
        self._taken += size

    def is_used_up(self) -> bool:
        if (current := _ROUND.unpack(self._shared)[0]) != self._round:
            self._round, self._taken = current, 0
        return self._taken >= BYTES_PER_ROUND


class PacedCapture(Capture):
    def __init__(self, directory: str, stream: str, pacer: Pacer, segment_size: int | None) -> None:
        super().__init__(directory, stream, None, segment_size)
        self._pacer = pacer

    def write(self, data: bytes) -> None:
        self._pacer.take(len(data))
        super().write(data)

    def is_full(self) -> bool:
        return self._pacer.is_used_up()
