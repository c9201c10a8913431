"""Pickling what the decorators of `functools` make of a script's functions, which cloudpickle cannot copy.

The caller uses this too. The pickles name only the standard library.
"""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary


class _Decorator:
    """It is unpickled as `lru_cache(maxsize, typed)`."""

    def __init__(self, maxsize: int | None, typed: bool) -> None:
        self._parameters = maxsize, typed

    def __reduce__(self) -> Any:
        return functools.lru_cache, self._parameters


def _reduce_function(cached: Any) -> Any:
    """One that can be imported is only named. A copy begins with an empty cache."""
    name = getattr(cached, "__qualname__", "")
    found = sys.modules.get(cached.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is cached and cached.__module__ != "__main__":
        return name
    attributes = {key: value for key, value in vars(cached).items() if key != "cache_parameters"}
    return operator.call, (_Decorator(**cached.cache_parameters()), cached.__wrapped__), attributes


def _reduce_property(cached: Any) -> Any:
    """In Python 3.11 it holds a lock."""
    return functools.cached_property, (cached.func,), {"attrname": cached.attrname}


REDUCERS: dict[type, Callable[[Any], Any]] = {
    type(functools.cache(abs)): _reduce_function,
    functools.cached_property: _reduce_property,
    WeakKeyDictionary: lambda cache: (WeakKeyDictionary, (dict(cache),)),  # `singledispatch` keeps one
}
