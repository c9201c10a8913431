"""`Client.future`: the future of a call that was submitted elsewhere. The open ones of a pool share one thread."""

import os
import threading
from functools import partial
from typing import Any, NamedTuple

from ptaskd.client.executor.background import Background
from ptaskd.client.executor.connection import Connection
from ptaskd.client.executor.future import TaskFuture
from ptaskd.client.executor.outcomes import read_outcome
from ptaskd.client.session import Session
from ptaskd.config.paths import Paths
from ptaskd.errors import UsageError


class _Followed(NamedTuple):
    background: Background
    futures: dict[int, TaskFuture[Any]]


_pools: dict[str, _Followed] = {}
_lock = threading.RLock()


def follow(paths: Paths, task: int) -> TaskFuture[Any]:
    with Session(paths) as session:
        session.task(task)
        if not session.store.calls.is_call(task):
            raise UsageError(f"task {task} is not a call of an Executor, so it has no future; use Client.wait")
        for ending in session.store.calls.endings([task]):
            future: TaskFuture[Any] = TaskFuture(None, task=task)
            future._set_outcome(read_outcome(session, ending))
            return future
    return _open_future(paths, task)


def _open_future(paths: Paths, task: int) -> TaskFuture[Any]:
    with _lock:
        pool = _pools.get(paths.directory)
        if pool is None or not pool.background.is_open():
            pool = _pools[paths.directory] = _Followed(Background(Connection(paths), submitter=None), {})
        if (future := pool.futures.get(task)) is None or future.done():
            future = pool.futures[task] = TaskFuture(pool.background, task=task)
            future.add_done_callback(partial(_forget, pool, task))
            pool.background.follow(future)
        return future


def _forget(pool: _Followed, task: int, future: object) -> None:
    with _lock:
        if pool.futures.get(task) is future:
            del pool.futures[task]
        if not pool.futures:
            pool.background.finish()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
