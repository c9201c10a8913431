"""`ptaskd.Executor`: a `concurrent.futures.Executor` whose calls are tasks."""

from __future__ import annotations

import concurrent.futures
import os
import weakref
from collections.abc import Callable, Coroutine, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, Unpack, overload

from ptaskd.client.executor import exiting
from ptaskd.client.executor.future import TaskFuture
from ptaskd.client.executor.mapping import ordered_results
from ptaskd.client.executor.private_pool import PrivatePool
from ptaskd.client.executor.task_options import CallOptions, check_arguments, parse_call_options
from ptaskd.config.paths import Paths

if TYPE_CHECKING:
    from ptaskd.client.executor.pickling import Item

P = ParamSpec("P")
T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """Calls functions in a pool of its own, like ProcessPoolExecutor. `Client.executor` uses a running pool instead.

    Task options, such as `timeout` and `retries`, apply to each call. With a `record` directory, a later run returns
    the stored results of the calls that succeeded. `mp_context` is ignored.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        record: str | os.PathLike[str] | None = None,
        gpus: Iterable[int | str] | None = None,
        **options: Unpack[CallOptions],
    ) -> None:
        check_arguments(max_workers, initializer, max_tasks_per_child)
        parsed = parse_call_options(options, is_private=True)
        pool = PrivatePool(max_workers, record, gpus, parsed.get("needs"))
        try:
            self._open(pool, initializer, tuple(initargs), max_tasks_per_child, parsed, record is not None)
        except BaseException:
            pool.close(stop=True)
            raise

    @classmethod
    def _on_running_pool(
        cls,
        paths: Paths,
        initializer: Callable[..., object] | None,
        initargs: Iterable[Any],
        max_tasks_per_child: int | None,
        options: CallOptions,
    ) -> Self:
        check_arguments(None, initializer, max_tasks_per_child)
        parsed = parse_call_options(options, is_private=False)
        executor = cls.__new__(cls)
        executor._open(paths, initializer, tuple(initargs), max_tasks_per_child, parsed, has_record=False)
        return executor

    def _open(
        self,
        pool: PrivatePool | Paths,
        initializer: Callable[..., object] | None,
        initargs: tuple[Any, ...],
        max_calls: int | None,
        options: dict[str, Any],
        has_record: bool,
    ) -> None:
        # These take a while to import, and meanwhile a private pool starts.
        from ptaskd.client.executor import pickling
        from ptaskd.client.executor.background import Background
        from ptaskd.client.executor.caller import Caller
        from ptaskd.client.executor.connection import Connection
        from ptaskd.client.executor.submitter import Submitter

        connection = Connection(pool, is_durable=has_record or isinstance(pool, Paths))
        try:
            submitter = Submitter(connection, pickling.dump_setup(initializer, initargs), max_calls, options)
            if isinstance(pool, Paths):
                submitter.check()
            reuse = connection.reuse(initializer, initargs) if has_record else None
            self._max_workers = connection.workers()
            """Dask reads this, to know how many calls to keep submitted."""
            self._background = Background(connection, submitter)
        except BaseException:
            connection.close(stop=True)
            raise
        self._caller = Caller(self._background, reuse)
        weakref.finalize(self, self._background.finish).atexit = False

    @overload
    def submit(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> TaskFuture[T]: ...

    @overload
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> TaskFuture[T]: ...

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> TaskFuture[Any]:
        """Pickle the call as it is now, and return its future. If it cannot be pickled, only that future fails."""
        return self._caller.submit(fn, args, kwargs)

    @overload
    def map(
        self,
        fn: Callable[..., Coroutine[Any, Any, T]],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]: ...

    @overload
    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]: ...

    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[Any]:
        """The results in order. Each `chunksize` items are one task, and `buffersize` limits the tasks ahead."""
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if buffersize is not None and not isinstance(buffersize, int):
            raise TypeError("buffersize must be an integer or None")
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be None or > 0")
        self._background.check_open()
        chunks = self._chunks(zip(*iterables, strict=False), chunksize)
        return ordered_results(self._background, self._caller.submit_chunks(fn, chunks), timeout, buffersize)

    def _chunks(self, arguments: Iterator[tuple[Any, ...]], size: int) -> Iterator[list[Item]]:
        """Being a method, this keeps the executor from being dropped while a map has more to submit."""
        while chunk := list(islice(arguments, size)):
            yield [(args, {}) for args in chunk]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. Ctrl-C during the wait ends a private pool; on a running pool, the calls go on."""
        self._background.finish()
        with exiting.aborting_on_interrupt(self._background):
            if cancel_futures:
                self._background.cancel(None)
            if wait:
                self._background.wait()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self._background.abort()
        else:
            self.shutdown()

    def __reduce__(self) -> Any:
        raise TypeError("an Executor cannot be pickled; a call that needs one must make its own")
