"""A stand-in for the caller's `__main__`, which this process never imports.

Functions and classes of `__main__` come by value, and each pickle gives its functions globals of their own. Two
habits of code written for ProcessPoolExecutor would break on that, and are kept working here:

- An initializer sets a global or an attribute of a class, which the functions read.
- A function passes a helper or an instance of its script to `pickle` or `multiprocessing`, which go by its name.
"""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, BinaryIO

Namespace = dict[str, Any]

_STARTS_FRESH_PROCESSES = ("multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver")


class MainModule:
    def __init__(self) -> None:
        self._initialized: dict[str, Namespace] = {}
        """The globals of the initializer and its helpers, by the name of their module."""
        self._class_attributes: list[tuple[type, str, object]] = []
        """What the initializer has stored in classes. Each pickle of a class sets its attributes anew."""
        self._has_definitions = False

    def unpickle(self, file: BinaryIO) -> tuple[Any, Namespace]:
        """Returns the object, and its functions and classes of `__main__` by name."""
        value, namespaces, definitions = _unpickle(file)
        for namespace in namespaces:
            namespace.update(self._initialized.get(namespace["__name__"], ()))
        for cls, name, attribute in self._class_attributes:
            if vars(cls).get(name) is not attribute and definitions.get(cls.__qualname__) is cls:
                setattr(cls, name, attribute)
        return value, definitions

    @contextmanager
    def initializing(self, file: BinaryIO) -> Iterator[Any]:
        """Gives the pickle's object. Later pickles get its globals, as they are at the end of the block."""
        value, namespaces, definitions = _unpickle(file)
        self.define(definitions)
        classes = [each for each in definitions.values() if isinstance(each, type)]
        before = {cls: _attributes(cls) for cls in classes}
        yield value
        self._class_attributes = [
            (cls, name, attribute)
            for cls in classes
            for name, attribute in _attributes(cls).items()
            if name not in before[cls] or before[cls][name] is not attribute
        ]
        self._initialized = {namespace["__name__"]: namespace for namespace in namespaces}

    def define(self, definitions: Namespace) -> None:
        if definitions and not self._has_definitions:
            from multiprocessing.reduction import ForkingPickler

            ForkingPickler.reducer_override = staticmethod(_reduce_for_fresh_process)  # type: ignore[method-assign, assignment]
            self._has_definitions = True
        vars(sys.modules["__main__"]).update(definitions)


def _unpickle(file: BinaryIO) -> tuple[Any, list[Namespace], Namespace]:
    """The unpickler's memo has all that it made, however deep that lies in the object."""
    unpickler = pickle.Unpickler(file)
    value = unpickler.load()
    made: dict[int, Any] = unpickler.memo.copy()
    namespaces: dict[int, Namespace] = {}
    definitions: Namespace = {}
    for each in made.values():
        if type(each) is FunctionType and _has_own_globals(each):
            namespaces[id(each.__globals__)] = each.__globals__
        if _is_of_main(each):
            definitions[each.__qualname__] = each
    return value, list(namespaces.values()), definitions


def _attributes(cls: type) -> Namespace:
    """Empty containers are left out, so one that the initializer fills counts as new."""
    return {name: value for name, value in vars(cls).items() if not isinstance(value, dict | list | set) or value}


def _has_own_globals(function: FunctionType) -> bool:
    name = function.__globals__.get("__name__")
    return name is not None and function.__globals__ is not getattr(sys.modules.get(name), "__dict__", None)


def _is_of_main(value: Any) -> bool:
    return (
        issubclass(type(value), FunctionType | type)
        and getattr(value, "__module__", None) == "__main__"
        and value.__qualname__.isidentifier()
    )


def _reduce_for_fresh_process(value: object) -> Any:
    """A forked process finds a name in `__main__` as this one does. A spawned one needs the thing itself."""
    if _is_of_main(value) and any(name in sys.modules for name in _STARTS_FRESH_PROCESSES):
        return pickle.loads, (sys.modules["cloudpickle"].dumps(value),)
    return NotImplemented
