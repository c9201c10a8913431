"""Intake: bytes in a FIFO become drafts of tasks, by way of a spool on disk.

Any process of the pool may read, under the queue lock. Nobody waits for the store while holding it.
"""

import os
import select
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ptaskd.config.paths import Paths, check_trusted
from ptaskd.config.settings import Settings
from ptaskd.errors import UsageError
from ptaskd.intake import lines
from ptaskd.intake.drafts import Drafter
from ptaskd.intake.fifo import Fifo, check_sharing
from ptaskd.intake.pipe import Pipe
from ptaskd.intake.spool import FifoState, Positions, Spool
from ptaskd.model.task import Draft
from ptaskd.system import libc
from ptaskd.system.files import open_private, remove, sync_file
from ptaskd.system.flock import Flock

_RESERVE = (1 << 20) + (1 << 17)
"""The size of a file that is deleted at a stop, so that a full pipe can be saved on a full disk."""


class Arrival(NamedTuple):
    """The drafts of a stream up to `position`. With `more`, others may follow."""

    stream: str
    position: int
    drafts: list[Draft]
    more: bool


class Intake:
    """The FIFOs and spools of a pool. A batch has none."""

    def __init__(self, paths: Paths, settings: Settings, timeout: float | None = None) -> None:
        self._paths = paths
        self._settings = settings
        self._fifos: list[tuple[Fifo, list[Pipe]]] = []
        self._drafters = {name: Drafter(settings, {"queue": name}) for name in settings.queues}
        self._timeout = timeout
        self.lock = Flock(paths.queue_lock, timeout)
        self.pipes: dict[int, Pipe] = {}

    def check(self, socket_activated: Sequence[int], ours_are_reading: bool) -> None:
        """Raise whatever would keep `open` from working, and change nothing."""
        activated = self._activated_by_queue(socket_activated)
        for name, queue in self._settings.queues.items():
            if name in activated:
                check_trusted(queue.fifo, status := os.fstat(activated[name]))
                check_sharing(queue, status.st_mode)
            else:
                check_sharing(queue, queue.fifo_mode)
                Fifo(self._paths, queue).check(ours_are_reading)

    def open(self, socket_activated: Sequence[int], ours_are_reading: bool) -> None:
        """Begin to read every queue's FIFO. Needs the lock. `socket_activated` are FIFOs that systemd holds."""
        activated = self._activated_by_queue(socket_activated)
        for name, queue in self._settings.queues.items():
            for spool in self._spools(name):
                spool.create()
            if name in activated:
                self._add(Pipe(queue, self._spools(name)[0], activated[name], socket_activated=True), ours_are_reading)
                continue
            fifo, pipes = Fifo(self._paths, queue), list[Pipe]()
            fifo.install(ours_are_reading)
            self._fifos.append((fifo, pipes))
            for inode, spool in zip(fifo.inodes, self._spools(name), strict=True):
                pipes.append(Pipe(queue, spool, open_private(inode, os.O_RDONLY | os.O_NONBLOCK)))
                self._add(pipes[-1], ours_are_reading)
        with suppress(OSError), open(self._paths.reserve, "ab", opener=open_private) as reserve:
            os.posix_fallocate(reserve.fileno(), 0, _RESERVE)

    def after_fork(self) -> None:
        """A forked worker needs a lock of its own."""
        self.lock = Flock(self._paths.queue_lock, self._timeout)

    def files(self) -> dict[str, Callable[[], None]]:
        """The files that `open` made, each with a way to make it again."""
        spools = {pipe.spool.path: pipe.spool.create for pipe in self.pipes.values()}
        return spools | {fifo.path: fifo.restore for fifo, _ in self._fifos}

    def watch(self, poller: select.epoll) -> None:
        """Have `poller` report new bytes. A write wakes one waiting process: the one that called this first."""
        for descriptor in self.pipes:
            with suppress(FileNotFoundError):
                poller.unregister(descriptor)
            poller.register(descriptor, select.EPOLLIN | select.EPOLLET | libc.EPOLLEXCLUSIVE)

    def drain(self, descriptors: Iterable[int] | None = None) -> tuple[bool, bool]:
        """Empty some pipes, or all, into their spools. Returns whether a spool grew, and whether bytes are left."""
        with self.lock:
            results = [self.pipes[descriptor].drain() for descriptor in descriptors or self.pipes]
        return any(each.grew for each in results), any(each.fifo is FifoState.NOT_EMPTY for each in results)

    def is_empty(self) -> bool:
        return not any(spool.has_content() for name in self._drafters for spool in self._spools(name))

    def arrivals(self, committed: Positions) -> Iterator[Arrival]:
        """Some of the lines of each spool that are not tasks yet."""
        for name, drafter in self._drafters.items():
            for spool in self._spools(name):
                if not spool.has_content():
                    continue
                position = committed(spool.stream())
                with self.lock:
                    found = spool.read(position)
                if found:
                    drafts = [draft for line in found.lines if (draft := lines.parse(drafter, line))]
                    yield Arrival(found.stream, found.position, drafts, found.more)

    def reclaimable(self, committed: Positions) -> list[tuple[Spool, str, int]]:
        """The spools to `reclaim` once the store has synced. After a power cut, even an empty spool may need that."""
        spools = [spool for spool in self._all_spools() if os.path.exists(spool.path)]
        positions = [(spool, committed(spool.stream())) for spool in spools]
        with self.lock:
            return [(spool, *found) for spool, position in positions if (found := spool.reclaimable(position))]

    def reclaim(self, reclaimable: Iterable[tuple[Spool, str, int]]) -> None:
        for spool, stream, position in reclaimable:
            with self.lock:
                spool.reclaim(stream, position)

    def start_new_streams(self, committed: Positions) -> None:
        """Give each spool a stream that no copy of this directory has. No other process may be reading."""
        for spool in self._all_spools():
            if os.path.exists(spool.path):
                position = committed(spool.stream())
                with self.lock:
                    spool.start_new_stream(position)

    def sync(self) -> None:
        for spool in self._all_spools():
            if spool.has_content():
                sync_file(spool.path)

    def shut_down(self) -> None:
        """Stop reading, as the last process of the pool. Needs the lock. After OSError, call it again.

        The inode that the public path names is closed last, once new writers have been sent to the other one.
        """
        remove(self._paths.reserve)
        for fifo, pipes in self._fifos:
            public = fifo.public()
            for pipe in sorted(pipes, key=lambda pipe: pipes.index(pipe) == public):
                if pipes.index(pipe) == public and pipe.descriptor >= 0:
                    with suppress(OSError):  # without the swap, a writer that comes late only gets EPIPE
                        fifo.swap()
                if pipe in self.pipes.values():
                    pipe.linger()
                    pipe.shut_down()
                    self.pipes = {number: each for number, each in self.pipes.items() if each is not pipe}
        self.close()

    def close(self) -> None:
        """Close this process's descriptors, while others go on reading."""
        for pipe in self.pipes.values():
            pipe.close()
        self.pipes = {}

    def _add(self, pipe: Pipe, ours_are_reading: bool) -> None:
        self.pipes[pipe.descriptor] = pipe
        pipe.take_over(ours_are_reading)

    def _spools(self, queue: str) -> list[Spool]:
        return [Spool(f"{self._paths.spool}/{queue}.{inode}") for inode in "ab"]

    def _all_spools(self) -> list[Spool]:
        return [spool for name in self._drafters for spool in self._spools(name)]

    def _activated_by_queue(self, socket_activated: Sequence[int]) -> dict[str, int]:
        """The descriptors that systemd passed, by the name of their queue."""
        by_path = {os.path.realpath(queue.fifo): name for name, queue in self._settings.queues.items()}
        matched = {}
        for descriptor in socket_activated:
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            if path not in by_path:
                raise UsageError(f"systemd passed {path}, which is no queue's FIFO; make 'fifo' name that path")
            matched[by_path[path]] = descriptor
        return matched
