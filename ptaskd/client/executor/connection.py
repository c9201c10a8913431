"""An executor's hold on its pool, which is either a private one or a running one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING

from ptaskd.client.executor.private_pool import PrivatePool
from ptaskd.client.session import Session
from ptaskd.config.paths import Paths
from ptaskd.errors import StoreError

if TYPE_CHECKING:
    from ptaskd.client.executor.reuse import Reuse
    from ptaskd.store.calls import Watcher


class Connection:
    """Once the background thread has started, only that thread uses it."""

    def __init__(self, pool: PrivatePool | Paths, is_durable: bool = True) -> None:
        self._pool = pool
        self.private = pool if isinstance(pool, PrivatePool) else None
        self.is_durable = is_durable
        """False if the store ends with the executor, so that nothing needs to be synced."""
        self._resources = ExitStack()
        self._watcher: Watcher | None = None
        self._identity = ""

    @cached_property
    def session(self) -> Session:
        """The first use waits until a private pool has started."""
        return self._new_session()

    def watch(self) -> Watcher:
        """It tells of the tasks that end after the first call of this, so that must come before a submit."""
        if self._watcher is None:
            self._identity = self._store_identity()
            self._watcher = self.session.store.calls.watch()
        return self._watcher

    def check_same_store(self) -> None:
        """A store that was deleted and made anew gives the same ids to other tasks."""
        if not self.private and self._store_identity() != self._identity:
            raise StoreError(f"the store of {self.session.paths.directory} was replaced; submit the calls again")

    def disconnect(self) -> None:
        """Stop watching, and give back the connection to a server. No task may be open."""
        if self._watcher is not None:
            self._watcher.close()
            self._watcher = None
            self.session.store.disconnect()

    def workers(self) -> int:
        """How many calls can run at once, on all hosts."""
        if self.private:
            return self.private.workers
        session = self.session
        return sum(host.workers for host in session.store.hosts.all() if host.alive) or session.settings.workers

    def reuse(self, initializer: Callable[..., object] | None, initargs: Sequence[object]) -> Reuse:
        """The successes of the record. The threads that submit read them, through a session of their own."""
        from ptaskd.client.executor.reuse import ResultReader, Reuse

        calls = self._new_session().store.calls
        return Reuse(calls.successes(), ResultReader(calls).load, initializer, initargs)

    def close(self, stop: bool) -> None:
        """With `stop`, a private pool ends its running calls."""
        try:
            with self._resources:
                self.disconnect()
        finally:
            if self.private:
                self.private.close(stop)

    def _store_identity(self) -> str:
        identity, _ = self.session.store.queries.mark()
        return identity

    def _new_session(self) -> Session:
        paths = self._pool if isinstance(self._pool, Paths) else self._pool.paths
        return self._resources.enter_context(Session(paths))
