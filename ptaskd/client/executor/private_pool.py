"""The pool that an Executor starts for itself. Its other end is `batch/private_pool.py`.

It runs in a new interpreter, since the caller may have threads and a large heap. It watches the caller's process,
and not a descriptor or a thread, so it ends exactly when the caller does.
"""

import fcntl
import json
import operator
import os
import select
import shutil
import signal
import socket
import sys
import threading
from array import array
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress

import ptaskd
from ptaskd.client.executor.printing import Printer
from ptaskd.config.paths import Paths
from ptaskd.config.schema import MAX_WORKERS
from ptaskd.errors import NotRunning, PtaskdError, UsageError
from ptaskd.ipc import private_channel as channel
from ptaskd.ipc.slots import SUPERVISOR, Slots
from ptaskd.model import options
from ptaskd.system import libc
from ptaskd.system.cpus import usable_cpus

_PROGRAM = (
    "import gc, sys; gc.disable(); sys.path.insert(0, sys.argv.pop()); import ptaskd; del sys.path[0]; "
    "from ptaskd.batch.private_pool import main; main()"
)
"""It finds the caller's own ptaskd, and otherwise needs only the standard library."""
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.abspath(ptaskd.__file__)))
_STREAMS = {kind: stream for stream, kind in channel.OUTPUT.items()}
_IDS_PER_MESSAGE = channel.LONGEST_BODY // array(channel.ID_TYPE).itemsize
_MOST_MESSAGES_WAITING = 4096
"""More than the socket holds. So one round takes all that was there, and yet ends while calls keep printing."""
_SECONDS_TO_LEAVE = 20.0


class PrivatePool:
    """Without a `record` the constructor does not wait for the pool. Any thread may use the methods."""

    def __init__(
        self,
        workers: int | None = None,
        record: str | os.PathLike[str] | None = None,
        gpus: Iterable[int | str] | None = None,
        needs: Mapping[str, int] | None = None,
    ) -> None:
        names = _name_gpus(gpus)
        _check_needs(needs, names)
        self.workers = _count_workers(workers, names)
        self.error: PtaskdError | None = None
        """Why the pool runs no more calls. `forward_output` sets it. The store stays readable until `close`."""
        self._temporary = record is None
        self._caller = os.getpid()
        self._paths: Paths | None = None
        self.printer = Printer()
        self._lock = threading.RLock()
        self._closing = self._closed = self._has_cleaned_up = False
        given = {"caller": self._caller, "workers": self.workers, "gpus": ",".join(names) or None}
        self._socket, self._pid, self._pidfd = _spawn(given | {"record": _check_record(record)})
        self.descriptors = (self._socket.fileno(), self._pidfd)
        """When one of these is readable, `forward_output` has something to do."""
        self._poller = select.poll()
        for descriptor in self.descriptors:
            self._poller.register(descriptor, select.POLLIN)
        if not self._temporary:
            with ExitStack() as on_failure:
                on_failure.callback(self.close, stop=True)
                self._wait_until_ready()
                on_failure.pop_all()

    @property
    def paths(self) -> Paths:
        """Waits until the pool is ready, and raises if it could not start."""
        return self._paths or self._wait_until_ready()

    def forward_output(self) -> None:
        """Print all that the calls have printed so far, and notice if the pool has died. It waits for neither."""
        with self._lock:
            if self._closed or not (readable := dict(self._poller.poll(0))):
                return
            for _ in range(_MOST_MESSAGES_WAITING):
                if not (message := self._receive()):
                    break
                self._handle(message[:1], message[1:])
            self.printer.flush()
            if self._pidfd in readable and not self._closing:
                self._fail("its main process was killed" if self._paths else "it died as it started")

    def release(self, ids: Sequence[int]) -> None:
        """Let the pool delete these ended tasks with their files, unless it keeps a record."""
        if self._temporary:
            for start in range(0, len(ids), _IDS_PER_MESSAGE):
                self._send(channel.RELEASE + array(channel.ID_TYPE, ids[start : start + _IDS_PER_MESSAGE]).tobytes())

    def close(self, stop: bool) -> None:
        """Returns when the pool's processes and temporary files are gone. With `stop`, running calls are ended."""
        if os.getpid() != self._caller or self._closed:
            return
        self._closing = True
        if stop:
            with suppress(OSError):  # another thread has just closed it
                self._socket.shutdown(socket.SHUT_WR)
        else:
            self._send(channel.FINISH)
        with self._lock:
            if self._closed:
                return
            while self._pidfd not in dict(self._poller.poll()):
                self.forward_output()
            self.forward_output()
            self._closed = True
            self._socket.close()
            with suppress(ChildProcessError):  # the caller may ignore SIGCHLD, or reap all of its children
                os.waitpid(self._pid, os.WNOHANG)
            os.close(self._pidfd)
            if self._paths and not self._has_cleaned_up:
                self._remove_remains(self._paths)

    def _wait_until_ready(self) -> Paths:
        with self._lock:
            while self._paths is None:
                if self.error or self._closing:
                    raise self.error or NotRunning("the Executor was shut down before its pool had started")
                self._poller.poll()
                self.forward_output()
            return self._paths

    def _receive(self) -> bytes:
        try:
            return self._socket.recv(channel.LONGEST_MESSAGE, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return b""
        except ConnectionResetError:  # the pool has left messages unread; its own are still to be had
            return self._receive()

    def _send(self, message: bytes) -> None:
        if self.error is None:
            with suppress(OSError):  # `forward_output` reports a pool that has gone
                self._socket.send(message, socket.MSG_NOSIGNAL)

    def _handle(self, kind: bytes, body: bytes) -> None:
        if kind in _STREAMS:
            self.printer.write(_STREAMS[kind], body[-channel.WRITER.size :], body[: -channel.WRITER.size])
        elif kind == channel.READY:
            self._paths = Paths(os.fsdecode(body))
        elif kind == channel.DONE:
            self._has_cleaned_up = True
        elif kind == channel.REFUSED:
            self.error = UsageError(os.fsdecode(body))
        elif self._paths is None:
            self.error = PtaskdError(f"the Executor's pool cannot start: {os.fsdecode(body)}")
        else:
            self._fail(os.fsdecode(body))

    def _fail(self, cause: str) -> None:
        remedy = "make a new Executor" if self._temporary else "a new one with the same record keeps what has finished"
        self.error = self.error or NotRunning(f"the Executor's pool has gone, because {cause}; {remedy}")

    def _remove_remains(self, paths: Paths) -> None:
        """A supervisor cleans up after a killed foreground. If both were killed, the workers are still there."""
        slots = Slots(paths)
        slots.wait_until_gone(SUPERVISOR, _SECONDS_TO_LEAVE)
        if slots.holder(SUPERVISOR) is None:
            for index in slots.indexes():
                slots.send(index, signal.SIGTERM)
            for index in slots.indexes():
                slots.wait_until_gone(index, _SECONDS_TO_LEAVE)
        if self._temporary:
            shutil.rmtree(paths.directory, ignore_errors=True)


def _spawn(given: Mapping[str, object]) -> tuple[socket.socket, int, int]:
    """Returns the socket to the new process, its PID and a pidfd of it."""
    if not sys.executable or getattr(sys, "frozen", False):  # a frozen program would start itself again
        raise UsageError("an Executor needs a Python interpreter, and sys.executable is none; run the program with one")
    flags = ("-P", "-S", "-Wignore", f"-Xutf8={sys.flags.utf8_mode}")
    argv = [sys.executable, *flags, "-c", _PROGRAM, json.dumps(given), _PACKAGE_PARENT]
    _fill_standard_streams()
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs, ExitStack() as on_failure:
        on_failure.enter_context(ours)
        for end in (ours, theirs):
            end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        # Some C libraries would close a descriptor that already has its final number.
        with open(fcntl.fcntl(theirs, fcntl.F_DUPFD_CLOEXEC, channel.DESCRIPTOR + 1), "rb", 0) as copy:
            actions = [
                (os.POSIX_SPAWN_DUP2, copy.fileno(), channel.DESCRIPTOR),
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            ]
            try:
                pid = os.posix_spawn(
                    argv[0], argv, os.environb, file_actions=actions, setsigmask=signal.valid_signals()
                )
                pidfd = libc.pidfd_open(pid)
            except OSError as error:
                raise PtaskdError(f"the Executor's pool cannot start {sys.executable}: {error.strerror}") from None
        on_failure.pop_all()
    return ours, pid, pidfd


def _fill_standard_streams() -> None:
    """A closed standard stream becomes /dev/null, so that nothing is printed into a file that takes its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _count_workers(workers: int | None, gpus: Sequence[str]) -> int:
    if workers is None:
        return len(gpus) or usable_cpus()
    if not 1 <= (count := operator.index(workers)) <= MAX_WORKERS:
        raise UsageError(f"max_workers is {count}; give a number from 1 to {MAX_WORKERS}")
    return count


def _check_record(record: object) -> str | None:
    if record is None:
        return None
    if not isinstance(record, str | os.PathLike) or "\0" in os.fsdecode(record):
        raise UsageError(f"record= takes the path of a directory, which {record!r:.80} is not")
    return os.fsdecode(record)


def _name_gpus(gpus: Iterable[int | str] | None) -> list[str]:
    if gpus is None:
        return []
    listed = gpus.split(",") if isinstance(gpus, str) else gpus
    names = [str(gpu).strip() for gpu in listed] if isinstance(listed, Iterable) else []
    if not names or not all(name.isprintable() and name and "," not in name for name in names):
        raise UsageError(f"gpus= takes a list of GPUs, such as [0, 1], which {gpus!r:.80} is not")
    if len(set(names)) < len(names):
        raise UsageError(f"gpus={gpus!r:.80} names a GPU twice; for several calls on each GPU, raise max_workers")
    return names


def _check_needs(needs: object, gpus: Sequence[str]) -> None:
    wanted = options.parse_keys({"needs": needs}, options.PARSERS, "").get("needs", {})
    for name, amount in wanted.items():
        if name != "gpu":
            raise UsageError(
                f"an Executor's own pool has no resource {name!r}; limit the calls with max_workers, "
                "or use Client().executor() on a pool that has it"
            )
        if amount > len(gpus):
            raise UsageError(
                f"each call needs {amount} of 'gpu', and the Executor has {len(gpus)}; name them, as in gpus=[0, 1]"
            )
