"""Finds the calls that succeeded in earlier runs with the same `record`, so that they are not made again.

Each task carries a key for each item of its chunk. When a run begins, the keys of the record's successes are read into
an index, and each of them answers one call: of three equal calls with two successes, one is made. Values stay in the
store until they are asked for.
"""

import pickle
import struct
import sys
import threading
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from ptaskd.client.executor.keys import Hasher
from ptaskd.client.executor.pickling import load_results
from ptaskd.model.task import State
from ptaskd.store.calls import Calls, Ending

KEY_SIZE = 16
NO_KEY = bytes(KEY_SIZE)
"""The key of a call that cannot be told from others, and so is never reused."""

_ENTRY = struct.Struct(f"{KEY_SIZE}sqI")
"""A key, the id of a task, and the position of the item in its chunk."""
_LOADED_CHUNKS = 16
"""The results of so many chunks stay unpickled, for the other items in them."""
_READ_AHEAD = 256


class Stored(NamedTuple):
    task_id: int
    value: Any


class Reuse:
    """Any thread may use it."""

    def __init__(
        self,
        successes: Iterable[tuple[int, bytes]],
        load: Callable[[int], list[Any]],
        initializer: Callable[..., object] | None,
        initargs: Iterable[object],
    ) -> None:
        """`successes` are the id and the joined keys of each task that succeeded, in the order of the ids.

        `load` gives the results of such a task, and raises UnpicklingError or OSError if they are of no use any more.
        """
        self._index = _Index(successes)
        self._load = load
        self._loaded: OrderedDict[int, list[Any]] = OrderedDict()
        self._lock = threading.RLock()  # Unpickling runs the user's code, which may submit.
        self._functions, self._arguments = Hasher(), Hasher()
        [self._setup] = _digests(Hasher(), [(sys.implementation.cache_tag, initializer, tuple(initargs))])

    def function_key(self, function: Callable[..., object]) -> bytes:
        """Take it whenever the function is pickled, since the values in its closure may have changed."""
        [digest] = _digests(self._functions, [function])
        return NO_KEY if NO_KEY in (self._setup, digest) else self._setup + digest

    def keys(self, function_key: bytes, items: Sequence[tuple[tuple[Any, ...], dict[str, Any]]]) -> list[bytes]:
        """A key for each item. Take them when the items are pickled, with no code of the caller's in between."""
        if function_key == NO_KEY:
            return [NO_KEY] * len(items)
        digests = _digests(self._arguments, [(*args, kwargs or None) for args, kwargs in items])
        return [NO_KEY if digest == NO_KEY else sha256(function_key + digest).digest()[:KEY_SIZE] for digest in digests]

    def take(self, key: bytes) -> Stored | None:
        """Use up one success with this key. None means that the call has to be made."""
        with self._lock:
            while place := self._index.pop(key):
                task_id, position = place
                results = self._results(task_id)
                if position < len(results):
                    value, results[position] = results[position], None
                    return Stored(task_id, value)
            return None

    def _results(self, task_id: int) -> list[Any]:
        if task_id in self._loaded:
            self._loaded.move_to_end(task_id)
            return self._loaded[task_id]
        try:
            results = self._load(task_id)
        except (pickle.UnpicklingError, OSError):
            results = []
        self._loaded[task_id] = results
        if len(self._loaded) > _LOADED_CHUNKS:
            self._loaded.popitem(last=False)
        return results


class ResultReader:
    """Reads the results of tasks that have succeeded. While they are asked for in order, it reads many at a time."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._endings: dict[int, Ending] = {}
        self._previous = 0

    def load(self, task_id: int) -> list[Any]:
        """There are none if the task has been pruned."""
        if task_id not in self._endings:
            count = _READ_AHEAD if 0 < task_id - self._previous <= _READ_AHEAD else 1
            self._endings = {ending.task: ending for ending in self._calls.endings(range(task_id, task_id + count))}
        self._previous = task_id
        ending = self._endings.get(task_id)
        if ending is None or ending.state != State.SUCCEEDED or not (value := self._calls.open_value(ending)):
            return []
        with value:
            return load_results(value)


class _Index:
    """Where the result for each key is. Entries are packed into buckets, so a million take about 50 MB."""

    def __init__(self, successes: Iterable[tuple[int, bytes]]) -> None:
        self._buckets: defaultdict[bytes, bytearray] = defaultdict(bytearray)
        for task_id, keys in successes:
            for position in range(len(keys) // KEY_SIZE):
                key = keys[position * KEY_SIZE : (position + 1) * KEY_SIZE]
                if key != NO_KEY:
                    self._buckets[key[:2]] += _ENTRY.pack(key, task_id, position)

    def pop(self, key: bytes) -> tuple[int, int] | None:
        """Remove the earliest entry with this key, and return its task and position."""
        bucket = self._buckets.get(key[:2])
        if key == NO_KEY or not bucket or (start := bucket.find(key)) < 0:
            return None
        _, task_id, position = _ENTRY.unpack_from(bucket, start)
        del bucket[start : start + _ENTRY.size]
        return task_id, position


def _digests(hasher: Hasher, values: list[object]) -> list[bytes]:
    try:
        return hasher.digests(values)
    except Exception as error:  # Taking an object apart runs its own code.
        if len(values) > 1:
            return [digest for value in values for digest in _digests(hasher, [value])]
        warnings.warn(f"a call will not be reused from the record, since it has no key: {error}", RuntimeWarning, 2)
        return [NO_KEY]
