"""Corrections to how cloudpickle copies what a script defines and imports. The pickles name nothing of ptaskd."""

import enum
import pkgutil
import sys
from typing import Any

from ptaskd.execution.runtime.caches import DeferredCall

_ONE_PER_PROCESS = {
    "Random": ("random", "_inst"),
    "RandomState": ("numpy.random.mtrand", "_rand"),
    "_Environ": ("os", "environ"),
}
"""The module and the name of each such object, by the name of its class."""


def reduce_process_state(value: object) -> Any:
    """The environment and the default random generators are only named, so that a call uses those of its process.

    `from random import gauss` gives a method of such a generator. Every copy of it would draw the same numbers.
    """
    if place := _ONE_PER_PROCESS.get(type(value).__name__):
        module, name = place
        if getattr(sys.modules.get(module), name, None) is value:
            return pkgutil.resolve_name, (f"{module}:{name}",)
    return None


def complete_class(cls: type, reduced: Any) -> None:
    """Add what cloudpickle leaves out of a class: its slots, or the attributes of an enum's members."""
    _, arguments, (_, unused_state), *_ = reduced
    if issubclass(cls, enum.Enum):
        unused_state["members"] = [
            DeferredCall(setattr, member, name, value)
            for member in cls
            for name, value in vars(member).items()
            if not (name.startswith("_") and name.endswith("_"))
        ]
    elif _has_slots(cls) and not issubclass(cls, tuple):  # NamedTuple refuses to be given any
        _, _, _, namespace, *_ = arguments
        namespace["__slots__"] = vars(cls)["__slots__"]


def _has_slots(cls: type) -> bool:
    """A class that cloudpickle has made may have `__slots__` that were set too late to have any effect."""
    own = vars(cls)
    return "__slots__" in own and ("__dict__" not in own or "__dict__" in own["__slots__"])
