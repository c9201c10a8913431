"""An executor's hold on its pool, which is either a private one or a running one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ptaskd.client.executor import pickling
from ptaskd.client.executor.private_pool import PrivatePool
from ptaskd.client.session import Session
from ptaskd.config.paths import Paths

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

    @cached_property
    def session(self) -> Session:
        """The first use waits until a private pool has started."""
        return self._new_session()

    def open(self) -> None:
        """Begin to watch for endings, which must come before the first submit. It does nothing the second time."""
        if not hasattr(self, "watcher"):
            self.watcher: Watcher = self._resources.enter_context(closing(self.session.store.calls.watch()))

    def workers(self) -> int:
        """How many calls can run at once, on all hosts."""
        if self.private:
            return self.private.workers
        session = self.session
        return sum(host.workers for host in session.store.hosts.all() if host.alive) or session.settings.workers

    def reuse(self, initializer: Callable[..., object] | None, initargs: Sequence[object]) -> Reuse:
        """The successes of the record. The threads that submit read them, through a session of their own."""
        from ptaskd.client.executor.reuse import Reuse

        calls = self._new_session().store.calls

        def load(task: int) -> list[Any]:
            for ending in calls.endings([task]):
                if value := calls.open_value(ending):
                    with value:
                        return pickling.load_results(value)
            return []

        return Reuse(calls.successes(), load, initializer, initargs)

    def close(self, stop: bool) -> None:
        """With `stop`, a private pool ends its running calls."""
        try:
            self._resources.close()
        finally:
            if self.private:
                self.private.close(stop)

    def _new_session(self) -> Session:
        paths = self._pool if isinstance(self._pool, Paths) else self._pool.paths
        return self._resources.enter_context(Session(paths))
