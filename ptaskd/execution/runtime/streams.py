"""The callee's stdout and stderr, which are pipes to the worker."""

import os
import sys
from contextlib import suppress

from .c_library import C_STDOUT, libc


class Outputs:
    """The pipes to the worker. They serve call after call, until a call leaves a thread or a process that may write."""

    def __init__(self) -> None:
        self._inodes = [os.fstat(descriptor).st_ino for descriptor in (1, 2)]
        self._detached: dict[int, int] = {}
        """Each descriptor that was a copy of an output pipe, with 0 if that was stdout and 1 if it was stderr."""

    def detach(self) -> None:
        for descriptor in open_descriptors():
            with suppress(OSError, ValueError):
                if os.readlink(f"/proc/self/fd/{descriptor}").startswith("pipe:"):
                    self._detached[descriptor] = self._inodes.index(os.fstat(descriptor).st_ino)
        self._redirect([os.open(os.devnull, os.O_WRONLY) for _ in self._inodes])

    def attach(self, pipes: list[int]) -> None:
        flush_streams()
        self._inodes = [os.fstat(pipe).st_ino for pipe in pipes]
        self._redirect(pipes)
        self._detached.clear()

    def _redirect(self, files: list[int]) -> None:
        for descriptor, stream in self._detached.items():
            with suppress(OSError):
                os.dup2(files[stream], descriptor, os.get_inheritable(descriptor))
        for file in files:
            os.close(file)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 (`suppress` takes longer than the flush)
            stream.flush()
        except (OSError, ValueError, AttributeError):
            pass
    libc.fflush(C_STDOUT)


def state_of_streams() -> object:
    """Differs after a call that closed or redirected a standard stream."""
    try:
        inodes = os.fstat(0).st_ino, os.fstat(1).st_ino, os.fstat(2).st_ino
        return inodes, sys.stdout, sys.stderr, getattr(sys.stdout, "closed", None), getattr(sys.stderr, "closed", None)
    except (OSError, ValueError):
        return object()


def open_descriptors() -> list[int]:
    return [int(name) for name in os.listdir("/proc/self/fd")]
