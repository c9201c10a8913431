"""The text that people see for a call, such as `train(0.1, seed=2)`.

It is made for every task, so it takes little time whatever the arguments are. No `__repr__` of the user's is called,
since one may be slow, fail or change something.
"""

import enum
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from pathlib import PurePath
from typing import Any

LABEL_LIMIT = 200
"""A label has at most this many characters, besides the number of further calls in its chunk."""
_VALUE_LIMIT = 60
_DEPTH_LIMIT = 3
_SHORT_TYPES = frozenset({float, bool, complex, types.NoneType})
_BRACKETS: dict[type, tuple[str, str]] = {list: ("[", "]"), tuple: ("(", ")"), set: ("{", "}"), frozenset: ("{", "}")}

_Entry = tuple[str, object]
"""A value, and the text that goes before it."""


def label(function: Callable[..., object], items: Sequence[tuple[Sequence[object], Mapping[str, object]]]) -> str:
    """Describe a chunk by its first call. Each item is the arguments and the keywords of one call."""
    args, kwargs = items[0]
    if type(function) is functools.partial:
        args, kwargs = (*function.args[:LABEL_LIMIT], *args[:LABEL_LIMIT]), {**function.keywords, **kwargs}
        function = function.func
    name = _name(function)[:_VALUE_LIMIT]
    entries: Iterable[_Entry] = zip(repeat(""), args)
    if kwargs:
        entries = chain(entries, _keywords(kwargs))
    text = f"{name}({_join(entries, LABEL_LIMIT - len(name) - 2, 0)})"
    if not text.isprintable():
        text = _shorten(text.encode("unicode_escape").decode(), LABEL_LIMIT)
    return text if len(items) == 1 else f"{text} and {len(items) - 1} more"


def _name(function: Any) -> str:
    kind = type(function)
    if kind is types.FunctionType or kind is types.BuiltinFunctionType or issubclass(kind, type):
        return str(function.__qualname__).rpartition("<locals>.")[2]
    if kind is types.MethodType:
        return _name(function.__func__)
    if kind.__module__ in ("builtins", "functools", "numpy"):
        return str(getattr(function, "__name__", kind.__name__))
    return kind.__name__


def _keywords(values: Mapping[str, object]) -> Iterator[_Entry]:
    return ((f"{name[:_VALUE_LIMIT]}=", value) for name, value in values.items())


def _join(entries: Iterable[_Entry], room: int, depth: int) -> str:
    text = ""
    for prefix, value in entries:
        if text:
            text += ", "
        text += prefix + _describe(value, depth)
        if len(text) > room:
            return _shorten(text, room)
    return text


def _shorten(text: str, room: int) -> str:
    return text if len(text) <= room else text[: room - 3] + "..."


def _describe(value: Any, depth: int) -> str:
    kind = type(value)
    if kind is int:
        return repr(value) if value.bit_length() < 3 * _VALUE_LIMIT else f"<int of {value.bit_length()} bits>"
    if kind in _SHORT_TYPES:
        return repr(value)
    if kind is str or kind is bytes:
        return repr(value) if len(value) <= _VALUE_LIMIT else f"{value[:_VALUE_LIMIT]!r}..."
    if depth == _DEPTH_LIMIT:
        return "..."
    try:
        return _describe_object(value, depth + 1)
    except Exception:  # An odd object, or one that another thread is changing, must not cost the call.
        return f"<{kind.__name__}>"


def _describe_object(value: Any, depth: int) -> str:
    kind = type(value)
    if kind in _BRACKETS:
        opening, closing = _BRACKETS[kind]
        if kind is tuple and len(value) == 1:
            closing = ",)"
        if opening == "{" and not value:
            return f"{kind.__name__}()"
        return opening + _join(zip(repeat(""), value), _VALUE_LIMIT, depth) + closing
    if kind is dict:
        entries = ((f"{_describe(key, depth)}: ", item) for key, item in value.items())
        return "{" + _join(entries, _VALUE_LIMIT, depth) + "}"
    if kind is range:
        bounds = (value.start, value.stop) if value.step == 1 else (value.start, value.stop, value.step)
        return "range" + _describe(bounds, depth - 1)
    if issubclass(kind, PurePath):
        return f"Path({_describe(str(value), depth)})"
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{value._name_}"
    if issubclass(kind, (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType)):
        return _name(value)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return f"{kind.__name__}({_join(_keywords(value._asdict()), _VALUE_LIMIT, depth)})"
    if hasattr(kind, "__dataclass_fields__"):
        shown = {name: getattr(value, name) for name, field in kind.__dataclass_fields__.items() if field.repr}
        return f"{kind.__name__}({_join(_keywords(shown), _VALUE_LIMIT, depth)})"
    if numpy := sys.modules.get("numpy"):
        if issubclass(kind, numpy.ndarray):
            return f"<{value.dtype.name} array {value.shape}>"
        if issubclass(kind, (numpy.number, numpy.bool_)):
            return str(value)
    return f"<{kind.__name__}>"
