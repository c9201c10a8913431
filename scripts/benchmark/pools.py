"""A running pool, driven through its FIFO and the installed command."""

import json
import sysconfig
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from benchmark.timing import Trial, clock, expect, run, until
from benchmark.workspace import WORKERS, Workspace
from ptaskd.client.session import Session
from ptaskd.config.paths import Paths

PTASKD = str(Path(sysconfig.get_path("scripts"), "ptaskd"))
EMPTY_FUNCTION = "empty:function"


class Pool:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def run(self, *arguments: str) -> bytes:
        return run([PTASKD, *arguments], cwd=self.directory)

    def write(self, lines: bytes, fifo: str = "queue.fifo") -> None:
        with open(self.directory / fifo, "ab") as writer:
            writer.write(lines)

    def status(self) -> Any:
        return json.loads(self.run("status", "--json"))

    def counts(self) -> Counter[str]:
        """Read in this process, since a command for each look would take a core from the work."""
        with Session(Paths(self.directory)) as session:
            return Counter(session.store.stats.counts())

    def workers(self) -> list[psutil.Process]:
        return [psutil.Process(worker["pid"]) for worker in self.status()["workers"]]

    def supervisor(self) -> psutil.Process:
        return psutil.Process(self.status()["supervisor_pid"])

    def cpu_times(self) -> tuple[float, float]:
        """The CPU seconds so far of the supervisor and the workers, and of all that the workers started."""
        own = [self.supervisor(), *(workers := self.workers())]
        living = [child for worker in workers for child in worker.children()]
        reaped = sum(sum(each.cpu_times()[2:4]) for each in workers)
        return _cpu_time(own), _cpu_time(living) + reaped

    def fill(self, lines: bytes, fifo: str = "queue.fifo") -> float:
        """The seconds from the first write until all of `lines`, which cannot start, are queued."""
        wanted = self.counts()["queued"] + lines.count(b"\n")

        def work() -> None:
            self.write(lines, fifo)
            until(lambda: self.counts()["queued"] >= wanted, "the lines to be queued", 0.05)

        seconds, _ = clock(work)
        expect(self.counts()["queued"], wanted, "queued tasks")
        return seconds

    def work_through(self, lines: bytes, by_id: bool = False) -> float:
        """The seconds from the first write until `wait` returns. Each line must succeed as one task.

        With `by_id`, `wait` names these tasks, since others in the pool may never end.
        """
        before, count = self.counts(), lines.count(b"\n")
        selection = [f"{before.total() + 1}-{before.total() + count}"] if by_id else []
        seconds, _ = clock(lambda: (self.write(lines), self.run("wait", *selection)))
        expect(self.counts()["succeeded"] - before["succeeded"], count, "tasks that succeeded")
        return seconds

    def trial(self, lines: bytes, by_id: bool = False) -> Trial:
        return lambda: self.work_through(lines, by_id)


def _cpu_time(processes: list[psutil.Process]) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in processes)


def write_empty_function(directory: Path) -> None:
    (directory / "empty.py").write_text("def function(item):\n    pass\n")


@contextmanager
def started(workspace: Workspace, *flags: str, workers: int = WORKERS, settings: str = "") -> Iterator[Pool]:
    """A new pool, in which EMPTY_FUNCTION can be called."""
    pool = Pool(workspace.directory())
    (pool.directory / "ptaskd.toml").write_text(settings)
    write_empty_function(pool.directory)
    pool.run("start", "-n", str(workers), *flags)
    try:
        yield pool
    finally:
        pool.run("stop", "--grace", "0")
