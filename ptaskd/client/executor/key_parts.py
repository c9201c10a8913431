"""What counts of each kind of Python object in the key of a call. `keys.py` walks the parts."""

import copyreg
import dis
import enum
import functools
import marshal
import pickle
import sys
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from typing import Any, NamedTuple, ParamSpec, TypeVar, TypeVarTuple

import cloudpickle

_NUMBERS: frozenset[type] = frozenset({int, float, complex, bool, types.NoneType})
_SHORT_TEXT = 256
_BLOCK = 1 << 20
_MARSHAL_VERSION = 2
"""The last one that does not write down which objects are shared or interned."""
_IMMUTABLE_TYPE = 1 << 8
"""The flag of a class that is written in C."""
_METHOD_TYPES = (types.FunctionType, staticmethod, classmethod, property, functools.partialmethod)
_CLASS_BOOKKEEPING = frozenset({"_abc_impl", "__doc__", "__firstlineno__", "__annotate__", "__annotate_func__"})


class Parts(NamedTuple):
    digest: bytes
    """Of the kind of object, of the numbers and short strings in it, and of the places of its other parts."""
    children: Sequence[object] = ()
    unordered: Sequence[object] = ()
    """The members of a set, or the entries of a dict, that still have to be put in order."""
    has_identity: bool = False
    """Whether a function could tell this object from an equal copy."""


def take_apart(value: Any) -> Parts:
    kind = type(value)
    if by_type := _BY_TYPE.get(kind):
        return by_type(value)
    if issubclass(kind, type):
        return _class(value)
    if issubclass(kind, enum.Enum):
        return _parts("enum", (kind, value._name_, value._value_), has_identity=True)
    if issubclass(kind, types.ModuleType):
        return _module(value)
    numpy = sys.modules.get("numpy")
    if numpy and kind in (numpy.ndarray, numpy.memmap):
        return _array(numpy, value)
    return _reduced(value)


def _is_atom(value: Any) -> bool:
    kind = type(value)
    return kind in _NUMBERS or ((kind is str or kind is bytes) and len(value) <= _SHORT_TEXT)


def _encode(atoms: Any) -> bytes:
    return marshal.dumps(atoms, _MARSHAL_VERSION)


def _parts(kind: str, values: Sequence[Any], unordered: Sequence[object] = (), *, has_identity: bool = False) -> Parts:
    children = []
    if _NUMBERS.issuperset(map(type, values)):
        atoms = list(values)
    else:
        atoms = []
        for value in values:
            if _is_atom(value):
                atoms.append(value)
            else:
                atoms.append(...)
                children.append(value)
    return Parts(sha256(_encode((kind, atoms))).digest(), children, unordered, has_identity)


def _digest_blocks(blocks: Iterable[Any]) -> bytes:
    digest = sha256()
    for block in blocks:
        digest.update(block)
    return digest.digest()


def _text(text: str) -> Parts:
    blocks = (text[start : start + _BLOCK].encode(errors="surrogatepass") for start in range(0, len(text), _BLOCK))
    return _parts("str", [_digest_blocks(blocks)])


def _bytes(data: bytes | bytearray) -> Parts:
    return _parts(type(data).__name__, [sha256(data).digest()], has_identity=type(data) is bytearray)


def _set(members: set[object] | frozenset[object]) -> Parts:
    atoms = sorted(filter(_is_atom, members), key=_encode)
    others = [member for member in members if not _is_atom(member)]
    return _parts(type(members).__name__, atoms, others, has_identity=type(members) is set)


def _dict(mapping: dict[object, object]) -> Parts:
    values: list[object] = []
    for key in sorted(filter(_is_atom, mapping), key=_encode):
        values += (key, mapping[key])
    others = [entry for entry in mapping.items() if not _is_atom(entry[0])]
    return _parts("dict", values, others, has_identity=True)


def _array(numpy: Any, array: Any) -> Parts:
    """The elements count in their logical order, wherever they lie in memory."""
    content: object
    if array.dtype.names:  # The padding between fields holds anything.
        content = [array[name] for name in array.dtype.names]
    elif array.dtype.hasobject:
        content = array.ravel().tolist()
    elif array.nbytes <= _BLOCK:
        content = sha256(array.tobytes()).digest()
    else:
        length = max(1, _BLOCK // array.itemsize)
        blocks = numpy.nditer(array, ["external_loop", "buffered"], order="C", buffersize=length)
        content = _digest_blocks(block.tobytes() for block in blocks)
    return _parts("array", (type(array), array.dtype, array.shape, content), has_identity=True)


def _function(function: types.FunctionType) -> Parts:
    values = (
        function.__module__,
        function.__qualname__,
        function.__code__,
        function.__defaults__,
        function.__kwdefaults__,
        function.__closure__,
        function.__dict__ or None,
    )
    return _parts("function", values, has_identity=True)


def _cell(cell: types.CellType) -> Parts:
    try:
        contents = [cell.cell_contents]
    except ValueError:
        contents = []
    return _parts("cell", contents, has_identity=True)


def _code(code: types.CodeType) -> Parts:
    """Everything but the file and the positions in it."""
    body = _class_body(code) if "__firstlineno__" in code.co_names else (code.co_code, *code.co_consts)
    signature = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    return _parts("code", (_encode((signature, names)), code.co_exceptiontable, *body))


def _class_body(code: types.CodeType) -> list[object]:
    """The instructions of a class statement. From Python 3.13 on they store its line number, which is left out."""
    body: list[object] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_NAME" and instruction.argval == "__firstlineno__":
            body.pop()
        elif instruction.opname != "EXTENDED_ARG":
            body.append((instruction.opname, instruction.argval))
    return body


def _class(cls: type) -> Parts:
    """A library's class counts by its name and its `__call__`. The user's own counts with all that it defines."""
    name = (cls.__module__, cls.__qualname__)
    if cls.__flags__ & _IMMUTABLE_TYPE:
        return _parts("class", name)
    if _is_installed(cls):
        call = next((vars(base)["__call__"] for base in cls.__mro__ if "__call__" in vars(base)), None)
        return _parts("class", (*name, call if isinstance(call, _METHOD_TYPES) else None), has_identity=True)
    members = {key: value for key, value in vars(cls).items() if _is_defined_by_user(key, value)}
    if issubclass(cls, enum.Enum):
        members["__members__"] = list(cls.__members__.values())
    return _parts("own class", (*name, type(cls), cls.__bases__, members), has_identity=True)


def _is_installed(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    found: object = module
    for name in cls.__qualname__.split("."):
        found = getattr(found, name, None)
    if found is not cls or cls.__module__ == "__main__":
        return False
    file = getattr(module, "__file__", None)
    if file is None:
        return cls.__module__ in sys.stdlib_module_names
    return file.startswith(_STANDARD_LIBRARY) or "/site-packages/" in file or "/dist-packages/" in file


def _is_defined_by_user(name: str, value: object) -> bool:
    """Python and libraries keep caches in a class, under names that begin and end with an underscore."""
    if name in _CLASS_BOOKKEEPING:
        return False
    if name.startswith("_") and name.endswith("_"):
        return callable(value) or isinstance(value, _METHOD_TYPES) or _is_atom(value)
    return True


def _module(module: types.ModuleType) -> Parts:
    if sys.modules.get(module.__name__) is module:
        return _parts("module", [module.__name__])
    members = {name: value for name, value in vars(module).items() if name != "__builtins__"}
    return _parts("own module", [members], has_identity=True)


def _reduced(value: Any) -> Parts:
    """Any other object counts by what would be pickled of it."""
    kind: Any = type(value)
    reducer = cloudpickle.Pickler.dispatch_table.get(kind)
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        module = getattr(value, "__module__", None) or pickle.whichmodule(value, reduced)  # type: ignore[attr-defined]
        return _parts("global", (kind, module, reduced, getattr(value, "__wrapped__", None)), has_identity=True)
    build, arguments, state, elements, entries, set_state = (*reduced, None, None, None, None)[:6]
    if kind.__reduce__ in (set.__reduce__, frozenset.__reduce__) and kind.__reduce_ex__ is object.__reduce_ex__:
        arguments = (frozenset(value),)
    if elements is not None:
        elements = list(elements)
    if entries is not None:
        entries = dict(entries) if issubclass(kind, dict) and not issubclass(kind, OrderedDict) else list(entries)
    is_plain_value = kind.__hash__ not in (None, object.__hash__) and (state is None or type(state) is tuple)
    values = (kind, build, arguments, state, elements, entries, set_state)
    return _parts("object", values, has_identity=not is_plain_value)


def _partial(partial: Any) -> Parts:
    return _parts("partial", (partial.func, partial.args, partial.keywords, vars(partial)), has_identity=True)


def _type_variable(variable: Any) -> Parts:
    return _parts(type(variable).__name__, [variable.__name__])


def _lock(lock: object) -> Parts:
    """It cannot be pickled, but the closure of an imported decorator may hold one."""
    return _parts("lock", ())


_STANDARD_LIBRARY = copyreg.__file__.rpartition("/")[0] + "/"
_BY_TYPE: dict[type, Callable[[Any], Parts]] = {
    **dict.fromkeys(_NUMBERS, lambda number: _parts("number", [number])),
    **dict.fromkeys((TypeVar, ParamSpec, TypeVarTuple), _type_variable),
    **dict.fromkeys((type(threading.Lock()), type(threading.RLock())), _lock),
    str: _text,
    bytes: _bytes,
    bytearray: _bytes,
    tuple: lambda values: _parts("tuple", values),
    list: lambda values: _parts("list", values, has_identity=True),
    set: _set,
    frozenset: _set,
    dict: _dict,
    types.FunctionType: _function,
    types.CellType: _cell,
    types.CodeType: _code,
    functools.partial: _partial,
    weakref.ref: lambda reference: _parts("weak reference", [reference()]),
}
