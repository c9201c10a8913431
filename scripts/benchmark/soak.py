"""A long run with `keep`: memory, descriptors and disk must level off."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmark.figures import Figure, at_most, number
from benchmark.pools import EMPTY_FUNCTION, started
from benchmark.timing import expect
from benchmark.workspace import Workspace, numbered
from ptaskd import Client

_WAVES = 50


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


def _peak(footprints: Sequence[Footprint]) -> Footprint:
    return Footprint(*map(max, zip(*footprints, strict=True)))


def _footprint(processes: Sequence[psutil.Process], directory: Path) -> Footprint:
    disk = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):
            disk += os.lstat(path).st_blocks * 512
    memory = sum(process.memory_full_info().pss for process in processes)
    return Footprint(memory / 2**20, sum(process.num_fds() for process in processes), disk / 2**20)
