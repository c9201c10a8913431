"""Long runs. With `keep`, memory, descriptors and disk must level off. With `max_disk`, the disk must stay under it."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from subprocess import run
from threading import Event
from typing import NamedTuple

import psutil

from benchmark.figures import Figure, at_most, number
from benchmark.pools import EMPTY_FUNCTION, PTASKD, started
from benchmark.timing import expect
from benchmark.workspace import Workspace, numbered
from ptaskd import Client

_WAVES = 50
_OUTPUT = 128 << 10
_SAMPLE_EVERY = 0.05


class Footprint(NamedTuple):
    memory: float
    descriptors: float
    disk: float


def soak(workspace: Workspace) -> Iterator[Figure]:
    """A million calls with `keep` on, in waves. The peak of the last third is held against that of the middle."""
    waves = workspace.size(_WAVES, 3)
    wave = numbered("item {}", size := -(-workspace.million // waves))
    with started(workspace, "--call", EMPTY_FUNCTION, settings='keep = "2s"\n') as pool:
        supervisor, footprints = pool.supervisor(), []
        for _ in range(waves):
            pool.write(wave)
            pool.run("wait")
            footprints.append(_footprint([supervisor, *supervisor.children(recursive=True)], pool.directory))
        last = Client(pool.directory).submit("last")
        expect((last.id - 1, pool.counts()["failed"]), (waves * size, 0), "tasks that came before, and failures")
    middle, late = (_peak(footprints[part * waves // 3 : (part + 1) * waves // 3]) for part in (1, 2))
    for name, unit, before, after in zip(Footprint._fields, (" MiB", "", " MiB"), middle, late, strict=True):
        what = f"Soak of {waves * size:,} tasks with `keep`: peak {name} in the last third, against the middle"
        yield Figure(what, after / before, "x", at_most(1.2), f"{number(after)} against {number(before)}{unit}")


def max_disk(workspace: Workspace) -> Iterator[Figure]:
    """Tasks print many times `max_disk`: to files, into the store, and one in ten fails."""
    limit, rounds = workspace.size(100, 2) << 20, workspace.size(500, 3)
    lines = [f"head -c {_OUTPUT} /dev/zero"] * 6 + ["head -c 8192 /dev/zero"] * 3
    lines.append(f"head -c {_OUTPUT} /dev/zero; false")
    what = f"{rounds * len(lines):,} tasks that print {rounds * (7 * _OUTPUT + 3 * 8192) >> 20} MiB"
    yield _peak_disk(workspace, what, limit, ["".join(f"{line}\n" for line in lines).encode() * rounds])


def max_store(workspace: Workspace) -> Iterator[Figure]:
    """Empty calls fill only the store and its write-ahead log, as fast as the pool can commit."""
    limit, size = workspace.size(20, 2) << 20, workspace.size(20_000, 10)
    waves = [numbered("{}", size)] * workspace.size(10, 2)
    yield _peak_disk(workspace, f"{size * len(waves):,} empty calls", limit, waves, "--call", EMPTY_FUNCTION)


def _peak_disk(workspace: Workspace, what: str, limit: int, waves: Sequence[bytes], *flags: str) -> Figure:
    """Each wave of lines is written when the one before has ended. The disk is sampled meanwhile."""
    with started(workspace, *flags, settings=f"max_disk = {limit}\n") as pool, ThreadPoolExecutor(1) as thread:
        finished = Event()
        sampling = thread.submit(_sample_peak, pool.directory, finished)
        try:
            for lines in waves:
                pool.write(lines)
                run([PTASKD, "wait"], cwd=pool.directory, capture_output=True)
        finally:
            finished.set()
        counts, left = pool.counts(), _limited_size(pool.directory)
        tasks, wanted = Client(pool.directory).submit("true").id - 1, sum(lines.count(b"\n") for lines in waves)
        expect((tasks, counts["queued"] + counts["running"]), (wanted, 0), "tasks, and open ones")
    peak = max(sampling.result(), left)
    detail = f"{number(peak / 2**20)} against {limit >> 20} MiB; {number(left / 2**20)} MiB at the end"
    return Figure(f"Soak of {what}: peak disk, against `max_disk`", peak / limit, "x", at_most(1.0), detail)


def _sample_peak(directory: Path, finished: Event) -> int:
    peak = 0
    while not finished.wait(_SAMPLE_EVERY):
        peak = max(peak, _limited_size(directory))
    return peak


def _limited_size(directory: Path) -> int:
    """The bytes on disk of what `max_disk` limits."""
    state, size = directory / ".ptaskd", 0
    paths = [str(path) for path in state.glob("tasks.db*")]
    for parent, directories, files in os.walk(state / "output"):
        paths += [os.path.join(parent, name) for name in (*directories, *files)]
    for path in paths:
        with suppress(FileNotFoundError):
            size += os.lstat(path).st_blocks * 512
    return size


def _peak(footprints: Sequence[Footprint]) -> Footprint:
    return Footprint(*map(max, zip(*footprints, strict=True)))


def _footprint(processes: Sequence[psutil.Process], directory: Path) -> Footprint:
    disk = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):
            disk += os.lstat(path).st_blocks * 512
    memory = sum(process.memory_full_info().pss for process in processes)
    return Footprint(memory / 2**20, sum(process.num_fds() for process in processes), disk / 2**20)
