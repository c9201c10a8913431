"""The scoreboard: a mapped file through which a host's workers take tasks and report results without a transaction.

It holds the ready list (tasks that the store has reserved for this host, in order), the journal (see `journal`),
the state of each worker, and a few times. It keeps these invariants, whichever process is killed at whichever step:

- A task leaves the ready list in the same store of one word that adds its start to the journal.
- A record stays in the journal until a transaction that recorded it has committed.
- Entries are published only if, since they were chosen, the list was not closed and no other transaction began.
- A claim that was promised to a worker is either taken by that worker or declined in the journal.

Changes need the scoreboard's lock. Whoever needs the store's lock too takes that one first.
"""

import marshal
import mmap
import os
import struct
from collections.abc import Iterable, Sequence
from math import inf
from typing import NamedTuple
from zlib import crc32

from ptaskd.config.paths import Paths
from ptaskd.config.schema import MAX_WORKERS
from ptaskd.errors import PtaskdError
from ptaskd.ipc import journal
from ptaskd.ipc.slots import Slots
from ptaskd.model.task import Assignment
from ptaskd.system.files import open_private, write_file
from ptaskd.system.flock import Flock
from ptaskd.system.process import boot_id

# The header is an array of 64-bit words, each an integer or a float.
_FORMAT, _STREAM, _BOOT, _DIRECTORY, _REPLACED, _CURSOR, _LIST_END, _JOURNAL_BASE, _GENERATION, _DISPATCHER = range(10)
_RENEWED_AT, _ATTEMPTED_AT, _DISPATCHED_AT, _RATE, _DURATION = range(10, 15)
_LAST_WAITER = 15
"""The highest number of a worker that has ever waited for a claim. On SQLite none does."""
_THIS_FORMAT = int.from_bytes(b"ptaskd\0\1")
_LIST_BITS = 20
"""The cursor has the journal's end in its high bits, and the offset of the list's next entry in these low ones."""
_LIST_MASK = (1 << _LIST_BITS) - 1

# Each worker has four words after the header.
_FIRST_WORKER_WORD = 32
_STATE, _TASK, _TOKEN, _CANCELLED_TOKEN = range(4)
_BUSY, _WAITING, _PROMISED, _DELIVERED = range(4)

_LIST_START = 8 * (_FIRST_WORKER_WORD + 4 * (MAX_WORKERS + 1))
LIST_SIZE = 256 << 10
_JOURNAL_START = _LIST_START + LIST_SIZE
_JOURNAL_SIZE = 448 << 10
_ROOM_FOR_DECLINES = 48 * MAX_WORKERS
_FILE_SIZE = _JOURNAL_START + _JOURNAL_SIZE + _ROOM_FOR_DECLINES
_ENTRY_SIZE = struct.Struct("<I")


class JournalFull(Exception):
    """A transaction must record what is there before anything more fits."""


class Contents(NamedTuple):
    """What a transaction finds as it begins. `end` is the journal's position after `records`."""

    generation: int
    records: list[journal.Record]
    end: int
    listed: list[Assignment]
    waiting: list[int]
    """The workers that wait for a claim. Their last results are in `records`, or were recorded before."""


class Scoreboard:
    """One process's view. `timeout` is that of the lock."""

    def __init__(self, paths: Paths, timeout: float | None = None) -> None:
        self._paths = paths
        self._lock = Flock(paths.scoreboard_lock, timeout)
        self._is_open = False

    # Opening and closing

    def open(self) -> bool:
        """Whether there is a scoreboard to use. There is none before a supervisor of this release has started."""
        if not self._is_open or self._words[_REPLACED]:
            self._map_file()
        return self._is_open

    def require(self) -> None:
        if not self.open():
            raise PtaskdError(f"{self._paths.scoreboard} is missing or damaged; run 'ptaskd restart'")

    def create(self) -> None:
        """Make the file, unless a sound one is there. All of it is allocated, so that a full disk is no matter."""
        if not self.open():
            write_file(self._paths.scoreboard, struct.pack("Q", _THIS_FORMAT), size=_FILE_SIZE)
            self.open()
            self.reset()

    def reset(self) -> None:
        """Begin a new stream. No worker may be using the old one, and the store must have recorded it."""
        with self._lock:
            self._map[8:_LIST_START] = bytes(_LIST_START - 8)
            self._words[_STREAM] = int.from_bytes(os.urandom(8))
            self._words[_BOOT], self._words[_DIRECTORY] = self._origin()

    def restore(self) -> None:
        """Write a deleted file anew, and have every process move to it."""
        if not self._is_open:
            return
        with self._lock:
            write_file(self._paths.scoreboard, self._map[:])
            self._words[_REPLACED] = 1
        self.open()

    def close(self) -> None:
        self._lock.close()
        self._unmap()

    @property
    def stream(self) -> str:
        """Positions in the journal mean something only together with this name."""
        return f"{self._words[_STREAM]:016x}"

    def is_current(self) -> bool:
        """False after a reboot, and in a copy of the pool's directory."""
        return (self._words[_BOOT], self._words[_DIRECTORY]) == self._opened_in

    def has_workers(self) -> bool:
        """A live worker keeps using its mapping, even when the file has been deleted."""
        return bool(Slots(self._paths).workers())

    # What a worker does

    def report_and_take(self, worker: int, record: bytes | None, close: bool, take: bool) -> Assignment | None:
        """Append a record to the journal, close the ready list if asked to, and take its next entry if asked to.

        Raises JournalFull, with nothing changed, if `record` does not fit.
        """
        with self._lock:
            if self._words[_REPLACED]:
                self.open()
            if close:  # first, so that a kill cannot leave a failure on record and the list open
                self._close_list()
            if record:
                self._append(record, _JOURNAL_SIZE)
            words, word = self._words, _worker_word(worker)
            offset = words[_CURSOR] & _LIST_MASK
            if not take or offset >= words[_LIST_END] or words[word + _STATE] >= _PROMISED:
                return None
            start = _LIST_START + offset + _ENTRY_SIZE.size
            (size,) = _ENTRY_SIZE.unpack_from(self._map, _LIST_START + offset)
            entry = Assignment._make(marshal.loads(self._map[start : start + size]))
            try:
                started = journal.encode_start(entry.id, entry.token, entry.attempt, worker)
                self._append(started, _JOURNAL_SIZE, taken=_ENTRY_SIZE.size + size)
            except JournalFull:
                return None
            words[word + _STATE] = _BUSY
            return entry

    def has_entries(self) -> bool:
        return self.open() and self._words[_CURSOR] & _LIST_MASK < self._words[_LIST_END]

    def has_unrecorded(self) -> bool:
        return self._words[_CURSOR] >> _LIST_BITS > self._words[_JOURNAL_BASE]

    def peek(self) -> list[journal.Record]:
        """The journal without the lock, and so only a hint. It ends at a record that is being moved or written."""
        base = self._words[_JOURNAL_BASE]
        size = max(0, (self._words[_CURSOR] >> _LIST_BITS) - base)
        return journal.decode(self._map[_JOURNAL_START : _JOURNAL_START + size], base)

    def decline(self, task: int, token: str) -> None:
        with self._lock:
            self.open()
            self._decline(task, token)

    def take_delivery_or_wait(self, worker: int) -> tuple[int, str] | None:
        """The task and token that were delivered to a worker. Without any, the worker is marked as waiting for one."""
        word = _worker_word(worker)
        with self._lock:
            self.open()
            words = self._words
            if words[word + _STATE] == _DELIVERED:
                words[word + _STATE] = _BUSY
                return self._claim_of(worker)
            if words[word + _STATE] == _BUSY:
                words[_LAST_WAITER] = max(words[_LAST_WAITER], worker)
                words[word + _STATE] = _WAITING
        return None

    def withdraw(self, workers: Iterable[int]) -> None:
        """These workers want no task. A claim that one of them has not taken is declined."""
        if not self.open():
            return
        with self._lock:
            self.open()
            for worker in workers:
                self._take_back(worker, _BUSY)

    def is_cancelled(self, worker: int, token: str) -> bool:
        return self.open() and self._words[_worker_word(worker) + _CANCELLED_TOKEN] == int(token, 16)

    # What a transaction does, while it holds the store's lock

    def read(self, position: int, close: bool) -> Contents:
        """Begin a generation. Returns the journal from `position` on, and the entries that nobody has taken.

        A promise that an earlier transaction has not kept by now is taken back. With `close`, so is every claim that
        has been delivered and not taken, and the list is closed.
        """
        with self._lock:
            self.open()
            words = self._words
            words[_GENERATION] += 1
            if close:
                self._close_list()
            for worker in self._workers_in((_PROMISED, _DELIVERED) if close else (_PROMISED,)):
                self._take_back(worker, _WAITING)
            base, end = words[_JOURNAL_BASE], words[_CURSOR] >> _LIST_BITS
            position = max(position, base)
            data = self._map[_JOURNAL_START + position - base : _JOURNAL_START + max(end - base, 0)]
            entries, generation, waiting = self._untaken_entries(), words[_GENERATION], self.waiting_workers()
        return Contents(generation, journal.decode(data, position), end, decode_entries(entries), waiting)

    def waiting_workers(self) -> list[int]:
        return self._workers_in((_WAITING,))

    def undelivered_workers(self) -> list[int]:
        """The workers that have a claim and have not taken it."""
        return self._workers_in((_DELIVERED,))

    def promise(self, claims: dict[int, Assignment]) -> dict[int, Assignment]:
        """Promise each worker its claim, before the commit. Returns the promises; the other claims are declined."""
        promised = {}
        with self._lock:
            self.open()
            words = self._words
            for worker, claim in claims.items():
                if words[(word := _worker_word(worker)) + _STATE] == _WAITING:
                    words[word + _TASK], words[word + _TOKEN] = claim.id, int(claim.token, 16)
                    words[word + _STATE] = _PROMISED
                    promised[worker] = claim
                else:
                    self._decline(claim.id, claim.token)
        return promised

    def deliver(self, worker: int, claim: Assignment) -> None:
        """After the commit: let a worker take its claim, unless the promise was taken back meanwhile."""
        with self._lock:
            self.open()
            word = _worker_word(worker)
            if self._words[word + _STATE] == _PROMISED and self._claim_of(worker) == (claim.id, claim.token):
                self._words[word + _STATE] = _DELIVERED

    def publish(self, generation: int, recorded: int, entries: bytes) -> None:
        """After the commit: free the journal up to the position `recorded`, and add `entries` to the list."""
        with self._lock:
            self.open()
            words = self._words
            self._free_journal(recorded)
            if entries and words[_GENERATION] == generation:
                entries = self._untaken_entries() + entries
                words[_LIST_END] = 0  # so a kill in the next steps leaves the list empty
                self._map[_LIST_START : _LIST_START + len(entries)] = entries
                words[_CURSOR] &= ~_LIST_MASK
                words[_LIST_END] = len(entries)

    def room_in_list(self) -> int:
        return LIST_SIZE - max(0, self._words[_LIST_END] - (self._words[_CURSOR] & _LIST_MASK))

    def mark_cancelled(self, worker: int, token: str) -> None:
        if self.open():
            self._words[_worker_word(worker) + _CANCELLED_TOKEN] = int(token, 16)

    # Times and figures. Each is one word and needs no lock, so a frozen process cannot hold them up.

    @property
    def renewed_at(self) -> float:
        """The boot time at which the last successful renewal of the host's lease began."""
        self.open()
        return self._floats[_RENEWED_AT]

    def note_renewal(self, began: float) -> None:
        if self.open():
            self._floats[_RENEWED_AT] = max(self._floats[_RENEWED_AT], began)

    @property
    def last_attempt(self) -> tuple[int, float]:
        """The slot of the process that last tried to reach the store for this host, and the boot time of that."""
        self.open()
        return self._words[_DISPATCHER], self._floats[_ATTEMPTED_AT]

    def note_attempt(self, slot: int, now: float) -> None:
        if self.open():
            self._words[_DISPATCHER], self._floats[_ATTEMPTED_AT] = slot, now

    @property
    def dispatched_at(self) -> float:
        """The boot time at which the last successful dispatch began. All that was journalled before is recorded."""
        self.open()
        return self._floats[_DISPATCHED_AT]

    @property
    def pace(self) -> tuple[float, float]:
        """The recent rate in tasks a second, as of `dispatched_at`, and the seconds that a dispatch takes."""
        return self._floats[_RATE], self._floats[_DURATION]

    def note_dispatch(self, began: float, rate: float, duration: float) -> None:
        self._floats[_DISPATCHED_AT] = max(self.dispatched_at, began)
        self._floats[_RATE], self._floats[_DURATION] = rate, duration

    # The rest is called with the lock held, or needs none.

    def _append(self, payload: bytes, capacity: int, taken: int = 0) -> None:
        """Add a record, and in the same step move past `taken` bytes of the list."""
        cursor = self._words[_CURSOR]
        end = cursor >> _LIST_BITS
        record, offset = journal.frame(payload, end), end - self._words[_JOURNAL_BASE]
        if offset + len(record) > capacity:
            raise JournalFull
        self._map[_JOURNAL_START + offset : _JOURNAL_START + offset + len(record)] = record
        self._words[_CURSOR] = cursor + (len(record) << _LIST_BITS) + taken

    def _decline(self, task: int, token: str) -> None:
        self._append(journal.encode_decline(task, token), _JOURNAL_SIZE + _ROOM_FOR_DECLINES)

    def _take_back(self, worker: int, state: int) -> None:
        word = _worker_word(worker)
        if self._words[word + _STATE] >= _PROMISED:
            self._decline(*self._claim_of(worker))
        self._words[word + _STATE] = state

    def _free_journal(self, recorded: int) -> None:
        """Move the unrecorded rest to the front. That waits for a later call if the copy would overwrite its source."""
        words = self._words
        freed, rest = recorded - words[_JOURNAL_BASE], (words[_CURSOR] >> _LIST_BITS) - recorded
        if 0 <= rest <= freed:
            self._map.move(_JOURNAL_START, _JOURNAL_START + freed, rest)
            words[_JOURNAL_BASE] = recorded

    def _close_list(self) -> None:
        self._words[_GENERATION] += 1
        self._words[_LIST_END] = 0

    def _untaken_entries(self) -> bytes:
        return self._map[_LIST_START + (self._words[_CURSOR] & _LIST_MASK) : _LIST_START + self._words[_LIST_END]]

    def _claim_of(self, worker: int) -> tuple[int, str]:
        word = _worker_word(worker)
        return self._words[word + _TASK], f"{self._words[word + _TOKEN]:016x}"

    def _workers_in(self, states: Sequence[int]) -> list[int]:
        words = self._words
        return [each for each in range(1, words[_LAST_WAITER] + 1) if words[_worker_word(each) + _STATE] in states]

    def _origin(self) -> tuple[int, int]:
        return crc32(boot_id().encode()), os.stat(self._paths.state).st_ino

    def _map_file(self) -> None:
        try:
            descriptor = open_private(self._paths.scoreboard, os.O_RDWR)
        except FileNotFoundError:
            return
        try:
            if os.fstat(descriptor).st_size != _FILE_SIZE or not _is_sound(os.read(descriptor, 8 * _FIRST_WORKER_WORD)):
                return
            mapped = mmap.mmap(descriptor, _FILE_SIZE)
        finally:
            os.close(descriptor)
        self._unmap()
        self._map = mapped
        mapped.madvise(mmap.MADV_RANDOM)  # most of it is never used, and should take no memory
        with memoryview(self._map) as view:
            self._words, self._floats = view[:_LIST_START].cast("Q"), view[:_LIST_START].cast("d")
        self._opened_in, self._is_open = self._origin(), True

    def _unmap(self) -> None:
        if self._is_open:
            self._is_open = False
            self._words.release()
            self._floats.release()
            self._map.close()


def encode_entry(assignment: Assignment) -> bytes:
    payload = marshal.dumps(tuple(assignment), journal.MARSHAL_VERSION)
    return _ENTRY_SIZE.pack(len(payload)) + payload


def decode_entries(data: bytes, most: float = inf) -> list[Assignment]:
    entries, offset = list[Assignment](), 0
    while offset < len(data) and len(entries) < most:
        (size,) = _ENTRY_SIZE.unpack_from(data, offset)
        offset += _ENTRY_SIZE.size + size
        entries.append(Assignment._make(marshal.loads(data[offset - size : offset])))
    return entries


def _is_sound(header: bytes) -> bool:
    """A file that still has its name has not been replaced."""
    words = memoryview(header).cast("Q")
    return words[_FORMAT] == _THIS_FORMAT and not words[_REPLACED] and words[_LAST_WAITER] <= MAX_WORKERS


def _worker_word(worker: int) -> int:
    return _FIRST_WORKER_WORD + 4 * worker
