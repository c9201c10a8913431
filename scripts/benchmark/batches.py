"""`ptaskd run`, timed from its start to its exit."""

import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import psutil

from benchmark.figures import Figure, at_least, at_most, compare_rates
from benchmark.peers import xargs_trial
from benchmark.pools import EMPTY_FUNCTION, PTASKD, Pool, write_empty_function
from benchmark.throughput import PLAIN
from benchmark.timing import clock, expect, medians, run
from benchmark.workspace import WORKERS, Workspace, numbered

_RUN = [PTASKD, "run", "-n", str(WORKERS)]
_SCRIPT = """
report() {{ echo "done $1 ${{#array[@]}}"; }}
register_tasks() {{
    local array=($(seq {elements}))
    for number in $(seq {tasks}); do run_task "task $number" report "$number"; done
}}
"""


def batch(workspace: Workspace) -> Iterator[Figure]:
    """A batch of plain commands, start-up included, against xargs."""
    count = workspace.size(5000, 20)
    lines = numbered(PLAIN, count - 1) + b"/bin/echo last\n"

    def ours() -> float:
        seconds, output = clock(lambda: run([*_RUN, "-"], lines, cwd=workspace.scratch))
        expect(output, b"last\n", "the output of the batch")
        return seconds

    seconds = medians(workspace.rounds, ours, xargs_trial(["/bin/true"], numbered("{}", count)))
    what = f"`ptaskd run` on {count:,} plain commands, start-up included, against xargs"
    yield compare_rates(what, count, *seconds, at_least(0.9))


def script(workspace: Workspace) -> Iterator[Figure]:
    """The tasks of a task script, also with a large array in scope."""
    count, sizes = workspace.size(1000, 5), (1, 10_000)

    def trial(elements: int) -> float:
        (path := workspace.directory() / "tasks.sh").write_text(_SCRIPT.format(elements=elements, tasks=count))
        seconds, output = clock(lambda: run([*_RUN, str(path)], cwd=path.parent))
        done = {line for line in output.splitlines() if line.startswith(b"done ")}
        expect(done, {b"done %d %d" % (number + 1, elements) for number in range(count)}, "what the tasks printed")
        return seconds

    small, large = medians(workspace.few_rounds, *(partial(trial, elements) for elements in sizes))
    yield Figure("The tasks of a task script", count / small, " tasks/s", at_least(200))
    yield Figure(f"The same, with an array of {sizes[1]:,} in scope", count / large, " tasks/s", at_least(200))


def stream(workspace: Workspace) -> Iterator[Figure]:
    """The memory of a batch of a million lines."""
    directory, count = workspace.directory(), workspace.million
    write_empty_function(directory)
    (directory / "lines").write_bytes(numbered("item {}", count))
    command = [*_RUN, "--call", EMPTY_FUNCTION, "--record", "record", "lines"]
    peak = peak_memory(command, workspace.size(500, 20) / 1000, cwd=directory)
    expect(Pool(directory / "record").counts()["succeeded"], count, "tasks that succeeded")
    yield Figure(f"Peak PSS of all processes of a batch of {count:,} lines", peak / 2**20, " MiB", at_most(100))


def peak_memory(command: Sequence[str], interval: float, **options: Any) -> int:
    """Run a batch that must succeed, and return the highest PSS of all its processes, sampled at this interval."""
    peak = 0
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as foreground:
        try:
            while foreground.poll() is None:
                peak = max(peak, _memory_of_tree(foreground.pid))
                time.sleep(interval)
        finally:
            foreground.terminate()
    expect(foreground.returncode, 0, "the exit code of the batch")
    return peak


def _memory_of_tree(pid: int) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
    return total
