"""`--call MODULE:FUNCTION`: a function that is imported by its name, and gets a line."""

import importlib
import os
import sys
from functools import reduce

from .event_loop import shared_loop
from .failures import LONGEST_ERROR, format_traceback, print_error, summary
from .runner import Ending, Runner

_GENERATOR_FLAGS = 0x20 | 0x200  # inspect.CO_GENERATOR and CO_ASYNC_GENERATOR, without that large import


class TargetRunner(Runner):
    def __init__(self) -> None:
        self.functions = {}
        self._home = os.getcwd()
        self._encoding = sys.getfilesystemencoding()
        sys.path.insert(0, self._home)

    def load(self, target: str) -> None:
        self.is_intact = False  # an import that fails leaves its modules half made
        os.chdir(self._home)
        module, _, name = target.partition(":")
        function: object = reduce(getattr, name.split("."), importlib.import_module(module))
        if not callable(function):
            raise TypeError(f"{target} is not a function")
        if getattr(getattr(function, "__code__", None), "co_flags", 0) & _GENERATOR_FLAGS:
            raise TypeError(f"{target} is a generator, so a call would run none of it; take out the yield")
        self.functions[target], self.is_intact = function, True

    def call(self, name: str, item: bytes, directory: bytes) -> Ending:
        os.chdir(directory)
        result = self.functions[name](item.decode(self._encoding, "surrogateescape"))
        if hasattr(result, "__await__"):
            shared_loop().run(result)
        return 0, None, None

    def describe(self, error: BaseException) -> Ending:
        if isinstance(error, SystemExit):
            if self.is_intact and isinstance(error.code, int | None):
                return (error.code or 0) & 0xFF, None, None
            return None, f"SystemExit: {error.code}"[:LONGEST_ERROR], None
        print_error(format_traceback(error))
        if not self.is_intact and isinstance(error, ModuleNotFoundError):
            return None, f"{summary(error)} (the interpreter is {sys.executable})", None
        return None, summary(error), None
