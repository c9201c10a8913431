"""`ptaskd.Executor`: functions and arguments that come as pickles, and results that go back as pickles.

- The target of a load is `(digest, the function's file, the setup's file, the first item, options)`.
- An item is `(arguments, the result's file)`. The arguments are a pickle, or the name of a file that has one.
- A value is `R` and the pickle of the results, or `E` and the marshal of an exception's `(pickle or None, summary,
  traceback)`. `I` takes the place of `E` if the initializer raised it. A large value goes to the result's file instead.
"""

import copyreg
import importlib
import io
import marshal
import os
import pickle
import sys
from types import CoroutineType
from typing import Any, NamedTuple

from .caches import REDUCERS
from .event_loop import shared_loop
from .failures import LONGEST_ERROR, format_traceback, print_error, summary
from .main_module import MainModule
from .result_file import ResultFile
from .runner import Ending, Runner

Item = tuple[bytes | str, str]

_MOST_FUNCTIONS = 64
_MOST_BYTES_OF_FUNCTIONS = 64 << 20
_LONGEST_FALLBACK_TRACEBACK = 800
_CANNOT_RUN = 126
_PROTOCOL = 5
_MARSHAL_VERSION = 4
_POOL_DIRECTORY = 7
_ATOMS = frozenset({int, float, bool, type(None)})


class Options(NamedTuple):
    inline_limit: int
    result_limit: int
    durable: bool
    prints_tracebacks: bool


class NoCloudpickle(Exception):
    """No call can be made with this interpreter."""


class FunctionRunner(Runner):
    def __init__(self) -> None:
        os.set_inheritable(_POOL_DIRECTORY, False)
        for kind, reducer in REDUCERS.items():  # a result may be an instance of a class that uses them
            copyreg.pickle(kind, reducer)
        self.functions = {}
        self._sizes: dict[str, int] = {}
        self._definitions: dict[str, dict[str, object]] = {}
        """What each function brought of the caller's `__main__`."""
        self._last_called = ""
        self._main = MainModule()
        self._pid = os.getpid()
        self._cloudpickle: Any = None
        self._directory: bytes | None = None
        """Where the initializer went, if it changed the directory."""
        self._options: Options
        self._result_path = ""
        self._next_arguments: list[Any] | None = None
        self._step = ""
        """What is being done, if that is not the call itself. An error begins with it."""

    def load(self, target: tuple[str, str, str, Item, dict[str, Any]]) -> None:
        """The first arguments are unpickled now too, since they may import much, and the timeout does not run yet."""
        digest, function_file, setup_file, (arguments, self._result_path), options = target
        self._options = Options(**options)
        if self._cloudpickle is None:
            self.is_intact, self._step = False, "the initializer failed"
            self._set_up(setup_file)
            self.is_intact = True
        self._step = "its function cannot be unpickled"
        with open(function_file, "rb") as file:
            function, definitions = self._main.unpickle(file)
            size = file.tell()
        self._next_arguments = self._unpickle_arguments(arguments)
        self._make_room(size)
        self.functions[digest], self._definitions[digest], self._sizes[digest] = function, definitions, size

    def call(self, name: str, item: Item, directory: bytes) -> Ending:
        (pickled, self._result_path), function = item, self.functions[name]
        if name != self._last_called:
            self._last_called, self._sizes[name] = name, self._sizes.pop(name)
            self._main.define(self._definitions[name])
        arguments, self._next_arguments = self._next_arguments or self._unpickle_arguments(pickled), None
        self._step = "its directory is missing or closed"
        os.chdir(self._directory or directory)
        self._step = ""
        results = [_finished(function(*args, **kwargs)) for args, kwargs in arguments]
        del arguments
        self._step = "its result cannot be sent back"
        if _ATOMS.issuperset(map(type, results)):  # cloudpickle takes longer to begin than this takes in all
            value = b"R" + pickle.dumps(results, _PROTOCOL)
            if len(value) <= self._options.inline_limit:
                return 0, None, value
        if os.getpid() != self._pid:  # the function forked, and the result's file is its parent's
            return 0, None, None
        with self._open_result() as file:
            file.write(b"R")
            self._cloudpickle.dump(results, file, _PROTOCOL)
        return 0, None, file.inline

    def describe(self, error: BaseException) -> Ending:
        if isinstance(error, NoCloudpickle):
            return _CANNOT_RUN, str(error), None
        line, traceback = summary(error), format_traceback(error)
        task_error = f"{self._step}: {line}"[:LONGEST_ERROR] if self._step else line
        if self._step:
            traceback += f"The call failed because {self._step}.\n"
            _add_note(error, f"The call failed because {self._step}.")
        is_fork = os.getpid() != self._pid
        if self._options.prints_tracebacks or is_fork:
            print_error(traceback)
        return None, task_error, None if is_fork else self._write_exception(error, line, traceback)

    def _set_up(self, setup_file: str) -> None:
        with open(setup_file, "rb") as file:
            sys.path[:], sys.argv[:], initializer, _ = marshal.load(file)
        try:
            self._cloudpickle = importlib.import_module("cloudpickle")
        except ImportError as error:
            raise NoCloudpickle(f"{sys.executable} cannot import cloudpickle here ({error}); install it") from None
        if initializer is not None:
            directory = os.getcwdb()
            with self._main.initializing(io.BytesIO(initializer)) as (function, arguments):
                _finished(function(*arguments))
            if os.getcwdb() != directory:
                self._directory = os.getcwdb()

    def _unpickle_arguments(self, arguments: bytes | str) -> list[Any]:
        self._step = "its arguments cannot be unpickled"
        if isinstance(arguments, bytes) and b"cloudpickle" not in arguments:  # it has no function or class by value
            items: list[Any] = pickle.loads(arguments)
        else:
            with io.BytesIO(arguments) if isinstance(arguments, bytes) else open(arguments, "rb") as file:
                items, definitions = self._main.unpickle(file)
            self._main.define(definitions)
        return items

    def _make_room(self, size: int) -> None:
        """Forget the functions that were called least recently."""
        while self._sizes and (
            len(self._sizes) >= _MOST_FUNCTIONS or sum(self._sizes.values()) + size > _MOST_BYTES_OF_FUNCTIONS
        ):
            oldest = next(iter(self._sizes))
            del self._sizes[oldest], self.functions[oldest], self._definitions[oldest]
        self._last_called = ""

    def _open_result(self) -> ResultFile:
        options = self._options
        return ResultFile(self._result_path, options.inline_limit, options.result_limit, options.durable)

    def _write_exception(self, error: BaseException, line: str, traceback: str) -> bytes | None:
        mark = b"E" if self.is_intact else b"I"
        try:
            pickled = self._cloudpickle.dumps(error, _PROTOCOL)
        except BaseException:
            pickled = None
        try:
            with self._open_result() as file:
                file.write(mark + marshal.dumps((pickled, line, traceback), _MARSHAL_VERSION))
        except (OSError, ValueError, MemoryError) as problem:
            substitute = pickle.dumps(RuntimeError(f"the call raised {line}, which cannot be sent back: {problem}"))
            return mark + marshal.dumps((substitute, line, traceback[-_LONGEST_FALLBACK_TRACEBACK:]), _MARSHAL_VERSION)
        return file.inline


def _finished(result: object) -> object:
    """Only a coroutine is run. Any other awaitable, such as a lazy array, is a result like others."""
    return shared_loop().run(result) if type(result) is CoroutineType else result


def _add_note(error: BaseException, note: str) -> None:
    try:  # noqa: SIM105
        error.add_note(note)
    except Exception:  # its class may forbid new attributes
        pass
