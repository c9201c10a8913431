"""Where a value is written: to memory while it is small, and else straight to its file."""

import os
from contextlib import suppress
from io import BufferedWriter
from pickle import PickleBuffer

_TRIES_TO_MAKE_DIRECTORY = 10


class ResultFile:
    """After the `with` block, the value is in `inline`, or else on disk. A block that fails leaves no file."""

    def __init__(self, path: str, inline_limit: int, limit: int, durable: bool) -> None:
        self.inline: bytes | None = b""
        self._path = path
        self._inline_limit = inline_limit
        self._limit = limit
        self._durable = durable
        self._size = 0
        self._file: BufferedWriter | None = None

    def __enter__(self) -> "ResultFile":
        return self

    def write(self, data: bytes | bytearray | PickleBuffer) -> None:
        """A pickler hands over an array's own memory, which is written without a copy."""
        view = PickleBuffer(data).raw()
        self._size += len(view)
        if self._size > self._limit:
            limit = f"{self._limit / (1 << 30):g} GiB"
            raise ValueError(f"its pickle is larger than the limit of {limit}; write it to a file and return the path")
        if self.inline is not None and self._size <= self._inline_limit:
            self.inline += view
            return
        if self._file is None:
            self._file = self._create()
            self._file.write(self.inline or b"")
            self.inline = None
        self._file.write(view)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._file is None:
            return
        is_whole = False
        try:
            with self._file:
                self._file.flush()
                if kind is None and self._durable:  # or a power cut could leave a success with half a result
                    os.fdatasync(self._file)
            is_whole = kind is None
        finally:
            if not is_whole:
                with suppress(OSError):
                    os.unlink(self._path)

    def _create(self) -> BufferedWriter:
        """Another process removes the directory's parent whenever it is empty, which may be just after it was made."""
        for _ in range(_TRIES_TO_MAKE_DIRECTORY):
            with suppress(FileNotFoundError):
                os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
                break
        return open(self._path, "wb", opener=lambda path, flags: os.open(path, flags, 0o600))
