"""The process that runs `--call` functions: a request comes on descriptor 3, and a reply goes back.

It runs as a script and imports nothing of ptaskd, so that it stays small.
"""

import ctypes
import importlib
import json
import marshal
import os
import resource
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache, reduce

_C = ctypes.CDLL(None)
_C.strdup.restype, _C.putenv.argtypes, _C.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p], [ctypes.c_void_p]
_GENERATOR_FLAGS = 0x20 | 0x200  # inspect.CO_GENERATOR and CO_ASYNC_GENERATOR, without that large import


@cache
def load(target: str) -> Callable[[str], object]:
    module, _, name = target.partition(":")
    function: object = reduce(getattr, name.split("."), importlib.import_module(module))
    if not callable(function):
        raise TypeError(f"{target} is not a function")
    if getattr(getattr(function, "__code__", None), "co_flags", 0) & _GENERATOR_FLAGS:
        raise TypeError(f"{target} is a generator, so a call would run none of it; take out the yield")
    return function


def call(target: str, item: bytes | None) -> tuple[int | None, str | None]:
    """An exit code, or else what the function raised."""
    try:
        function = load(target)
        if item is not None and hasattr(result := function(os.fsdecode(item)), "__await__"):
            import asyncio

            asyncio.run(result)  # type: ignore[arg-type]
    except SystemExit as leaving:
        if item is not None and isinstance(leaving.code, int | None):
            return (leaving.code or 0) & 0xFF, None
        return None, f"SystemExit: {leaving.code}"[:500]
    except BaseException as error:
        story = traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        flush_streams()
        with suppress(OSError), open(2, "w", errors="backslashreplace", closefd=False) as stderr:
            stderr.writelines(story)
        return None, summary(error)
    return 0, None


def summary(error: BaseException) -> str:
    """The line of a traceback that names the exception, which notes may follow and source lines precede."""
    return next(line for line in traceback.format_exception_only(error) if not line.startswith(" ")).strip()[:500]


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def state_of_streams() -> object:
    """Differs after a call that closed or redirected stdout or stderr."""
    with suppress(OSError):
        files = [os.fstat(descriptor).st_ino for descriptor in (1, 2)]
        return files, [(stream, getattr(stream, "closed", None)) for stream in (sys.stdout, sys.stderr)]
    return object()


def cpu_time() -> float:
    own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    return own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime


class Place:
    """The directory and the variables that each call begins with."""

    def __init__(self) -> None:
        self.cwd = b"."
        self._wanted = dict(os.environb)
        self._current: dict[bytes, bytes] = os.environb._data  # type: ignore[attr-defined]
        self._from_imports: dict[bytes, bytes] = {}
        self._copies: dict[bytes, int] = {}

    def move(self, cwd: bytes, variables: dict[bytes, bytes]) -> None:
        self.cwd, self._wanted = cwd, self._from_imports | variables

    def enter(self, entries: list[bytes]) -> None:
        """`os.environ` would keep every value that `entries` ever had, so C gets copies that we free."""
        if self._current != self._wanted:
            os.environb.clear()
            os.environb.update({name: value for name, value in self._wanted.items() if name not in self._copies})
        for entry in entries:
            name, _, value = entry.partition(b"=")
            old, self._copies[name] = self._copies.get(name), _C.strdup(entry)
            _C.putenv(self._copies[name])
            _C.free(old)
            self._current[name] = self._wanted[name] = value

    def keep_changes(self) -> None:
        """What a module sets as it is imported holds for all of its calls."""
        self._from_imports |= dict(self._current.items() - self._wanted.items())
        self._wanted |= self._from_imports


def serve() -> None:
    channel = os.dup(3)
    os.close(3)
    home, own_pid, place, loaded = os.getcwd(), os.getpid(), Place(), set()
    sys.path.insert(0, home)
    sys.argv = ["ptaskd"]
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="surrogateescape", line_buffering=True)  # type: ignore[union-attr]
    with open(channel, "rb") as requests:
        while size := requests.read(4):
            target, item, new_place, entries = marshal.loads(requests.read(int.from_bytes(size)))
            if new_place:
                place.move(*new_place)
            place.enter(entries)
            before, code, error = cpu_time(), None, None
            if target not in loaded:
                os.chdir(home)
                if (error := call(target, None)[1]) is None:
                    loaded.add(target)
                    place.keep_changes()
            streams = state_of_streams()
            if error is None:
                os.chdir(place.cwd)
                code, error = call(target, item)
            flush_streams()
            if os.getpid() != own_pid:  # the function forked, and its child returned
                os._exit(code or 0)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            reply = code, error, cpu_time() - before, peak, streams == state_of_streams()
            os.write(channel, json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    serve()
