"""`--pipe`: cutting a stream into blocks of whole lines.

A block has as many lines as fit in its size, and at least one. So the cuts depend only on the bytes, never on how they
arrive, and `--resume` meets the same blocks again.
"""

from collections.abc import Iterator
from typing import NamedTuple


class Piece(NamedTuple):
    """The next bytes of the current block. They may be none."""

    data: bytes
    ends_block: bool


class BlockCutter:
    """Holds back only an unfinished line that may still fit in the current block, however long the lines are."""

    def __init__(self, size: int, terminator: bytes) -> None:
        self._size = self._room = size
        self._terminator = terminator
        self._in_first_line = True
        self._held = bytearray()

    def cut(self, data: bytes) -> Iterator[Piece]:
        held = self._held
        searched = len(held)
        held += data
        while held:
            if self._in_first_line:
                end = held.find(self._terminator) + 1
                self._in_first_line = not end
                ends_block = not self._in_first_line and end >= self._room
                end = end or len(held)
            else:
                end = held.rfind(self._terminator, searched, self._room) + 1
                ends_block = len(held) >= self._room
                if not (end or ends_block):
                    return
            piece = Piece(bytes(memoryview(held)[:end]), ends_block)
            del held[:end]
            searched = 0
            self._room -= end
            if ends_block:
                self._room, self._in_first_line = self._size, True
            yield piece

    def finish(self) -> Iterator[Piece]:
        """The end of the last block, if one has begun. Its last line may lack the terminator."""
        if self._room < self._size:
            yield Piece(bytes(self._held), ends_block=True)
