"""Writers: threads that take batches from one queue and hand them to a pool, each in its own way."""

import os
import select
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from queue import Queue

import ptaskd
from chaosrun.host import Host
from chaosrun.probes import note
from chaosrun.workload import Line

_PAUSE = 0.01
_FIRST_URGENT_LINE = 10**9


class Writer(threading.Thread, ABC):
    """A batch is `accepted` once its write has returned."""

    def __init__(self, batches: Queue[list[Line]], root: Path) -> None:
        super().__init__(daemon=True)
        self._batches = batches
        self._root = root
        self.accepted: list[Line] = []
        self.refusals = 0

    def run(self) -> None:
        while batch := self._batches.get():
            self.write(batch)
            self.accepted += batch
            self._batches.task_done()
            time.sleep(_PAUSE)

    @abstractmethod
    def write(self, batch: list[Line]) -> None: ...


class FifoWriter(Writer):
    """One that `stays` keeps its FIFO open until it gets EPIPE. Any other opens it for each write, like `echo`."""

    def __init__(self, batches: Queue[list[Line]], root: Path, host: Host, stays: bool) -> None:
        super().__init__(batches, root)
        self._host = host
        self._stays = stays
        self._open: dict[str, int] = {}
        self._pen = threading.Lock()
        host.pens.append(self._pen)

    def write(self, batch: list[Line]) -> None:
        content = b"".join(line.as_bytes(self._root) for line in batch)
        assert len(content) <= select.PIPE_BUF
        while not self._try("queue.fifo" if batch[0].queue == "default" else f"{batch[0].queue}.fifo", content):
            self.refusals += 1

    def _try(self, name: str, content: bytes) -> bool:
        with self._pen:
            fifo = self._open.pop(name, None) or os.open(self._host.directory / name, os.O_WRONLY)
            try:
                os.write(fifo, content)
            except BrokenPipeError:
                os.close(fifo)
                return False
            if self._stays:
                self._open[name] = fifo
            else:
                os.close(fifo)
            return True


class Submitter(Writer):
    def __init__(self, batches: Queue[list[Line]], root: Path, client: ptaskd.Client) -> None:
        super().__init__(batches, root)
        self._client = client

    def write(self, batch: list[Line]) -> None:
        submit(self._client, self._root, batch)


class UrgentSubmitter:
    """Submits single tasks of a high priority for the faults, apart from the batches."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.accepted: list[Line] = []

    def submit(self, host: Host, behaviour: str) -> Line:
        line = Line(_FIRST_URGENT_LINE + len(self.accepted), behaviour, priority=1)
        [task] = submit(ptaskd.Client(host.directory), self._root, [line])
        note(self._root, "submitted", host.directory.name, task.id)
        self.accepted.append(line)
        return line


def submit(client: ptaskd.Client, root: Path, batch: list[Line]) -> list[ptaskd.Task]:
    """A submit that failed with the server may have committed, so the next try looks first."""
    is_in_doubt = False
    while True:
        with suppress(ptaskd.StoreError):
            if is_in_doubt and (found := client.list(name=batch[0].name)):
                return found
            return client.submit_many(line.as_mapping(root) for line in batch)
        is_in_doubt = True
        time.sleep(0.2)
