"""The environment variables of a call."""

import ctypes
import os
import posix
from collections.abc import MutableMapping

from .c_library import libc

Variables = dict[bytes, bytes]


class Environment:
    """The variables that each call begins with, for Python and for C.

    Assigning to `os.environ` calls `setenv`, which keeps every value for ever, and each call has a new token.
    So each variable has one buffer instead, which is given to `putenv` and rewritten in place.
    """

    def __init__(self) -> None:
        self._current = python_variables()
        self._wanted = dict(self._current)
        self._from_imports: Variables = {}
        self._entries: list[bytes] = []
        self._buffers: dict[bytes, ctypes.Array[ctypes.c_char]] = {}

    def change(self, variables: Variables) -> None:
        self._wanted, self._entries = self._from_imports | variables, []
        self._sync()

    def enter(self, entries: list[bytes]) -> None:
        """Undo what the last call changed, and set this attempt's own variables."""
        if self._current != self._wanted:
            self._sync()
        for entry in entries:
            if entry not in self._entries:
                self._put(entry)
        self._entries = entries

    def keep_changes(self) -> None:
        """What a module sets as it is imported holds for all of its calls."""
        self._from_imports |= dict(self._current.items() - self._wanted.items())
        self._wanted |= self._from_imports

    def _sync(self) -> None:
        for name in self._current.keys() - self._wanted.keys():
            del os.environb[name]
        for name, value in self._wanted.items() - self._current.items():
            self._put(name + b"=" + value)
        self._wanted = dict(self._current)  # the very same objects, so that the next comparison reads none of them

    def _put(self, entry: bytes) -> None:
        name, _, value = entry.partition(b"=")
        buffer = self._buffers.get(name)
        if buffer is None or len(buffer) <= len(entry):
            buffer = self._buffers[name] = allocate_for_life(2 * len(entry))
        buffer.value = entry
        if libc.putenv(buffer):
            raise MemoryError
        self._current[name] = self._wanted[name] = value


def python_variables() -> MutableMapping[bytes, bytes]:
    """A mapping whose changes show in `os.environ`.

    CPython keeps the content of `os.environ` in the dict `posix.environ`, which can be changed without `setenv`.
    No documentation promises that, so it is tried out. `os.environb` gives the same results, but is slower and leaks.
    """
    posix.environ[b"PTASKD_TRIAL"] = b"1"
    is_shared = os.environ.get("PTASKD_TRIAL") == "1"
    del posix.environ[b"PTASKD_TRIAL"]
    return posix.environ if is_shared else os.environb


def allocate_for_life(size: int) -> "ctypes.Array[ctypes.c_char]":
    """Memory that is never freed. Python frees its own buffers as it exits, before C's exit handlers call `getenv`."""
    if not (address := libc.malloc(size)):
        raise MemoryError
    return (ctypes.c_char * size).from_address(address)
