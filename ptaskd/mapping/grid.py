"""`--grid NAME=VALUES`: a list of values, among which `1..10` stands for a range of whole numbers."""

import os
import re
from collections.abc import Iterator

from ptaskd.errors import UsageError

_NAME = re.compile(r"[^\W\d][\w-]*")
_RANGE = re.compile(r"(-?[0-9]{1,18})\.\.(-?[0-9]{1,18})(?:\.\.-?(?!0+$)([0-9]{1,18}))?")
_LIKE_A_RANGE = re.compile(r"\{?-?\.?[0-9][0-9.e-]*\.\.[0-9.e-]*\}?")
_LEADING_ZERO = re.compile(r"-?0[0-9]")


class GridValues:
    def __init__(self, text: str) -> None:
        self.name, _, values = text.partition("=")
        if not values:
            raise UsageError(f"--grid {text!r} has no values; write NAME=a,b,c or NAME=1..10")
        if not _NAME.fullmatch(self.name):
            raise UsageError(f"--grid: {self.name!r} cannot be a name; use a letter, then letters, digits, _ or -")
        self._parts = [_parse(value) for value in values.split(",")]
        self.count = sum(1 if isinstance(part, bytes) else len(part[0]) for part in self._parts)

    def __iter__(self) -> Iterator[tuple[bytes]]:
        for part in self._parts:
            if isinstance(part, bytes):
                yield (part,)
            else:
                numbers, width = part
                yield from ((b"%0*d" % (width, number),) for number in numbers)


def _parse(value: str) -> bytes | tuple[range, int]:
    """A plain value, or the numbers of a range and the width that they are padded to. Ranges count as in bash."""
    if match := _RANGE.fullmatch(value):
        first, last, step = int(match[1]), int(match[2]), int(match[3] or 1)
        is_padded = _LEADING_ZERO.match(match[1]) or _LEADING_ZERO.match(match[2])
        width = max(len(match[1]), len(match[2])) if is_padded else 0
        return (range(first, last + 1, step) if first <= last else range(first, last - 1, -step)), width
    if _LIKE_A_RANGE.fullmatch(value):
        raise UsageError(
            f"--grid: {value!r} is not a range of whole numbers of up to 18 digits; "
            "write 1..10 or 0..100..5, or list the values, as in 0.1,0.2,0.3"
        )
    return os.fsencode(value)
