"""With `--stream`, tasks print no faster than the batch's stdout is read.

The foreground prints in rounds, and counts them in memory that it shares with the workers. Each round prints all the
output there is, and a worker accepts only BYTES_PER_ROUND during one round. Printed bytes are never matched against
written ones, so output that is lost cannot hold a task up.
"""

import mmap
import struct

from ptaskd.execution.capture import Capture

BYTES_PER_ROUND = 8 << 20
SEGMENT_SIZE = 1 << 20
"""Output is kept in files of this size, so that it can be freed while its task runs."""

_ROUND = struct.Struct("I")


class Pacer:
    """The foreground makes it before forking. Each worker then counts its own bytes, over all of its attempts."""

    def __init__(self) -> None:
        self._shared = mmap.mmap(-1, _ROUND.size)
        self._round = self._bytes_in_round = 0

    def begin_round(self) -> None:
        self._round = (self._round + 1) % (1 << 32)
        self._shared[:] = _ROUND.pack(self._round)

    def count(self, size: int) -> None:
        self._bytes_in_round += size

    def is_round_full(self) -> bool:
        (current,) = _ROUND.unpack(self._shared)
        if current != self._round:
            self._round, self._bytes_in_round = current, 0
        return self._bytes_in_round >= BYTES_PER_ROUND


class PacedCapture(Capture):
    def __init__(self, directory: str, stream: str, pacer: Pacer, segment_size: int | None) -> None:
        super().__init__(directory, stream, None, segment_size)
        self._pacer = pacer

    def write(self, data: bytes) -> None:
        self._pacer.count(len(data))
        super().write(data)

    def is_full(self) -> bool:
        return self._pacer.is_round_full()
