"""The part of a submit that happens in the caller's thread: pickling the call, or finding its result in the record."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from ptaskd.client.executor.background import Background
from ptaskd.client.executor.functions import FunctionPickles
from ptaskd.client.executor.future import TaskFuture
from ptaskd.client.executor.labels import label
from ptaskd.client.executor.pickling import Item, Payload, Pickled, dump_arguments

if TYPE_CHECKING:
    from ptaskd.client.executor.reuse import Reuse


class _Function(NamedTuple):
    original: Callable[..., object]
    pickled: Payload
    key: bytes


class Caller:
    def __init__(self, background: Background, reuse: Reuse | None) -> None:
        self._background = background
        self._reuse = reuse
        self._pickles = FunctionPickles()

    def submit(self, function: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]) -> TaskFuture[Any]:
        self._background.check_open()
        try:
            prepared = self._prepare(function)
        except Exception as error:
            return self._failed(error)
        [future] = self._submit(prepared, [(args, kwargs)], is_chunk=False)
        return future

    def submit_chunks(self, function: Callable[..., object], chunks: Iterator[list[Item]]) -> Iterator[TaskFuture[Any]]:
        """Futures of lists, which together are the results of all items in order."""
        prepared = None
        for chunk in chunks:
            try:
                prepared = prepared or self._prepare(function)
            except Exception as error:
                yield self._failed(error)
                return
            yield from self._submit(prepared, chunk, is_chunk=True)

    def _prepare(self, function: Callable[..., object]) -> _Function:
        key = self._reuse.function_key(function) if self._reuse else b""
        return _Function(function, self._pickles.dump(function, key), key)

    def _submit(self, function: _Function, items: list[Item], is_chunk: bool) -> list[TaskFuture[Any]]:
        """There is one future, unless the record has the results of only some items."""
        if self._reuse is None:
            return [self._send(function, items, b"", is_chunk)]
        keys = self._reuse.keys(function.key, items)
        stored = [self._reuse.take(key) for key in keys]
        futures = []
        for is_missing, group in groupby(range(len(items)), lambda index: stored[index] is None):
            indexes = list(group)
            run = slice(indexes[0], indexes[-1] + 1)
            if is_missing:
                futures.append(self._send(function, items[run], b"".join(keys[run]), is_chunk))
            else:
                found = [each for each in stored[run] if each is not None]
                futures.append(TaskFuture(None, is_chunk, found[0].task_id))
                futures[-1]._set_outcome([each.value for each in found])
        return futures

    def _send(self, function: _Function, items: list[Item], keys: bytes, is_chunk: bool) -> TaskFuture[Any]:
        try:
            arguments = dump_arguments(items)
        except Exception as error:
            return self._failed(error)
        future: TaskFuture[Any] = TaskFuture(self._background, is_chunk)
        self._background.submit(future, Pickled(label(function.original, items), function.pickled, arguments, keys))
        return future

    def _failed(self, error: Exception) -> TaskFuture[Any]:
        future: TaskFuture[Any] = TaskFuture(None)
        future.set_exception(error)
        return future
