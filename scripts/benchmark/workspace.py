"""Where a measure runs, and at what scale."""

import tempfile
from pathlib import Path
from typing import NamedTuple

WORKERS = 4


class Skipped(Exception):
    """A measure needs something that is not installed."""


class Workspace(NamedTuple):
    """With `quick`, every size is tiny: that tries the benchmark itself, and its figures mean nothing."""

    scratch: Path
    quick: bool
    rounds: int

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    @property
    def million(self) -> int:
        return self.size(1_000_000, 300)

    @property
    def few_rounds(self) -> int:
        """For measures whose rounds are slow."""
        return -(-self.rounds // 2)

    def directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))


def numbered(template: str, count: int) -> bytes:
    """`count` lines, each with its number in place of `{}`."""
    return "".join(template.replace("{}", str(number)) + "\n" for number in range(count)).encode()
