"""What an ended task leaves on the disk."""

from collections.abc import Iterator
from pathlib import Path

from benchmark.figures import Figure, at_most, number
from benchmark.pools import started
from benchmark.timing import expect
from benchmark.workspace import Workspace, numbered

_TASK = "echo this is line {}; sleep 0.2"


def disk(workspace: Workspace) -> Iterator[Figure]:
    """Disk and inodes for a task that prints a line and runs on for 0.2 s."""
    count, workers = workspace.size(2000, 4), workspace.size(32, 2)
    with started(workspace, workers=workers) as pool:

        def bytes_at_rest() -> int:
            """A stop empties SQLite's write-ahead log, whose size does not depend on the number of tasks."""
            pool.run("stop")
            size = _allocated(pool.directory)
            pool.run("start", "-n", str(workers))
            return size

        def inodes_after(tasks: int) -> int:
            pool.work_through(numbered(_TASK, tasks))
            return len(list(pool.directory.rglob("*")))

        first = 2 * workers  # these make the files that a pool or a worker makes only once
        inodes_before, bytes_before = inodes_after(first), bytes_at_rest()
        inodes, running, size = inodes_after(count), _allocated(pool.directory), bytes_at_rest()
        output = pool.run("logs", f"{first + 1}-{first + count}")
        expect(output, numbered("this is line {}", count), "the output of the tasks")
    readings = f"{count:,} tasks; the pool had {number(running / 2**20)} MiB running, {number(size / 2**20)} stopped"
    what = "Disk for a task that prints a line and runs on for 0.2 s"
    yield Figure(what, (size - bytes_before) / count / 1024, " KiB", at_most(1), readings)
    what = "Inodes for such a task, once it has ended"
    yield Figure(what, (inodes - inodes_before) / count, "", at_most(0), f"{inodes_before:,} before, {inodes:,} after")


def _allocated(directory: Path) -> int:
    return sum(path.lstat().st_blocks * 512 for path in directory.rglob("*"))
