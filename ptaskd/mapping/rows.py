"""Reading the rows of a source from a file or a pipe, and keeping a copy that can be read again and again."""

import os
import pickle
import re
import warnings
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from io import BufferedIOBase, FileIO
from tempfile import SpooledTemporaryFile, gettempdir

from ptaskd.errors import UsageError
from ptaskd.intake.drafts import TOO_LONG
from ptaskd.intake.lines import split_items
from ptaskd.model.task import MAX_LINE
from ptaskd.system.descriptors import is_readable

Row = tuple[bytes, ...]
"""What one source gives to an input: an item, or the columns of a line."""

_COPY_IN_MEMORY = 1 << 20


@dataclass(frozen=True)
class Rows:
    """A source that can be read any number of times, by one reader at a time."""

    names: Sequence[str | None] | None
    """A name or None for each column. It is None itself if the rows differ in width."""
    count: int
    read: Callable[[], Iterator[Row]]


def open_file(path: str, cleanup: ExitStack) -> tuple[FileIO, str]:
    """The file, or stdin for `-`, and what messages call it."""
    label = "stdin" if path == "-" else path
    try:
        return cleanup.enter_context(FileIO(0, closefd=False) if path == "-" else FileIO(path)), label
    except OSError as error:
        raise UsageError(f"cannot read {label}: {error.strerror}; name a file, or - for stdin") from None


def copy_rows(blocks: Iterator[list[Row]], cleanup: ExitStack, most: int | None) -> Rows:
    """Keep the rows in memory, or in a temporary file if they are many. Reading stops once there are over `most`."""
    copy = cleanup.enter_context(SpooledTemporaryFile(_COPY_IN_MEMORY))  # noqa: SIM115
    count = block_count = 0
    widths: set[int] = set()
    for block in blocks:
        try:
            copy.write(pickle.dumps(block))
            copy.flush()
        except OSError as error:
            raise UsageError(
                f"cannot copy the inputs to {gettempdir()}: {error.strerror}; set TMPDIR to a directory with room"
            ) from None
        count, block_count = count + len(block), block_count + 1
        widths.update(map(len, block))
        if most is not None and count > most:
            break

    def read() -> Iterator[Row]:
        copy.seek(0)
        for _ in range(block_count):
            yield from pickle.load(copy)

    return Rows([None] * widths.pop() if len(widths) == 1 else None, count, read)


def parse_separator(colsep: str) -> re.Pattern[bytes]:
    """One character stands for itself, and anything longer is a regular expression."""
    try:
        with warnings.catch_warnings(action="error"):  # Python only warns about [[:space:]], which it misreads
            pattern = re.compile(os.fsencode(re.escape(colsep) if len(colsep) == 1 else colsep))
    except (re.error, Warning, OverflowError, RecursionError) as error:
        cause = f"is not a regular expression as Python reads them ({error})"
    else:
        if not pattern.fullmatch(b""):
            return pattern
        cause = "matches the empty text"
    raise UsageError(f"--colsep {colsep!r} {cause}; give one character, or an expression such as '\\t' or ' +'")


def split_columns(items: Iterable[bytes], separator: re.Pattern[bytes] | None) -> list[Row]:
    if separator is None:
        return [(item,) for item in items]
    return [tuple(separator.split(item)[:: separator.groups + 1]) for item in items]


class LineReader(BufferedIOBase):
    """The lines of a file or a pipe, or with `null` its NUL-ended items, as `run --handler` would take them."""

    def __init__(self, file: FileIO, label: str, null: bool, separator: re.Pattern[bytes] | None) -> None:
        self._file, self._label, self._null, self._separator = file, label, null, separator
        self._items = split_items(self, b"\0" if null else b"\n")
        self._lines_read = 0
        self._bad_lines = 0
        self._first_fault = ""
        self.ended = False

    def fileno(self) -> int:
        return self._file.fileno()

    def read1(self, size: int = -1, /) -> bytes:
        is_readable(self.fileno(), None)  # another program may have left stdin non-blocking
        block = self._file.read(size)
        self.ended = not block
        return block

    def read_rows(self) -> list[Row]:
        """The rows that one read of the file completes. Bad lines are left out, and `error` says so."""
        items = next(self._items)
        first, self._lines_read = self._lines_read + 1, self._lines_read + len(items)
        good = []
        for number, whole in enumerate(items, first):
            item = whole if self._null else whole.removesuffix(b"\r").removeprefix(BOM_UTF8)
            if len(item) > MAX_LINE or 0 in item:
                self._note_bad_line(number, item)
            elif item if self._null else item.strip():
                good.append(item)
        return split_columns(good, self._separator)

    def blocks(self) -> Iterator[list[Row]]:
        """All rows, some at a time. A bad line raises UsageError."""
        while not self.ended:
            rows = self.read_rows()
            if self._bad_lines:
                raise UsageError(self._first_fault)
            yield rows

    @property
    def error(self) -> str | None:
        if not self._bad_lines:
            return None
        return f"{self._first_fault} ({self._bad_lines:,} left out in all)"

    def _note_bad_line(self, number: int, item: bytes) -> None:
        self._bad_lines += 1
        if self._first_fault:
            return
        if b"\0" not in item:
            cause = TOO_LONG
        elif item.startswith((b"\xff\xfe", b"\xfe\xff")):
            cause = "it has NUL bytes, as UTF-16 text does; save the file as UTF-8"
        else:
            cause = "it has a NUL byte; for items that end in NUL, add -0"
        self._first_fault = f"{self._label}, {'item' if self._null else 'line'} {number}: {cause}"
