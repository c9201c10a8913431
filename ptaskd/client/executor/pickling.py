"""The bytes that an executor exchanges with the process that makes its calls. Results are unpickled only here."""

import marshal
import os
import pickle
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from io import BytesIO
from types import CodeType, FunctionType
from typing import Any, BinaryIO, NamedTuple, Self

import cloudpickle

from ptaskd.client.executor.classes import ResultUnpickler
from ptaskd.client.executor.reducers import complete_class, reduce_process_state
from ptaskd.config.paths import working_directory
from ptaskd.errors import PtaskdError, StoreError, UsageError
from ptaskd.execution.runtime.caches import REDUCERS
from ptaskd.model.calls import INLINE_LIMIT, MAX_PAYLOAD, digest_of

Item = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the keyword arguments of one call."""

PROTOCOL = 5
ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})
"""The types whose values never change, and refer to nothing."""

_MARSHAL_VERSION = 4
_RETURNED, _INITIALIZER_RAISED = b"R", b"I"


@dataclass(frozen=True, eq=False, slots=True)
class Payload:
    content: bytes
    digest: str

    @classmethod
    def of(cls, content: bytes) -> Self:
        if len(content) > MAX_PAYLOAD:
            raise UsageError(
                f"a function or its arguments take {len(content):,} bytes as a pickle, and the limit is "
                f"{MAX_PAYLOAD >> 30} GiB; put the data in a file and pass its name"
            )
        return cls(content, digest_of([content]))


class Pickled(NamedTuple):
    """A call, or a chunk of calls, that is ready to be stored."""

    label: str
    function: Payload
    arguments: bytes | Payload
    keys: bytes
    """With a record, the keys of all items."""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: object, protocol: int) -> None:
        super().__init__(file, protocol)
        self.copied: list[FunctionType | type] = []
        """The functions and classes that it has copied. Those that can be imported are only named in a pickle."""
        self._globals: list[tuple[FunctionType, dict[str, object]]] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # cloudpickle drops the file's name, and so a traceback would show no source
            return marshal.loads, (marshal.dumps(value),)
        if reducer := REDUCERS.get(type(value)):
            return reducer(value)
        managers = sys.modules.get("multiprocessing.managers")
        if managers and issubclass(type(value), managers.BaseProxy):
            return _reduce_proxy(value, bytes(managers.process.current_process().authkey))
        reduced = reduce_process_state(value) or super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, FunctionType | type):
            self.copied.append(value)
            if isinstance(value, FunctionType):
                _, _, (_, attributes), *_ = reduced
                self._globals.append((value, attributes["__globals__"]))
            elif reduced[-1] is cloudpickle.cloudpickle._class_setstate:
                complete_class(value, reduced)
        return reduced

    def dump_or_explain(self, value: object) -> None:
        """If a global is to blame for an error, a note names it. Pickle names only the type of some part of it."""
        try:
            self.dump(value)
        except Exception as error:
            for function, used in reversed(self._globals):
                for name, each in used.items():
                    if not isinstance(each, FunctionType | type) and _fails_with(each, error):
                        error.add_note(
                            f"{function.__qualname__}() uses the global {name!r}, which cannot be copied to another "
                            "process. Create it in the Executor's initializer instead, or move it and the function "
                            "to a module that you import."
                        )
                        raise
            raise


def _fails_with(value: object, error: Exception) -> bool:
    try:
        with open(os.devnull, "wb") as nowhere:
            Pickler(nowhere, PROTOCOL).dump(value)
    except Exception as other:
        return repr(other) == repr(error)
    return False


def _reduce_proxy(proxy: Any, key: bytes) -> tuple[object, ...]:
    """A proxy of a `multiprocessing.Manager()` takes along the key that a child process would have inherited."""
    rebuild, (*arguments, keywords) = proxy.__reduce__()
    return rebuild, (*arguments, keywords | {"authkey": key})


def dump_setup(initializer: Callable[..., object] | None, initargs: Iterable[Any]) -> Payload:
    """The random part keeps executors from sharing a process, whose modules might be out of date."""
    path = [_absolute(str(entry)) for entry in sys.path if isinstance(entry, str)]
    argv = list(map(str, sys.argv))
    pickled = None if initializer is None else dump((initializer, tuple(initargs)))
    return Payload.of(marshal.dumps((path, argv, pickled, os.urandom(8)), _MARSHAL_VERSION))


def _absolute(entry: str) -> str:
    """A call may have another directory. An entry that is no file, such as an editable install's, stays as it is."""
    if os.path.isabs(entry) or not os.path.exists(entry or "."):
        return entry
    return os.path.join(working_directory(), entry)


def dump(value: object) -> bytes:
    Pickler(output := BytesIO(), PROTOCOL).dump_or_explain(value)
    return output.getvalue()


def dump_arguments(items: list[Item]) -> bytes | Payload:
    pickled = _dump_items(items)
    return pickled if len(pickled) <= INLINE_LIMIT else Payload.of(pickled)


def _dump_items(items: list[Item]) -> bytes:
    """Numbers and strings need nothing of cloudpickle, which takes several times as long to begin."""
    for args, kwargs in items:
        if not (ATOMS.issuperset(map(type, args)) and ATOMS.issuperset(map(type, kwargs.values()))):
            return dump(items)
    return pickle.dumps(items, PROTOCOL)


def load_results(value: BinaryIO) -> list[Any]:
    """The result of each item of a task that succeeded."""
    value.read(len(_RETURNED))
    try:
        results: list[Any] = ResultUnpickler(value).load()
    except StoreError:
        raise
    except BaseException as error:  # unpickling runs the user's code, which may even exit
        raise pickle.UnpicklingError(f"the call returned a value that cannot be unpickled here: {error!r}") from error
    return results


def load_exception(value: BinaryIO) -> BaseException:
    """What a call raised. Its cause is the remote traceback, in the form that ProcessPoolExecutor gives it."""
    from concurrent.futures.process import _RemoteTraceback

    from ptaskd.client.executor.broken import InitializerFailed

    mark = value.read(len(_INITIALIZER_RAISED))
    pickled, summary, traceback = marshal.loads(value.read())
    if mark == _INITIALIZER_RAISED:
        error: BaseException = InitializerFailed(f"the Executor's initializer raised {summary}")
    else:
        error = _rebuilt(pickled, summary)
    cause = _RemoteTraceback(f'\n"""\n{traceback}"""')  # type: ignore[arg-type]
    BaseException.__setattr__(error, "__cause__", cause)  # its class may be a frozen dataclass
    return error


def _rebuilt(pickled: bytes | None, summary: str) -> BaseException:
    if pickled is None:
        return pickle.PicklingError(f"the call raised an exception that cannot be pickled: {summary}")
    try:
        error = ResultUnpickler(BytesIO(pickled)).load()
    except BaseException as problem:
        return pickle.UnpicklingError(
            f"the call raised an exception that cannot be unpickled here ({problem!r}): {summary}"
        )
    return error if isinstance(error, BaseException) else PtaskdError(f"the call raised {summary}")
