"""`ptaskd map` and `ptaskd results`, each timed from its start to its exit."""

import hashlib
import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmark.batches import peak_memory
from benchmark.figures import Figure, at_most, compare_times
from benchmark.pools import PTASKD
from benchmark.timing import Trial, clock, expect, medians, run
from benchmark.workspace import WORKERS, Skipped, Workspace, numbered

_MAP = [PTASKD, "map", "-j", str(WORKERS)]
_PARALLEL = ["parallel", "--plain", f"-j{WORKERS}"]
_LINE = "x" * 63


def grouped(workspace: Workspace) -> Iterator[Figure]:
    """`map -X sha256sum` on the files of /usr/share, against xargs and GNU parallel."""
    found = run(["find", "/usr/share", "-type", "f", "-readable", "-print0"]).split(b"\0")[:-1]
    files = found[: workspace.size(len(found), 20)]
    names = b"".join(name + b"\0" for name in files)
    digests = sorted(hashlib.sha256(Path(os.fsdecode(name)).read_bytes()).hexdigest().encode() for name in files)

    def trial(*command: str) -> float:
        seconds, output = clock(lambda: run([*command, "sha256sum", "--"], names, env=_with_own_home(workspace)))
        printed = sorted(line.removeprefix(b"\\")[:64] for line in output.splitlines())
        expect(printed, digests, f"the digests through {command[0]}")
        return seconds

    def xargs() -> float:
        """The processes of xargs share one pipe and break each other's lines, so only the size can be checked."""
        seconds, output = clock(lambda: run(["xargs", "-0", f"-P{WORKERS}", "-n500", "sha256sum", "--"], names))
        expect(output.count(b"\n"), len(files), "the lines printed through xargs")
        return seconds

    ours = partial(trial, *_MAP, "-0", "-X")
    what = f"Time of `map -0 -X sha256sum --` on {len(files):,} files of /usr/share, start-up included, against"
    yield compare_times(f"{what} `xargs -n500`", *medians(workspace.rounds, ours, xargs), at_most(1.5))
    _require_parallel()
    seconds = medians(workspace.few_rounds, ours, partial(trial, *_PARALLEL, "-0", "-X"))
    yield compare_times("The same, against `parallel -X`", *seconds, at_most(1))


def items(workspace: Workspace) -> Iterator[Figure]:
    """`map` with one item a command, against `run` on the same commands."""
    count = workspace.size(5000, 20)
    numbers = numbered("{}", count)

    def trial(command: Sequence[str], lines: bytes) -> float:
        seconds, output = clock(lambda: run(command, lines, cwd=workspace.scratch))
        expect(sorted(output.split()), sorted(numbers.split()), f"the output of {command[1]}")
        return seconds

    mapped = partial(trial, [*_MAP, "/bin/echo", "{}"], numbers)
    listed = partial(trial, [PTASKD, "run", "-j", str(WORKERS), "-"], numbered("/bin/echo {}", count))
    what = f"Time of `map` on {count:,} items, one a command, against `run`"
    yield compare_times(what, *medians(workspace.rounds, mapped, listed), at_most(1.1))


def pipe(workspace: Workspace) -> Iterator[Figure]:
    """The memory of `map --pipe` on 2 GiB, and its time against GNU parallel."""
    size = workspace.size(2 << 30, 2 << 20)
    with (
        _start_producer(size) as producer,
        open(counts := workspace.directory() / "counts", "wb") as output,
    ):
        peak = peak_memory([*_MAP, "--pipe", "wc", "-c"], 0.05, stdin=producer.stdout, stdout=output)
    expect(sum(map(int, counts.read_bytes().split())), size, "the bytes that the tasks read")
    yield Figure(f"Peak PSS of all processes of `map --pipe` on {size >> 20:,} MiB", peak / 2**20, " MiB", at_most(100))

    _require_parallel()
    size = workspace.size(512 << 20, 2 << 20)
    seconds = medians(workspace.few_rounds, *(_pipe_trial(workspace, each, size) for each in (_MAP, _PARALLEL)))
    what = f"Time of `map --pipe wc -c` on {size >> 20:,} MiB from a pipe, against `parallel --pipe`"
    yield compare_times(what, *seconds, at_most(1))


def results(workspace: Workspace) -> Iterator[Figure]:
    """`results` on the record of a sweep of 100,000 tasks."""
    directory, count = workspace.directory(), workspace.size(100_000, 20)
    sweep = ["--record", "record", "--grid", f"seed=1..{count}", "/bin/echo", '{"loss": -{seed} }']
    run([*_MAP, *sweep], cwd=directory)

    def trial() -> float:
        seconds, output = clock(
            lambda: run([PTASKD, "-C", "record", "results", "--json", "--sort", "loss"], cwd=directory)
        )
        rows = [(int(row["seed"]), row["loss"]) for row in map(json.loads, output.splitlines())]
        expect(rows, [(seed, -seed) for seed in range(count, 0, -1)], "the sorted results")
        return seconds

    [seconds] = medians(workspace.few_rounds, trial)
    yield Figure(f"`results --json --sort` on {count:,} tasks", seconds, " s", at_most(10))


def _pipe_trial(workspace: Workspace, command: Sequence[str], size: int) -> Trial:
    def work() -> bytes:
        with _start_producer(size) as producer:
            argv, env = [*command, "--pipe", "wc", "-c"], _with_own_home(workspace)
            return run(argv, None, stdin=producer.stdout, env=env)

    def trial() -> float:
        seconds, output = clock(work)
        expect(sum(map(int, output.split())), size, f"the bytes read through {command[0]}")
        return seconds

    return trial


def _start_producer(size: int) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(f"yes {_LINE} | head -c {size}", shell=True, stdout=subprocess.PIPE)


def _with_own_home(workspace: Workspace) -> dict[str, str]:
    """GNU parallel keeps what it learns about the machine in the home directory."""
    return os.environ | {"HOME": str(workspace.scratch)}


def _require_parallel() -> None:
    if not shutil.which("parallel"):
        raise Skipped("GNU parallel is not installed")
