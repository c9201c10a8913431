"""Turning a child into a daemon, and hearing back from it once it is ready."""

import ctypes
import json
import os
import select
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from ptaskd.ipc import control
from ptaskd.pool.worker.boot import close_all_but
from ptaskd.system.process import TOKEN_VARIABLE

Tell = Callable[[control.Message], None]

SECONDS_TO_UNWIND = 3.0
"""How long a start that has been sent TERM may take to clean up, before it gets KILL."""


class Daemon:
    """The parent's handle. The daemon runs `serve`, which may send one message back."""

    def __init__(self, serve: Callable[[Tell], None], directory: str, keep: Sequence[int]) -> None:
        self._reader, writer = os.pipe()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._group = os.fork()
        if self._group == 0:
            try:
                _leave_caller(directory, [writer, *keep])
                serve(lambda message: _send(writer, message))
            finally:
                os._exit(0)
        os.close(writer)
        os.waitid(os.P_PID, self._group, os.WEXITED | os.WNOWAIT)  # until it is reaped, no other group gets its number

    def has_answered(self, within: float | None) -> bool:
        waiting = select.poll()
        waiting.register(self._reader, select.POLLIN)
        return bool(waiting.poll(None if within is None else within * 1000))

    def answer(self) -> control.Message | None:
        """None if the daemon died without one."""
        with open(self._reader, "rb", closefd=False) as pipe:
            line = pipe.readline()
        return json.loads(line) if line else None

    def end(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._group, signal.SIGTERM)
            answered = False
            with suppress(KeyboardInterrupt):
                answered = self.has_answered(SECONDS_TO_UNWIND)
            if not answered:
                os.killpg(self._group, signal.SIGKILL)

    def close(self) -> None:
        os.close(self._reader)
        os.waitpid(self._group, 0)


@contextmanager
def detached(serve: Callable[[Tell], None], directory: str, keep: Sequence[int]) -> Iterator[Daemon]:
    """Ctrl-C inside the block ends the daemon. It outlives any other end of this process."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    daemon = Daemon(serve, directory, keep)
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield daemon
    except KeyboardInterrupt:
        daemon.end()
        raise
    finally:
        daemon.close()


def _leave_caller(directory: str, keep: Sequence[int]) -> None:
    _drop_token()
    os.setsid()
    if os.fork():  # a process that leads no session can never acquire a terminal
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    os.chdir(directory)
    null = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(null, stream)
    close_all_but(keep)


def _drop_token() -> None:
    """A pool that a task starts must not be ended with that task.

    Others look for the token in /proc/PID/environ, which shows the original memory, so it is erased there too.
    """
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    if value := getenv(TOKEN_VARIABLE.encode()):
        del os.environ[TOKEN_VARIABLE]
        entry = value - len(f"{TOKEN_VARIABLE}=")
        ctypes.memset(entry, 0, len(ctypes.string_at(entry)))


def _send(pipe: int, message: control.Message) -> None:
    with suppress(BrokenPipeError), open(pipe, "w") as parent:
        parent.write(json.dumps(message) + "\n")
