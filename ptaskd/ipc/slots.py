"""Slots: the files whose locks show which processes of a pool are alive.

Slot 0 is the supervisor's, and 1 to N are the workers'. A process holds a record lock on its slot's file for life.
The kernel releases the lock however the process dies, and can name the holder's PID, so ptaskd never reads a pid file.

The file also has two small fields: an order for the holder, and a note from the holder for whoever cleans up
after it. Their space is allocated beforehand, so they work on a full disk.
"""

import errno
import fcntl
import json
import os
import signal
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ptaskd.config.paths import Paths
from ptaskd.errors import PtaskdError
from ptaskd.ipc import machine
from ptaskd.system import libc
from ptaskd.system.descriptors import is_readable
from ptaskd.system.files import is_deleted, open_private, remove, write_file
from ptaskd.system.flock import try_lock

SUPERVISOR = 0
STARTER = -1
"""Held by a supervisor until its pool is ready, so that `stop` can find a start that hangs."""
OUT_OF_REACH = 0
"""Stands for the PID of a holder that is in a PID namespace that we cannot see, or on another machine."""
ORDER_SIGNAL = signal.SIGUSR1
"""Tells a worker to read its order, and to look whether it has a claim or its attempt has a request."""

_FLOCK = struct.Struct("hhqqi4x")
_ORDER, _NOTE, _CLAIM, _SIZE = 0, 128, 4096, 8192


class Slots:
    """The slots of one pool.

    A process drops its record lock when it closes any descriptor of that file, so it must
    read slots only through the Slots object with which it took its own.
    """

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self.held: dict[int, int] = {}

    def take(self, index: int, inherited: int | None = None) -> bool:
        """Hold a slot from now on. False if another process has it.

        The flock beside the record lock passes to a child until that child executes its program.
        So a slot does not come free while a task is half spawned, and cannot yet be found by its token.
        """
        descriptor = inherited or open_private(self.path(index), os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if index in (SUPERVISOR, STARTER):
                machine.record_machine(self._paths)
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if index != STARTER:
                os.posix_fallocate(descriptor, 0, _SIZE)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return False
            raise
        os.set_inheritable(descriptor, False)
        self.held[index] = descriptor
        with suppress(OSError):
            write_file(self._pid_file(index), b"%d\n" % os.getpid())
        return True

    def take_when_free(self, index: int, inherited: int | None = None) -> None:
        """Wait for a holder that is about to let go, such as a child that a dead process had just forked."""
        while not self.take(index, inherited):
            time.sleep(0.01)

    def restore(self, index: int) -> None:
        """Take a slot of ours again, with its note, if its file was deleted."""
        if (old := self.held.get(index)) is None or not is_deleted(old):
            return
        note = self.note(index)
        if self.take(index):
            os.close(old)
            self.set_note(index, note)

    def path(self, index: int) -> str:
        return f"{self._paths.slots}/{index}"

    def release(self, index: int) -> None:
        self.remove_pid_file(index)
        if index == SUPERVISOR and not self.workers():
            machine.forget_machine(self._paths)
        os.close(self.held.pop(index))

    def refuse_other_machine(self) -> None:
        """Raise if another machine runs this pool, or may do so unseen because locks do not reach it."""
        if (other := machine.other_machine(self._paths)) is None:
            return
        refusal = f"the pool in {self._paths.directory} runs on the machine {other.name}; run the command there"
        if self.in_use() or self.holder(STARTER) is not None:
            raise PtaskdError(refusal)
        from ptaskd.system.mounts import network_filesystem

        if other.identity != machine.Machine.current().identity and network_filesystem(self._paths.state):
            raise PtaskdError(f"{refusal}, or, if that machine is down, delete {machine.record_path(self._paths)}")

    def remove_pid_file(self, index: int) -> None:
        remove(self._pid_file(index))

    def remove_stale_pid_files(self) -> None:
        """Leave only those of the slots that are held. No worker may be starting meanwhile."""
        held = [self._pid_file(index) for index in self.in_use()]
        with suppress(FileNotFoundError):
            for path in {entry.path for entry in os.scandir(self._paths.pids) if not entry.is_dir()} - {*held}:
                remove(path)

    def holder(self, index: int) -> int | None:
        """The PID that holds a slot, or OUT_OF_REACH. The kernel gives 0 or less for a holder that it cannot name."""
        if index in self.held:
            return os.getpid()
        with suppress(FileNotFoundError), self._open(index) as descriptor:
            answer = fcntl.fcntl(descriptor, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
            kind, *_, pid = _FLOCK.unpack(answer)
            return None if kind == fcntl.F_UNLCK else max(int(pid), OUT_OF_REACH)
        return None

    def is_free(self, index: int) -> bool:
        """Whether the last holder is gone, and any child of it has executed its program."""
        with suppress(FileNotFoundError), self._open(index) as descriptor:
            return try_lock(descriptor)
        return True

    def indexes(self) -> list[int]:
        """Every worker's slot that was ever taken."""
        with suppress(FileNotFoundError):
            return sorted(int(name) for name in os.listdir(self._paths.slots) if name.isdigit() and name != "0")
        return []

    def workers(self) -> dict[int, int]:
        """The PID of each live worker, by slot."""
        return {index: pid for index in self.indexes() if (pid := self.holder(index)) is not None}

    def readers(self) -> list[int]:
        """The slots whose holders have the FIFOs open. The answer stands while the queue lock is held."""
        return [index for index in self.in_use() if self.note(index).get("has_shut") != self.holder(index)]

    def stop_reading(self, index: int) -> None:
        """Note that this process has closed the FIFOs, so that no other process relies on it to save their content."""
        self.set_note(index, self.note(index) | {"has_shut": os.getpid()})

    def pidfd(self, index: int) -> int | None:
        """A pidfd of the holder, for the caller to close. It is never of a process that has reused the PID."""
        if not (pid := self.holder(index)) or machine.other_machine(self._paths):
            return None
        try:
            pidfd = libc.pidfd_open(pid)
        except ProcessLookupError:
            return None
        if self.holder(index) == pid:
            return pidfd
        os.close(pidfd)
        return None

    def send(self, index: int, *numbers: int) -> None:
        """Signal the holder, if there is one."""
        if (pidfd := self.pidfd(index)) is not None:
            signal_pidfd(pidfd, *numbers)
            os.close(pidfd)

    def wait_until_gone(self, index: int, seconds: float) -> None:
        """Sleep until the holder has exited, for `seconds` at most."""
        if (pidfd := self.pidfd(index)) is not None:
            is_readable(pidfd, seconds)
            os.close(pidfd)
        elif self.holder(index) is not None:
            time.sleep(seconds)

    def directory_identity(self) -> list[int]:
        """Within one boot, it stays the same when the pool's directory is renamed, and differs for a copy."""
        status = os.stat(self._paths.directory)
        return [status.st_dev, status.st_ino]

    def prepare(self, index: int) -> None:
        """Call this before a fork. An order then reaches the new worker, even if that has yet to take its slot."""
        os.close(open_private(self.path(index), os.O_RDWR | os.O_CREAT))
        self.set_order(index, {})

    def order(self, index: int) -> dict[str, Any]:
        return self._read(index, _ORDER, _NOTE)

    def set_order(self, index: int, order: dict[str, Any]) -> None:
        self._write(index, _ORDER, json.dumps(order))

    def note(self, index: int) -> dict[str, Any]:
        return self._read(index, _NOTE, _CLAIM)

    def set_note(self, index: int, note: dict[str, Any]) -> None:
        self.write_note(index, json.dumps(note))

    def write_note(self, index: int, note: str) -> None:
        """As `set_note`, for a worker that has the JSON ready."""
        self._write(index, _NOTE, note)

    def in_use(self) -> list[int]:
        return [index for index in (SUPERVISOR, *self.indexes()) if self.holder(index) is not None]

    def write_claim(self, index: int, claim: bytes) -> None:
        """Leave the encoded claim that a worker is about to be given."""
        with self._open(index) as descriptor:
            if os.pwrite(descriptor, claim, _CLAIM) < len(claim):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self.path(index))

    def read_claim(self, index: int) -> bytes:
        """The last claim, and whatever a longer one has left behind it."""
        with self._open(index) as descriptor:
            return os.pread(descriptor, os.fstat(descriptor).st_size, _CLAIM)

    def _read(self, index: int, start: int, end: int) -> dict[str, Any]:
        with suppress(FileNotFoundError, ValueError, TypeError), self._open(index) as descriptor:
            return dict(json.loads(os.pread(descriptor, end - start, start).partition(b"\n")[0].decode()))
        return {}

    def _write(self, index: int, start: int, content: str) -> None:
        line = content.encode() + b"\n"
        if index in self.held:
            os.pwrite(self.held[index], line, start)
            return
        with suppress(FileNotFoundError), self._open(index) as descriptor:
            os.pwrite(descriptor, line, start)

    @contextmanager
    def _open(self, index: int) -> Iterator[int]:
        if index in self.held:
            yield self.held[index]
            return
        descriptor = open_private(self.path(index), os.O_RDWR)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _pid_file(self, index: int) -> str:
        name = {SUPERVISOR: "supervisor", STARTER: "starting"}.get(index, f"worker-{index}")
        return f"{self._paths.pids}/{name}.pid"


def signal_pidfd(pidfd: int, *numbers: int) -> None:
    """Signal a process, unless it is gone."""
    with suppress(ProcessLookupError):
        for number in numbers:
            libc.pidfd_send_signal(pidfd, number)
