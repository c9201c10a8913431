"""Unpickling a result whose class cloudpickle copied, such as a class of `__main__`.

The result must be an instance of the caller's own class, even if an earlier run of the script stored it. And that class
must stay as it is: cloudpickle would replace its methods with copies whose globals never change again.
"""

import pickle
import sys
from functools import partial
from typing import Any, BinaryIO

from cloudpickle import cloudpickle


class ResultUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self._own: list[type] = []

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if module == cloudpickle.__name__ and name in _REPLACEMENTS:
            return partial(_REPLACEMENTS[name], self._own, found)
        return found


def _make_class(own: list[type], make: Any, *arguments: Any) -> Any:
    _, name, _, namespace, tracking_id, _ = arguments
    return _own_class(own, namespace.get("__module__"), name, tracking_id) or make(*arguments)


def _make_enum(own: list[type], make: Any, *arguments: Any) -> Any:
    _, _, qualified_name, _, module, tracking_id, _ = arguments
    return _own_class(own, module, qualified_name, tracking_id) or make(*arguments)


def _own_class(own: list[type], module: str | None, name: str, tracking_id: str) -> type | None:
    found = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(tracking_id)
    if found is None and module == "__main__":
        found = getattr(sys.modules[module], name, None) or _nested_class(name)
    if not isinstance(found, type) or found.__module__ != module:
        return None
    own.append(found)
    return found


def _nested_class(name: str) -> type | None:
    """The one class of that name inside a class of `__main__`. A pickle has the qualified name only of an enum."""
    found = {
        inner
        for outer in _classes_in(sys.modules["__main__"])
        for inner in _classes_in(outer)
        if name in (inner.__name__, inner.__qualname__)
    }
    return found.pop() if len(found) == 1 else None


def _classes_in(owner: object) -> list[type]:
    members = list(vars(owner).values())
    return [each for each in members if issubclass(type(each), type) and each.__module__ == "__main__"]


def _fill_class(own: list[type], fill: Any, made: type, state: object) -> None:
    if made not in own:
        fill(made, state)


_REPLACEMENTS: dict[str, Any] = {
    "_make_skeleton_class": _make_class,
    "_make_skeleton_enum": _make_enum,
    "_class_setstate": _fill_class,
}
