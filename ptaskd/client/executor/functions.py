"""Pickling a function once for many submits, and again as soon as that pickle would be out of date.

A function of `__main__`, a lambda or a closure is pickled with the globals and closure variables that it uses, and a
notebook changes those between two submits. So each submit checks that all of them are still bound to the same
objects, and that the small mutable ones among these still have the same content.
"""

import io
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from weakref import WeakKeyDictionary

from ptaskd.client.executor import pickling
from ptaskd.client.executor.pickling import Payload

MAX_COMPARED = 64 << 10
"""A variable whose pickle is larger counts as changed only when it is rebound."""

_UNBOUND = object()
_COMPARED_BY_IDENTITY = (type, FunctionType, BuiltinFunctionType, CodeType, ModuleType, property)


class FunctionPickles:
    """The latest pickle of each function, for as long as the function lives."""

    def __init__(self) -> None:
        self._snapshots: WeakKeyDictionary[FunctionType, _Snapshot] = WeakKeyDictionary()

    def dump(self, function: Callable[..., object], key: bytes) -> Payload:
        """A bound method, a partial or a callable object holds data, so it is pickled each time, like an argument.

        `key` is the function's key in a record. A pickle is never used under another key than its own.
        """
        if isinstance(function, BuiltinFunctionType) and isinstance(function.__self__, ModuleType):
            return _dump_builtin(function)
        if not isinstance(function, FunctionType):
            return Payload.of(pickling.dump(function))
        snapshot = self._snapshots.get(function)
        if snapshot is None or snapshot.key != key or not snapshot.is_current(function):
            snapshot = self._snapshots[function] = _Snapshot(function, key)
        return snapshot.pickled


@lru_cache
def _dump_builtin(function: BuiltinFunctionType) -> Payload:
    return Payload.of(pickling.dump(function))


class _Snapshot:
    """A function's pickle, and the objects that it was made from. It does not keep the function alive."""

    def __init__(self, function: FunctionType, key: bytes) -> None:
        self.key = key
        pickler = pickling.Pickler(output := io.BytesIO(), pickling.PROTOCOL)
        pickler.dump_or_explain(function)
        self.pickled = Payload.of(output.getvalue())
        self._own_names = _names(function) if function in pickler.copied else None
        self._others = [(each, _names(each)) for each in pickler.copied if each is not function]
        self._bound = self._bindings(function)
        self._mutable = [value for value in self._bound if _may_change(value) and _is_small(value)]
        self._content = pickling.dump(self._mutable)

    def is_current(self, function: FunctionType) -> bool:
        bound = self._bindings(function)
        if len(bound) != len(self._bound) or not all(map(operator.is_, bound, self._bound)):
            return False
        return not self._mutable or pickling.dump(self._mutable) == self._content

    def _bindings(self, function: FunctionType) -> list[object]:
        bound = [] if self._own_names is None else _bindings(function, self._own_names)
        for owner, names in self._others:
            bound += _bindings(owner, names)
        return bound


def _names(owner: FunctionType | type) -> tuple[str, ...]:
    """The globals that a function may use."""
    return () if isinstance(owner, type) else tuple(set(_names_in(owner.__code__)))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _bindings(owner: FunctionType | type, names: tuple[str, ...]) -> list[object]:
    """The objects that a copy of a function or a class is made from."""
    if isinstance(owner, type):
        return [value for name, value in list(vars(owner).items()) if not name.startswith("__") or callable(value)]
    bound = [owner.__code__, owner.__defaults__, owner.__kwdefaults__, *vars(owner).values()]
    bound += [owner.__globals__.get(name, _UNBOUND) for name in names]
    for cell in owner.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            bound.append(cell.cell_contents)
    return bound


def _may_change(value: object) -> bool:
    if type(value) is tuple:
        return not pickling.ATOMS.issuperset(map(type, value))
    return not (value is _UNBOUND or type(value) in pickling.ATOMS or isinstance(value, _COMPARED_BY_IDENTITY))


def _is_small(value: object) -> bool:
    """A value that cannot be pickled is not small. The function's pickle does not hold it, or would have failed."""
    try:
        pickling.Pickler(_LimitedFile(), pickling.PROTOCOL).dump(value)
    except Exception:
        return False
    return True


class _LimitedFile:
    """Discards what is written, and raises once that is more than MAX_COMPARED."""

    def __init__(self) -> None:
        self._size = 0

    def write(self, data: bytes) -> None:
        self._size += memoryview(data).nbytes
        if self._size > MAX_COMPARED:
            raise OverflowError
