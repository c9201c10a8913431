"""The SQLite engine. Writers queue on a flock in the kernel, not on SQLite's sleeping busy handler."""

import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from math import inf
from weakref import WeakSet

from ptaskd.config.paths import Paths
from ptaskd.errors import StoreBusy, StoreError, describe
from ptaskd.store import schema
from ptaskd.store.database import Database
from ptaskd.store.transaction import Access, Row, Transaction
from ptaskd.system.files import open_private, remove, sync_file
from ptaskd.system.flock import Flock
from ptaskd.system.fork_guard import ForkGuard

_PAGE = 2048
_NEW_FILE = f"PRAGMA page_size = {_PAGE}; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = MEMORY"
_EACH_CONNECTION = """
    PRAGMA secure_delete = ON;
    PRAGMA cache_size = -512;
    PRAGMA temp_store = MEMORY;
    PRAGMA wal_autocheckpoint = 32768;
    PRAGMA journal_size_limit = 33554432;
"""
_BUSY_MILLISECONDS = 10_000
_LONG_LOG = 12_000
"""The pages of log at which it is worth holding up the writers for two flushes, so that it starts over."""
_PAGES_PER_SHRINK = 500
_LONGEST_PATH = 500
"""SQLite takes 512 bytes, less room for "-journal", and a new store begins with ".new" on its name."""

_CONNECTED: WeakSet["SQLite"] = WeakSet()


def _close_all() -> None:
    for database in list(_CONNECTED):
        database.close()


# A connection must not cross a fork: the child would believe that it holds its parent's file locks.
# So a fork waits for transactions in other threads, and every connection is closed first.
_FORKS = ForkGuard(before_fork=_close_all)


class SQLite(Database):
    shared = False

    def __init__(self, paths: Paths, timeout: float | None, create: bool, durable: bool) -> None:
        super().__init__(paths)
        self._durable = durable
        self._synchronous = f"PRAGMA synchronous = {'NORMAL' if durable else 'OFF'};"
        self._path = paths.database
        self._may_create = create
        self._lock = Flock(paths.store_lock, timeout)
        self._connection: sqlite3.Connection | None = None
        self._log_at_open: list[int | None] = []

    def _begin(self, access: Access) -> Transaction:
        with ExitStack() as locks:
            locks.enter_context(_FORKS.held_off())
            if self._connection is not None and self._log_identity() != self._log_at_open:
                self._leave_deleted_log()
            if self._connection is None:
                self._open()
            if access is not Access.READ:
                locks.enter_context(self._lock)
            return _Transaction(self, access, locks)

    def execute(self, statement: str, parameters: Sequence[object] = ()) -> list[Row]:
        try:
            return (self._connection or self._connect()).execute(statement, parameters).fetchall()
        except sqlite3.Error as error:
            raise self._explain(error) from None

    def execute_many(self, statement: str, rows: Sequence[Row]) -> None:
        try:
            (self._connection or self._connect()).executemany(statement, rows)
        except sqlite3.Error as error:
            raise self._explain(error) from None

    def sync(self, idle: bool = False) -> None:
        with _FORKS.held_off():
            self.sync_log()
            [(_, pages, _)] = self.execute("PRAGMA wal_checkpoint(PASSIVE)")
            if pages < _LONG_LOG and not idle:
                return
            with self._lock:  # the log starts over only once a checkpoint has caught up with the writers
                self.execute("PRAGMA busy_timeout = 0")
                try:
                    self.execute(f"PRAGMA wal_checkpoint({'TRUNCATE' if idle else 'PASSIVE'})")
                finally:
                    self.execute(f"PRAGMA busy_timeout = {_BUSY_MILLISECONDS}")

    def shrink(self) -> bool:
        with _FORKS.held_off(), self._lock:
            try:
                (self._connection or self._connect()).executescript(f"PRAGMA incremental_vacuum({_PAGES_PER_SHRINK})")
            except sqlite3.Error as error:
                raise self._explain(error) from None
            [(free_pages,)] = self.execute("PRAGMA freelist_count")
            return bool(free_pages)

    def copy_to(self, path: str) -> None:
        """Write the store as it is now to a new file, holding up no writer. Trouble with that file is an OSError."""
        try:
            with closing(sqlite3.connect(path)) as copy:
                copy.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
                with self.read():
                    (self._connection or self._connect()).backup(copy)
                [(verdict,)] = copy.execute("PRAGMA quick_check(1)")
        except sqlite3.OperationalError as error:
            raise OSError(str(error)) from None
        except sqlite3.Error as error:
            raise self._explain(error) from None
        if verdict != "ok":
            raise self._damaged(verdict.splitlines()[-1])

    def close(self) -> None:
        with _FORKS.held_off():
            if self._connection is not None:
                self._connection.close()
                self._connection = None
            _CONNECTED.discard(self)
            self._lock.close()
            super().close()

    def sync_log(self) -> None:
        """What `synchronous = FULL` would do in a commit, but without holding up other writers."""
        if not self._durable:
            return
        try:
            sync_file(f"{self._path}-wal")
        except FileNotFoundError:
            pass  # the last connection to close has moved it into the database, and synced that
        except OSError as error:
            raise StoreError(f"cannot sync {self._path}: {describe(error)}") from None

    def _open(self) -> None:
        if self._may_create and not os.path.lexists(self._path):
            with self._lock:
                if not os.path.lexists(self._path):
                    self._create()
        self._connect()
        try:
            [(version,)] = self.execute(schema.STORED_VERSION)
            schema.check_version(int(version), self._path)
        except BaseException:
            self.close()
            raise

    def _log_identity(self) -> list[int | None]:
        """The inodes of the write-ahead log and its index. All connections must share the same two."""
        return [_inode(f"{self._path}-wal"), _inode(f"{self._path}-shm")]

    def _leave_deleted_log(self) -> None:
        """Commits to a deleted log would be lost with the last connection, so they move into the store first."""
        log, index = self._log_identity()
        if log in (None, self._log_at_open[0]) and index in (None, self._log_at_open[1]):
            with self._lock:
                self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self.close()

    def _create(self) -> None:
        """The file appears with its tables in it. So an empty file is a damaged store, never a new one."""
        new_file = f"{self._path}.new"
        with ExitStack() as cleanup:
            for leftover in (new_file, f"{self._path}-wal", f"{self._path}-shm"):
                remove(leftover)
            cleanup.callback(remove, new_file)
            os.close(open_private(new_file, os.O_CREAT | os.O_EXCL))
            try:
                with closing(sqlite3.connect(new_file, isolation_level=None)) as connection:
                    connection.executescript(_NEW_FILE if self._durable else self._synchronous + _NEW_FILE)
                    for statement in ("BEGIN", *schema.statements(0, schema.SQLITE), "COMMIT"):
                        connection.execute(statement)
                    connection.executescript("PRAGMA journal_mode = WAL")
            except sqlite3.Error as error:
                raise self._explain(error) from None
            os.rename(new_file, self._path)
        if self._durable:
            sync_file(os.path.dirname(self._path))

    def _connect(self) -> sqlite3.Connection:
        if os.path.islink(self._path) or not os.path.isfile(self._path):
            raise StoreError(f"{self._path} is missing, or is a link; put the store itself there")
        if not (size := os.path.getsize(self._path)):  # SQLite would delete the log, which may still hold tasks
            raise self._damaged("it is empty")
        if size % _PAGE and not os.path.exists(f"{self._path}-wal"):  # SQLite would read the missing end as zeros
            raise self._damaged("it is cut short")
        try:
            connection = sqlite3.connect(
                os.path.realpath(self._path),
                timeout=min(_BUSY_MILLISECONDS / 1000, max(0, (self._deadline or inf) - time.monotonic())),
                isolation_level=None,
                check_same_thread=False,
            )
            connection.executescript(self._synchronous + _EACH_CONNECTION)
            self._log_at_open = self._log_identity()
        except sqlite3.Error as error:
            raise self._explain(error) from None
        self._connection = connection
        _CONNECTED.add(self)
        return connection

    def _explain(self, error: sqlite3.Error) -> StoreError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) or "no such table" in str(error):
            return self._damaged(str(error))
        if code == sqlite3.SQLITE_BUSY:
            return StoreBusy(f"another program keeps {self._path} locked; close it")
        if code == sqlite3.SQLITE_CANTOPEN and len(os.fsencode(os.path.realpath(self._path))) > _LONGEST_PATH:
            return StoreError(
                f"SQLite cannot open {self._path}, which is longer than {_LONGEST_PATH} bytes; "
                "use a directory with a shorter path"
            )
        if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            return StoreError(f"cannot write {self._path} ({error}); if the disk is full, make room on it")
        return StoreError(f"cannot use {self._path}: {error}")

    def _damaged(self, symptom: str) -> StoreError:
        return StoreError(
            f"{self._path} is damaged ({symptom}); restore it from a backup, "
            "or move it and its -wal file away to begin with an empty store"
        )


class _Transaction(Transaction):
    """Once it has begun, it takes over `locks`, and releases them when it ends."""

    def __init__(self, database: SQLite, access: Access, locks: ExitStack) -> None:
        super().__init__(access)
        self._database = database
        try:
            self.run("BEGIN" if access is Access.READ else "BEGIN IMMEDIATE")
        except BaseException:
            self._undo()
            raise
        self._now = time.time()
        self._is_open = True
        self._locks = locks.pop_all()

    @property
    def now(self) -> float:
        return self._now

    def rows(self, statement: str, *parameters: object) -> list[Row]:
        return self._database.execute(statement, parameters)

    def run(self, statement: str, *parameters: object) -> None:
        self._database.execute(statement, parameters)

    def run_many(self, statement: str, rows: Sequence[Row]) -> None:
        self._database.execute_many(statement, rows)

    def commit(self) -> None:
        self.run("COMMIT")
        self._is_open = False
        self._run_commit_callbacks()
        self._locks.close()
        if self.access is Access.DURABLE_WRITE:
            self._database.sync_log()

    def rollback(self) -> None:
        with self._locks:
            if self._is_open:
                self._undo()

    def _undo(self) -> None:
        with suppress(StoreError):
            self.run("ROLLBACK")


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None
