"""Blobs: the bytes that are too large for a row. They are files beside SQLite, and chunks in PostgreSQL.

A blob's row is written before its first byte and deleted after its last, so no kill leaves bytes that nobody knows of.
`expires_at` says who owns it. It is null while a payload or a task does, a time while it is being written for a submit,
and 0 once it is garbage. No bytes are moved under the store's lock.
"""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import BinaryIO

from ptaskd.config.paths import Paths
from ptaskd.errors import StoreError
from ptaskd.ipc import pruned_files
from ptaskd.store.database import Database
from ptaskd.system.files import open_private, remove, sync_file

CHUNK_SIZE = 4 << 20
UPLOAD_LASTS = 60.0
"""The seconds after its last sign of life at which the blobs of a submit count as abandoned."""

_CHUNKS_PER_DELETE = 8
_ADD_CHUNK = """INSERT INTO chunks (blob, number, content)
                SELECT name, ?, ? FROM blobs WHERE name = ? AND coalesce(expires_at, 1) > 0 FOR SHARE
                ON CONFLICT DO NOTHING"""
_LAST_CHUNK = "SELECT number FROM chunks WHERE blob = ? ORDER BY number DESC LIMIT 1"


class Blobs:
    def __init__(self, database: Database, paths: Paths) -> None:
        self._database = database
        self._paths = paths

    def path(self, name: str) -> str:
        """Where a blob is, if the store is SQLite."""
        return f"{self._paths.payloads}/{name}"

    def write(self, name: str, chunks: Iterable[bytes], tick: Callable[[], None], durable: bool) -> None:
        """Store the bytes of a blob that has a row. `tick` is called after each chunk."""
        if self._database.shared:
            self._add_chunks(name, enumerate(chunks), tick)
            return
        os.makedirs(self._paths.payloads, 0o700, exist_ok=True)
        with open(self.path(name), "xb", opener=open_private) as file:
            for chunk in chunks:
                file.write(chunk)
                tick()
        if durable:
            for path in (self.path(name), self._paths.payloads, self._paths.state):
                sync_file(path)

    def send_file(self, name: str, file: BinaryIO, tick: Callable[[], None]) -> None:
        """Copy a file to PostgreSQL, as a blob that has a row. It goes on where an earlier try has stopped."""
        with self._database.read() as transaction:
            last = transaction.value(_LAST_CHUNK, name)
        first = 0 if last is None else last + 1
        file.seek(first * CHUNK_SIZE)
        self._add_chunks(name, enumerate(iter(partial(file.read, CHUNK_SIZE), b""), first), tick)

    def open_chunks(self, name: str, size: int) -> BinaryIO:
        """Read a blob from PostgreSQL, holding one chunk in memory at a time."""
        return io.BufferedReader(_ChunkReader(self.read_chunks(name, size)))

    def read_chunks(self, name: str, size: int) -> Iterator[bytes]:
        number = 0
        while size > 0:
            with self._database.read() as transaction:
                chunk = transaction.value("SELECT content FROM chunks WHERE blob = ? AND number = ?", name, number)
            if chunk is None:
                raise StoreError("the task was pruned while its data was being read; submit the call again")
            yield chunk
            number, size = number + 1, size - len(chunk)

    def delete_garbage(self) -> bool:
        """Delete a little of what nothing owns. Returns whether there may be more."""
        with self._database.read() as transaction:
            rows = transaction.rows("SELECT name FROM blobs WHERE expires_at < ? LIMIT 16", transaction.now)
        if not rows:
            return False
        with self._database.write() as transaction:  # from here on, no submit can take them
            transaction.run("UPDATE blobs SET expires_at = 0 WHERE expires_at > 0 AND expires_at < ?", transaction.now)
            rows = transaction.rows("SELECT name FROM blobs WHERE expires_at = 0 LIMIT 16")
        for (name,) in rows:
            if not self._delete(name):
                break
        return True

    def _add_chunks(self, name: str, chunks: Iterable[tuple[int, bytes]], tick: Callable[[], None]) -> None:
        for number, chunk in chunks:
            with self._database.unlocked_write() as transaction:
                transaction.run(_ADD_CHUNK, number, chunk, name)
            tick()

    def _delete(self, name: str) -> bool:
        """Returns False if only a part of a large blob has gone."""
        if not (self._database.shared or pruned_files.set_aside(self._paths, self.path(name))):
            remove(self.path(name))
        with self._database.unlocked_write() as transaction:
            first = (transaction.value(_LAST_CHUNK, name) or 0) + 1 - _CHUNKS_PER_DELETE
            transaction.run("DELETE FROM chunks WHERE blob = ? AND number >= ?", name, first)
            if first <= 0:
                transaction.run("DELETE FROM blobs WHERE name = ?", name)
        return first <= 0


def split(buffers: Sequence[memoryview]) -> Iterator[bytes]:
    """The bytes of `buffers`, in chunks that are all of the full size except the last."""
    parts, room = list[memoryview](), CHUNK_SIZE
    for rest in buffers:
        while len(rest) >= room:
            yield b"".join([*parts, rest[:room]])
            parts, rest, room = [], rest[room:], CHUNK_SIZE
        parts.append(rest)
        room -= len(rest)
    if room < CHUNK_SIZE:
        yield b"".join(parts)


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size
