"""Payloads: the setups, functions and large arguments of calls, each stored once under its digest.

A payload's row is added by the transaction that adds the tasks that name it, and a trigger deletes it with the last of
them. So no prune can come between the two. A small payload is in that row. A large one is written as a blob beforehand.
A worker needs a file, so each host keeps *copies* of the payloads that are not files there already.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import NamedTuple
from zlib import crc32

from ptaskd.config.paths import Paths
from ptaskd.errors import StoreError, UsageError, describe
from ptaskd.model.calls import MAX_PAYLOAD, Buffer, decode_call, digest_of
from ptaskd.model.task import Draft
from ptaskd.store import schema
from ptaskd.store.blobs import UPLOAD_LASTS, Blobs, split
from ptaskd.store.database import Database
from ptaskd.store.transaction import Transaction
from ptaskd.system import flock
from ptaskd.system.files import open_private, remove
from ptaskd.system.process import boot_id

_LARGEST_IN_ROW = 64 << 10
_IN_ROWS_PER_SUBMIT = 16 << 20
"""How many bytes of payloads one submit may write under the store's lock. The rest become blobs."""
_TRIES = 5
_TRANSFERS_PER_HOST = 4
_COPIES_PER_TRANSACTION = 200

_IS_STORED = "SELECT 1 FROM payloads WHERE digest = ?"
_IS_UPLOADED = "SELECT 1 FROM blobs WHERE name = ? AND expires_at > 0"
_CONTENT = "SELECT content, blob, (SELECT size FROM blobs WHERE name = blob) FROM payloads WHERE digest = ?"
_ADD_RESULT = """INSERT INTO blobs (name, size, task) SELECT ?, ?, id FROM tasks WHERE id = ? FOR KEY SHARE
                 ON CONFLICT DO NOTHING"""


class _Use(NamedTuple):
    """The drafts from the index `first` to `last` all name the payload."""

    digest: str
    first: int
    last: int


class _Staged(NamedTuple):
    buffers: Sequence[memoryview]
    size: int


def _do_nothing() -> None:
    pass


class Payloads:
    def __init__(self, database: Database, paths: Paths) -> None:
        self._database = database
        self._paths = paths
        self.blobs = Blobs(database, paths)
        self._staged: dict[str, _Staged] = {}
        self._uploaded: dict[str, str] = {}
        """The blob that was written for each large payload of the present submit."""
        self._renew_at = 0.0
        self._has_tables = False

    # For the caller

    def put(self, buffers: Iterable[Buffer], digest: str | None = None) -> str:
        """Keep a payload for the next submit, which stores it unless the store has it. Returns its digest."""
        views = [memoryview(each).cast("B") for each in buffers if memoryview(each).nbytes]
        if (size := sum(map(len, views))) > MAX_PAYLOAD:
            raise UsageError(
                f"a function or the arguments of a call take {size:,} bytes, and the limit is {MAX_PAYLOAD >> 30} GiB; "
                "put the data in a file and pass its name"
            )
        digest = digest or digest_of(views)
        self._staged[digest] = _Staged(views, size)
        return digest

    def submit(self, drafts: Sequence[Draft], add_tasks: Callable[[], list[int]], durable: bool) -> list[int]:
        """Store the payloads and the keys of `drafts`, in one transaction with `add_tasks`, which returns their ids.

        It must not be called inside a transaction, whose lock would be held while blobs are written.
        """
        if any("unique" in draft.options for draft in drafts):
            raise UsageError("unique: a call of a Python function cannot have this option; leave it out")
        uses = _uses(drafts)
        try:
            for _ in range(_TRIES):
                self._upload(durable)
                with self._database.write(durable) as transaction:
                    if self._add_payloads(transaction, {use.digest for use in uses}):
                        _link(transaction, drafts, ids := add_tasks(), uses)
                        return ids
            raise StoreError("the data of a call was pruned while the call was being submitted; submit it again")
        finally:
            self._staged = {}
            self._discard_uploads()

    def _discard_uploads(self) -> None:
        """Delete the blobs that no transaction has taken. If that fails, they expire."""
        unused, self._uploaded = self._uploaded.values(), {}
        if unused:
            with suppress(StoreError, OSError):
                self._set_expiry(unused, None)
                while self.blobs.delete_garbage():
                    pass

    def _upload(self, durable: bool) -> None:
        """Write the large payloads that the store lacks."""
        self._discard_uploads()
        if not (large := self._too_large_for_rows()):
            return
        with self._database.read() as transaction:
            missing = _missing(transaction, large)
        names = {digest: os.urandom(12).hex() for digest in missing}
        self._uploaded.update(names)
        if names:
            with self._database.unlocked_write() as transaction:
                rows = [(name, self._staged[each].size, transaction.now + UPLOAD_LASTS) for each, name in names.items()]
                transaction.run_many("INSERT INTO blobs (name, size, expires_at) VALUES (?, ?, ?)", rows)
        self._renew_at = time.monotonic() + UPLOAD_LASTS / 4
        try:
            for digest, name in names.items():
                self.blobs.write(name, split(self._staged[digest].buffers), self._keep_uploads, durable)
        except OSError as error:
            raise StoreError(f"cannot store the data of a call: {describe(error)}; make room for it") from None

    def _add_payloads(self, transaction: Transaction, digests: Iterable[str]) -> bool:
        """Returns False, with nothing changed, if one has been pruned or has expired since `_upload`."""
        missing, large = _missing(transaction, digests), self._too_large_for_rows()
        blobs = {digest: self._uploaded.get(digest, "") for digest in missing if digest in large}
        uploaded = transaction.rows_for_each(_IS_UPLOADED, ((name,) for name in blobs.values()))
        if not (all(uploaded.values()) and self._staged.keys() >= set(missing)):
            return False
        transaction.run_many("UPDATE blobs SET expires_at = NULL WHERE name = ?", list(uploaded))
        transaction.run_many(
            "INSERT INTO payloads (digest, blob, content) VALUES (?, ?, ?)",
            [
                (each, blobs[each], None) if each in blobs else (each, None, b"".join(self._staged[each].buffers))
                for each in missing
            ],
        )

        def forget_taken() -> None:
            for digest in blobs:
                del self._uploaded[digest]

        transaction.on_commit(forget_taken)
        return True

    def _too_large_for_rows(self) -> set[str]:
        large, room = set(), _IN_ROWS_PER_SUBMIT
        for digest, staged in self._staged.items():
            if staged.size > min(_LARGEST_IN_ROW, room):
                large.add(digest)
            else:
                room -= staged.size
        return large

    def _keep_uploads(self) -> None:
        if time.monotonic() > self._renew_at:
            self._set_expiry(self._uploaded.values(), UPLOAD_LASTS)
            self._renew_at = time.monotonic() + UPLOAD_LASTS / 4

    def _set_expiry(self, names: Iterable[str], seconds: float | None) -> None:
        """It takes the lock, so that a commit in doubt settles first. A blob that such a commit took is left alone."""
        with self._database.write() as transaction:
            at = 0.0 if seconds is None else transaction.now + seconds
            statement = "UPDATE blobs SET expires_at = ? WHERE name = ? AND expires_at + 0 > 0"
            transaction.run_many(statement, [(at, name) for name in names])

    # For a worker. `tick` is called often during a transfer, and may raise to end it. It must not use the store.

    def local_path(self, digest: str, tick: Callable[[], None] = _do_nothing) -> str:
        """A file on this host with the payload. It stays for as long as a task names the payload."""
        copy = f"{self._paths.payload_copies}/{digest}.{self._boot}"
        if os.access(copy, os.F_OK):
            return copy
        with self._turn_to_transfer(digest, tick):
            if os.access(copy, os.F_OK):
                return copy
            with self._database.read() as transaction:
                rows = transaction.rows(_CONTENT, digest)
            if not rows:
                raise StoreError("the store has lost the function or the arguments of this call; submit it again")
            [(content, blob, size)] = rows
            if blob and not self._database.shared:
                return self.blobs.path(blob)
            _write_copy(copy, self.blobs.read_chunks(blob, size) if blob else [content], tick)
        return copy

    def publish_result(self, task: int, token: str, tick: Callable[[], None] = _do_nothing) -> None:
        """Make the file with an attempt's result readable from other hosts. Call it before the end is journalled."""
        if not self._database.shared:
            return
        with open(self._paths.call_result(task, token), "rb") as file, self._turn_to_transfer(token, tick):
            with self._database.unlocked_write() as transaction:
                transaction.run(_ADD_RESULT, token, os.fstat(file.fileno()).st_size, task)
            self.blobs.send_file(token, file, tick)

    @cached_property
    def _boot(self) -> str:
        """Copies are not synced, so those from before a reboot are not trusted."""
        return f"{crc32(boot_id().encode()):08x}"

    @contextmanager
    def _turn_to_transfer(self, name: str, tick: Callable[[], None]) -> Iterator[None]:
        """One worker fetches a payload for the whole host, and only a few are connected to the server at once."""
        os.makedirs(self._paths.payloads, 0o700, exist_ok=True)
        lock = f"{self._paths.state}/transfer.{crc32(name.encode()) % _TRANSFERS_PER_HOST}.lock"
        with ExitStack() as held:
            while True:
                with suppress(TimeoutError):
                    held.enter_context(flock.acquire(lock, 0))
                    break
                time.sleep(0.002)
                tick()
            if self._database.shared:
                held.callback(self._database.close)
            yield

    # For whoever prunes

    def free(self, copies: Sequence[str]) -> bool:
        """Delete those of `copies` that no task needs, and some blobs. Returns whether more blobs may be garbage."""
        if not self._has_tables:
            with self._database.read() as transaction:
                self._has_tables = int(transaction.value(schema.APPLIED)) >= schema.CALLS
        if not self._has_tables:
            return False
        self._delete_unused_copies(copies)
        return self.blobs.delete_garbage()

    def copies(self) -> list[str]:
        """The names of this host's copies, whole or not."""
        with suppress(FileNotFoundError):
            return os.listdir(self._paths.payload_copies)
        return []

    def _delete_unused_copies(self, names: Sequence[str]) -> None:
        """A copy loses its name under the store's lock, so no task can come to need it meanwhile."""
        for start in range(0, len(names), _COPIES_PER_TRANSACTION):
            digests = {name: name.partition(".")[0] for name in names[start : start + _COPIES_PER_TRANSACTION]}
            with self._database.read() as transaction:
                unused = _missing(transaction, digests.values())
            if not unused:
                continue
            with ExitStack() as afterwards, self._database.write() as transaction:
                confirmed = set(_missing(transaction, unused))
                for name in (name for name, digest in digests.items() if digest in confirmed):
                    unused_path = f"{self._paths.payload_copies}/unused.{os.urandom(8).hex()}"
                    with suppress(FileNotFoundError):
                        os.rename(f"{self._paths.payload_copies}/{name}", unused_path)
                        afterwards.callback(remove, unused_path)


def _uses(drafts: Sequence[Draft]) -> list[_Use]:
    """Tasks in a row mostly name the same setup and function, and so need no row of their own for those."""
    uses: list[_Use] = []
    for start in range(0, len(drafts), schema.LONGEST_USE):
        first: dict[str, int] = {}
        named: tuple[str, ...] = ()
        for index, draft in enumerate(some := drafts[start : start + schema.LONGEST_USE], start):
            before, named = named, _named_by(draft)
            if named != before:
                uses += [_Use(digest, first.pop(digest), index - 1) for digest in set(before) - set(named)]
                first = dict.fromkeys(named, index) | first
        uses += [_Use(digest, index, start + len(some) - 1) for digest, index in first.items()]
    return uses


def _named_by(draft: Draft) -> tuple[str, ...]:
    setup, (function, arguments) = draft.options["function"]["setup"], decode_call(draft.command)
    return (setup, function, arguments) if isinstance(arguments, str) else (setup, function)


def _link(transaction: Transaction, drafts: Sequence[Draft], ids: Sequence[int], uses: Sequence[_Use]) -> None:
    transaction.run_many(
        "INSERT INTO payload_uses (last, digest, first) VALUES (?, ?, ?)",
        [(ids[use.last], use.digest, ids[use.first]) for use in uses],
    )
    transaction.run_many(
        "INSERT INTO call_keys (task, keys) VALUES (?, ?)",
        [(task, draft.keys) for task, draft in zip(ids, drafts, strict=True) if draft.keys is not None],
    )


def _missing(transaction: Transaction, digests: Iterable[str]) -> list[str]:
    found = transaction.rows_for_each(_IS_STORED, ((digest,) for digest in digests))
    return [digest for (digest,), rows in found.items() if not rows]


def _write_copy(path: str, chunks: Iterable[bytes], tick: Callable[[], None]) -> None:
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    unfinished = f"{path}.part"
    try:
        with open(unfinished, "wb", opener=open_private) as file:
            for chunk in chunks:
                file.write(chunk)
                tick()
        os.rename(unfinished, path)
    finally:
        remove(unfinished)
