"""The process that runs `--call` functions. This script imports nothing of ptaskd. Its other end is `call.py`.

Requests come through the pipe 5, and replies go through the pipe 6, in turn. Both are in `marshal` form.

- A request is four bytes of length, and then `(target, item, place, entries)`. With no `item` the target is only
  imported. `place` is a directory and variables, sent when they change. `entries` are the attempt's own variables.
- A reply is `(exit code, error, CPU time, peak memory, reusable, detached)`, in one small write. If it is `detached`,
  this process has let go of its stdout and stderr, and two new pipes come through the socket 3 before the next request.

Workers of the first release run this file by its path, with no argument, and talk through the socket alone.
"""

import _signal  # type: ignore[import-not-found]  # the enums of `signal` would cost more than a whole call
import ctypes
import errno
import importlib
import marshal
import os
import posix
import resource
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from functools import reduce

Reply = tuple[int | None, str | None, float, int, bool, bool]
Variables = dict[bytes, bytes]
_DETACHED = 5

_C = ctypes.CDLL(None)
_C_STDOUT = ctypes.c_void_p.in_dll(_C, "stdout")
_C.malloc.argtypes, _C.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
_MARSHAL_VERSION = 4
_LONGEST_ERROR = 500
_GENERATOR_FLAGS = 0x20 | 0x200  # inspect.CO_GENERATOR and CO_ASYNC_GENERATOR, without that large import
_SIGNALS = range(1, 32)
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Terminated(SystemExit):
    """What TERM raises. Like any SystemExit, it passes through `except Exception` and through an event loop."""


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

    def enter(self, entries: list[bytes]) -> None:
        """Undo what the last call changed, and set this attempt's own variables."""
        if self._current != self._wanted:
            for name in self._current.keys() - self._wanted.keys():
                del os.environb[name]
            for name, value in self._wanted.items() - self._current.items():
                self._put(name + b"=" + value)
        for entry in entries:
            if entry not in self._entries:
                self._put(entry)
        self._entries = entries

    def keep_changes(self) -> None:
        """What a module sets as it is imported holds for all of its calls."""
        self._from_imports |= dict(self._current.items() - self._wanted.items())
        self._wanted |= self._from_imports

    def _put(self, entry: bytes) -> None:
        name, _, value = entry.partition(b"=")
        buffer = self._buffers.get(name)
        if buffer is None or len(buffer) <= len(entry):
            buffer = self._buffers[name] = allocate_for_life(2 * len(entry))
        buffer.value = entry
        if _C.putenv(buffer):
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
    if not (address := _C.malloc(size)):
        raise MemoryError
    return (ctypes.c_char * size).from_address(address)


class Baseline:
    """The state of the process as the imports left it, to which it returns after each call."""

    def __init__(self) -> None:
        self._handlers = list(map(_signal.getsignal, _SIGNALS))
        self._blocked = _signal.pthread_sigmask(signal.SIG_BLOCK, ())
        self._alarm = signal.getitimer(signal.ITIMER_REAL)
        self._umask = os.umask(0o077)
        os.umask(self._umask)
        self._stdin = sys.stdin
        self.streams = state_of_streams()
        in_use, limit = len(open_descriptors()), resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._halfway_descriptor = (in_use + limit) // 2

    def restore(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, *self._alarm)
        if (handlers := list(map(_signal.getsignal, _SIGNALS))) != self._handlers:
            for number, found, wanted in zip(_SIGNALS, handlers, self._handlers, strict=True):
                if found != wanted and wanted is not None:
                    _signal.signal(number, wanted)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, self._blocked)
        os.umask(self._umask)
        if getattr(self._stdin, "closed", False):  # the builtin `exit` closes it
            self._stdin = open(0, closefd=False)  # noqa: SIM115
        sys.stdin = self._stdin

    def is_short_of_descriptors(self) -> bool:
        """The kernel gives out the lowest free number, so this one is open once calls have used half of the room."""
        try:
            os.get_inheritable(self._halfway_descriptor)
        except OSError:
            return False
        return True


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


class EventLoop:
    """One loop for all calls, since locks, queues and connections belong to the loop that first used them."""

    def __init__(self) -> None:
        import asyncio

        try:
            with warnings.catch_warnings(action="ignore"):
                self._loop = asyncio.get_event_loop()  # the import may have made one, and tied things to it
        except RuntimeError:
            self._loop = asyncio.new_event_loop()

    def run(self, call: Awaitable[object]) -> None:
        """Like `asyncio.run`, it cancels the tasks that are left, and lets them clean up."""
        import asyncio

        if self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        try:
            self._loop.run_until_complete(call)
        finally:
            if tasks := asyncio.all_tasks(self._loop):
                for task in tasks:
                    task.cancel()
                ended = asyncio.gather(*tasks, return_exceptions=True)
                while not ended.done():
                    with suppress(SystemExit):  # a task that awaited the one that raised it raises it again
                        self._loop.run_until_complete(ended)


class Callee:
    def __init__(self, may_detach: bool) -> None:
        self.outputs = Outputs()
        self.terminated = False
        self._may_detach = may_detach
        self._home = self._cwd = os.getcwdb()
        self._functions: dict[str, Callable[[str], object]] = {}
        self._environment = Environment()
        self._loop: EventLoop | None = None
        self._reusable = True
        self._room_for_a_traceback = bytes(1 << 21)
        self._pid = os.getpid()
        self._cpu_time = 0.0
        self._page_faults_of_children = 0
        signal.signal(signal.SIGTERM, self._terminate)
        os.register_at_fork(after_in_child=self._after_fork)
        self._baseline = Baseline()

    def answer(
        self, target: str, item: bytes | None, place: tuple[bytes, Variables] | None, entries: list[bytes]
    ) -> Reply:
        if place:
            self._cwd, variables = place
            self._environment.change(variables)
        self._environment.enter(entries)
        code, error = self._run(target, item)
        flush_streams()
        if os.getpid() != self._pid:  # the function forked, and its child returned
            os._exit(code or 0)
        if self.terminated:
            raise Terminated
        own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
        before, self._cpu_time = self._cpu_time, own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
        detached = False
        try:
            must_detach = self._may_detach and item is not None and self._may_have_left_a_writer(children)
            self._baseline.restore()
            if self._baseline.streams != state_of_streams() or self._baseline.is_short_of_descriptors():
                self._reusable = False
            if must_detach:
                self.outputs.detach()
                self._baseline.streams, detached = state_of_streams(), True
        except (OSError, ValueError):
            self._reusable = False
        return code, error, self._cpu_time - before, own.ru_maxrss * 1024, self._reusable, detached

    def _run(self, target: str, item: bytes | None) -> tuple[int | None, str | None]:
        """Returns an exit code, or else a summary of what the function raised."""
        try:
            function = self._functions.get(target) or self._load(target)
            if item is not None:
                os.chdir(self._cwd)
                if hasattr(result := function(os.fsdecode(item)), "__await__"):
                    self._loop = self._loop or EventLoop()
                    self._loop.run(result)
        except SystemExit as leaving:
            if target in self._functions and isinstance(leaving.code, int | None):
                return (leaving.code or 0) & 0xFF, None
            return None, f"SystemExit: {leaving.code}"[:_LONGEST_ERROR]
        except BaseException as error:
            if is_shortage(error):
                self._reusable, self._room_for_a_traceback = False, b""
            print_traceback(error)
            if target not in self._functions and isinstance(error, ModuleNotFoundError):
                return None, f"{summary(error)} (the interpreter is {sys.executable})"
            return None, summary(error)
        return 0, None

    def _load(self, target: str) -> Callable[[str], object]:
        self._reusable = False  # an import that fails leaves its modules half made
        os.chdir(self._home)
        module, _, name = target.partition(":")
        function: object = reduce(getattr, name.split("."), importlib.import_module(module))
        if not callable(function):
            raise TypeError(f"{target} is not a function")
        if getattr(getattr(function, "__code__", None), "co_flags", 0) & _GENERATOR_FLAGS:
            raise TypeError(f"{target} is a generator, so a call would run none of it; take out the yield")
        self._environment.keep_changes()
        self._functions[target], self._baseline, self._reusable = function, Baseline(), True
        return function

    def _may_have_left_a_writer(self, children: resource.struct_rusage) -> bool:
        """Whether there is a thread or a child, or a child has ended that may have left children of its own."""
        before, self._page_faults_of_children = self._page_faults_of_children, children.ru_minflt
        if before != children.ru_minflt or threading.active_count() > 1:
            return True
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return bool(_signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN)  # then children leave no trace
        return True

    def _terminate(self, _number: int, _frame: object) -> None:
        if not self.terminated:
            self.terminated = True
            raise Terminated(128 + signal.SIGTERM)

    def _after_fork(self) -> None:
        """`multiprocessing` counts on TERM to end its processes at once."""
        if signal.getsignal(signal.SIGTERM) == self._terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def is_shortage(error: BaseException | None) -> bool:
    """Whether the process ran out of memory, descriptors or threads, even if a library has wrapped the error."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _SHORTAGES):
            return True
        if isinstance(error, RuntimeError) and error.args == ("can't start new thread",):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def print_traceback(error: BaseException) -> None:
    lines = traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
    flush_streams()
    with suppress(OSError), open(2, "w", errors="backslashreplace", closefd=False) as stderr:
        stderr.writelines(lines)


def summary(error: BaseException) -> str:
    """The line of a traceback that names the exception, without the source lines before it or the notes after it."""
    lines = traceback.format_exception_only(error)
    return next(line for line in lines if not line.startswith(" ")).strip()[:_LONGEST_ERROR]


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 (`suppress` takes longer than the flush)
            stream.flush()
        except (OSError, ValueError, AttributeError):
            pass
    _C.fflush(_C_STDOUT)


def state_of_streams() -> object:
    """Differs after a call that closed or redirected a standard stream."""
    try:
        inodes = os.fstat(0).st_ino, os.fstat(1).st_ino, os.fstat(2).st_ino
        return inodes, sys.stdout, sys.stderr, getattr(sys.stdout, "closed", None), getattr(sys.stderr, "closed", None)
    except (OSError, ValueError):
        return object()


def open_descriptors() -> list[int]:
    return [int(name) for name in os.listdir("/proc/self/fd")]


def reply_in_marshal(reply: Reply) -> bytes:
    return marshal.dumps(reply, _MARSHAL_VERSION)


def reply_in_json() -> Callable[[Reply], bytes]:
    """For a worker of the first release, which reads a line that lacks `detached`, and has no new pipes to give."""
    import json

    return lambda reply: json.dumps(reply[:-1]).encode() + b"\n"


def serve(
    callee: Callee, channel: socket.socket, requests: int, replies: int, encode: Callable[[Reply], bytes]
) -> None:
    with open(requests, "rb", closefd=False) as reader:
        while size := reader.read(4):
            reply = callee.answer(*marshal.loads(reader.read(int.from_bytes(size, "big"))))
            os.write(replies, encode(reply))
            if reply[_DETACHED] and (pipes := socket.recv_fds(channel, 1, 2)[1]):
                callee.outputs.attach(pipes)


def main() -> None:
    is_first_release = len(sys.argv) == 1
    encode = reply_in_json() if is_first_release else reply_in_marshal
    channel = socket.socket(fileno=3)
    requests, replies = (3, 3) if is_first_release else (5, 6)
    for descriptor in (3, requests, replies):
        os.set_inheritable(descriptor, False)
    sys.path.insert(0, os.getcwd())
    sys.argv = ["ptaskd"]
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="surrogateescape", line_buffering=True)  # type: ignore[union-attr]
    callee = Callee(may_detach=not is_first_release)
    try:
        with channel, suppress(ConnectionError):  # the worker has died
            serve(callee, channel, requests, replies, encode)
    finally:
        if callee.terminated:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    main()
