"""Pickling what the decorators of `functools` make of a script's functions, which cloudpickle cannot copy.

The caller uses this too. The pickles name only the standard library.
"""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary


class DeferredCall:
    """Unpickling it calls `function`, and gives what that returns."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


def _reduce_function(cached: Any) -> Any:
    """One that can be imported is only named. A copy begins with an empty cache."""
    name = getattr(cached, "__qualname__", "")
    found = sys.modules.get(cached.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is cached and cached.__module__ != "__main__":
        return name
    attributes = {key: value for key, value in vars(cached).items() if key != "cache_parameters"}
    parameters = cached.cache_parameters()
    decorator = DeferredCall(functools.lru_cache, parameters["maxsize"], parameters["typed"])
    return operator.call, (decorator, cached.__wrapped__), attributes


def _reduce_property(cached: Any) -> Any:
    """In Python 3.11 it holds a lock."""
    return functools.cached_property, (cached.func,), {"attrname": cached.attrname}


REDUCERS: dict[type, Callable[[Any], Any]] = {
    type(functools.cache(abs)): _reduce_function,
    functools.cached_property: _reduce_property,
    WeakKeyDictionary: lambda cache: (WeakKeyDictionary, (dict(cache),)),  # `singledispatch` keeps one
}
