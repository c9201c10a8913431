"""The store: the record of all tasks, and the only SQL. It owns the clock.

Each method of its parts is one atomic operation. Inside `with store.transaction():` several commit as one.
"""

from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Self

from ptaskd.config.paths import SETTINGS, Paths
from ptaskd.config.settings import Settings
from ptaskd.errors import UsageError
from ptaskd.ipc.scoreboard import Scoreboard
from ptaskd.model.task import Task
from ptaskd.store.attempts import Attempts
from ptaskd.store.audit import Audit
from ptaskd.store.completion import Completion
from ptaskd.store.database import ACTIVITY_INTERVAL, Database
from ptaskd.store.enqueue import Enqueuer
from ptaskd.store.hosts import Hosts
from ptaskd.store.migrations import Migrations
from ptaskd.store.outbox import HookEvent, Outbox
from ptaskd.store.queries import Queries
from ptaskd.store.requests import Requests
from ptaskd.store.reservations import Reservations
from ptaskd.store.retention import Pruning
from ptaskd.store.stats import Stats
from ptaskd.store.transaction import Transaction

if TYPE_CHECKING:
    from ptaskd.model.obstacles import Obstacle
    from ptaskd.store.calls import Calls
    from ptaskd.store.changes import Changes
    from ptaskd.store.disk_usage import DiskUsage
    from ptaskd.store.dispatch import Dispatch
    from ptaskd.store.payloads import Payloads

__all__ = ["ACTIVITY_INTERVAL", "HookEvent", "Store", "Transaction"]

_EXCERPT = 1 << 20


class Store:
    """One thread's connection. It opens on first use, and again after a fork or a failure.

    With `timeout`, a wait for other writers ends in StoreBusy after that many seconds. Without
    `create`, a missing file is an error: a pool that runs must not begin again with an empty store.
    """

    def __init__(self, paths: Paths, settings: Settings, timeout: float | None = None, create: bool = True) -> None:
        self._database = database = _engine(paths, settings, timeout, create)
        self._paths = paths
        self._settings = settings
        self._completion = Completion(paths.directory, settings.on_finish is not None, settings.fail_fast)
        self.hosts = Hosts(database, settings, paths.directory)
        self.attempts = Attempts(database, paths, settings, self._completion)
        self.scoreboard = Scoreboard(paths, timeout)
        self.reservations = Reservations(database, settings, self.attempts, self.scoreboard, self.hosts)
        self.requests = Requests(database, settings.host, self.reservations)
        self.enqueue = Enqueuer(database, self._completion, self.hosts, self.reservations, lambda: self.payloads)
        self.queries = Queries(database, paths.directory)
        self.stats = Stats(database, settings.host)
        self.pruning = Pruning(database)
        self.audit = Audit(database, settings.host)
        self.outbox = Outbox(database, settings.host)
        self.migrations = Migrations(database, settings.host)
        self.is_shared = database.shared
        self.excerpt = _EXCERPT if self._database.shared else 0
        """How many bytes the store wants of each stream that is in files, for other hosts to read."""

    @cached_property
    def changes(self) -> "Changes":
        from ptaskd.store.changes import Changes

        return Changes(self._database, self._completion, self.hosts, self.reservations)

    @cached_property
    def dispatch(self) -> "Dispatch":
        from ptaskd.store.dispatch import Dispatch

        return Dispatch(self._database, self._settings, self.attempts, self.reservations, self.scoreboard)

    @cached_property
    def payloads(self) -> "Payloads":
        from ptaskd.store.payloads import Payloads

        return Payloads(self._database, self._paths)

    @cached_property
    def calls(self) -> "Calls":
        from ptaskd.store.calls import Calls

        return Calls(self._database, self._paths, self.payloads.blobs, self._completion, self.reservations)

    @cached_property
    def disk_usage(self) -> "DiskUsage":
        from ptaskd.store.disk_usage import DiskUsage

        return DiskUsage(self._database, self._paths)

    def join(self, inherits_workers: bool = False) -> None:
        """A supervisor begins: migrate the store and put this host on record, in one transaction."""
        self.migrations.join(self.hosts.join, inherits_workers)

    def transaction(self, durable: bool = False) -> AbstractContextManager[Transaction]:
        """The operations inside the block commit as one. With `durable`, they are on disk when it ends."""
        return self._database.write(durable)

    def unlocked_transaction(self) -> AbstractContextManager[Transaction]:
        """For writing rows that no other writer depends on. On a server, it does not wait for the store's lock."""
        return self._database.unlocked_write()

    def snapshot(self) -> AbstractContextManager[Transaction]:
        """The reads inside the block all see the same moment."""
        return self._database.read()

    def within(self, seconds: float) -> AbstractContextManager[None]:
        """Inside the block, a server that has not answered when `seconds` are up counts as away."""
        return self._database.within(seconds)

    def obstacles(self, task: Task) -> "list[Obstacle]":
        from ptaskd.store.obstacles import obstacles

        return obstacles(self._database, self._settings, self.attempts, task)

    def sync(self, idle: bool = False) -> None:
        self._database.sync(idle)

    def listen(self) -> int | None:
        return self._database.listen()

    def disconnect(self) -> None:
        """Give back the connection to a server, if there is one. The next operation makes another."""
        if self.is_shared:
            self._database.close()

    def close(self) -> None:
        self._database.close()
        self.scoreboard.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _engine(paths: Paths, settings: Settings, timeout: float | None, create: bool) -> Database:
    if settings.store is None:
        from ptaskd.store.sqlite import SQLite

        return SQLite(paths, timeout, create, settings.durable)
    try:
        from ptaskd.store.postgres import Postgres
    except ImportError as error:
        raise UsageError(
            f"{SETTINGS}: a PostgreSQL store needs psycopg ({error}); install it with pip install 'ptaskd[postgres]'"
        ) from None

    return Postgres(paths, settings.store, settings.lease, timeout)
