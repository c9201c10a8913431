"""How soon things happen: a task after its line, a delayed task after its time, and a command."""

import os
import select
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from benchmark.figures import Figure, at_most, compare_times, number
from benchmark.pools import Pool, started
from benchmark.timing import WAIT_LIMIT, Trial, clock, expect, medians, run
from benchmark.workspace import Workspace
from ptaskd import Client

_REST = 0.02
"""Between two samples, so that every worker is asleep again."""


class Beacon:
    """A FIFO to which a task writes as its first act."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.line = f"echo > {path}"
        self._descriptor = descriptor

    def time(self, cause: Callable[[], object]) -> float:
        """The seconds from calling `cause` until the first act of the task."""
        time.sleep(_REST)
        seconds, ready = clock(lambda: (cause(), select.select([self._descriptor], [], [], WAIT_LIMIT))[1][0])
        expect(ready and os.read(self._descriptor, 100), b"\n", "what the task wrote")
        return seconds

    def through(self, pool: Pool) -> Trial:
        return partial(self.time, partial(pool.write, f"{self.line}\n".encode()))


@contextmanager
def beacon(workspace: Workspace) -> Iterator[Beacon]:
    os.mkfifo(path := workspace.directory() / "beacon")
    with open(path, "r+b", buffering=0) as fifo:
        yield Beacon(path, fifo.fileno())


def latency(workspace: Workspace) -> Iterator[Figure]:
    """From a write to the task's first act, against a bare bash."""
    bash, workers, environment = shutil.which("bash") or "bash", workspace.size(16, 2), dict(os.environb)

    def bare() -> float:
        spawned = []
        seconds = sign.time(lambda: spawned.append(os.posix_spawn(bash, [bash, "-c", sign.line], environment)))
        os.waitpid(spawned[0], 0)
        return seconds

    with beacon(workspace) as sign, started(workspace, workers=workers) as pool:
        seconds = medians(workspace.size(300, 3), sign.through(pool), bare)
    what = f"From a write to the task's first act, {workers} idle workers, against a bare `bash -c`"
    yield compare_times(what, *seconds, at_most(1.75))


def delay(workspace: Workspace) -> Iterator[Figure]:
    """How late a delayed task starts."""
    first = time.time() + workspace.size(2, 0)
    times = [first + 0.137 * step for step in range(1, workspace.size(40, 2) + 1)]
    with started(workspace) as pool:
        client = Client(pool.directory)
        tasks = client.submit_many({"command": "date +%s.%N", "at": datetime.fromtimestamp(at, UTC)} for at in times)
        time.sleep(max(0, times[-1] - time.time()))
        client.wait()
        late = sorted(float(client.logs(task).stdout) - at for task, at in zip(tasks, times, strict=True))
    expect(late[0] >= 0, True, "that no task started early")
    middle = f"median {number(late[len(late) // 2] * 1000)} ms"
    yield Figure(
        f"The latest of {len(late)} delayed tasks, after its time", late[-1] * 1000, " ms", at_most(50), middle
    )


def startup(workspace: Workspace) -> Iterator[Figure]:
    """`ptaskd status`, against a Python that does nothing."""

    def bare() -> float:
        return clock(lambda: run([sys.executable, "-c", "pass"]))[0]

    with started(workspace) as pool:
        seconds = medians(workspace.size(41, 1), command_trial(pool, "status", printing=b"OK: 4/4"), bare)
    yield compare_times("`ptaskd status`, against `python -c pass`", *seconds, at_most(7))


def command_trial(pool: Pool, *arguments: str, printing: bytes = b"") -> Trial:
    def trial() -> float:
        seconds, output = clock(lambda: pool.run(*arguments))
        expect(printing in output, True, f"that `ptaskd {arguments[0]}` prints {printing!r}")
        return seconds

    return trial
