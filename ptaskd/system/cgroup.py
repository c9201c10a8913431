"""One cgroup of version 2, by its directory. Which cgroups a pool may touch is decided in `delegation`."""

import os
from contextlib import suppress
from typing import NamedTuple

_MOST_ROUNDS = 100
_CPU_PERIOD, _LEAST_CPU_QUOTA = 100_000, 1000  # microseconds


class Cgroup(NamedTuple):
    path: str

    def child(self, name: str) -> "Cgroup":
        return Cgroup(f"{self.path}/{name}")

    def create(self) -> None:
        with suppress(FileExistsError):
            os.mkdir(self.path)

    def has(self, name: str) -> bool:
        """A file is missing if its controller is not enabled here, or the kernel is too old for it."""
        return os.path.exists(f"{self.path}/{name}")

    def read(self, name: str) -> str:
        """Empty if the file is missing."""
        with suppress(FileNotFoundError), open(f"{self.path}/{name}", "rb", buffering=0) as file:
            return file.read().decode()
        return ""

    def write(self, name: str, value: object) -> None:
        descriptor = os.open(f"{self.path}/{name}", os.O_WRONLY)
        try:
            os.write(descriptor, str(value).encode())
        finally:
            os.close(descriptor)

    def number(self, name: str) -> int | None:
        return int(text) if (text := self.read(name)) else None

    def entry(self, name: str, key: str) -> int:
        """One entry of a file that has a key and a number on each line, such as `memory.events`."""
        return int(dict(line.split() for line in self.read(name).splitlines()).get(key, 0))

    def enable_controllers(self, wanted: tuple[str, ...]) -> None:
        """Give the children those of the `wanted` controllers that this cgroup has. It must hold no process."""
        for controller in self.read("cgroup.controllers").split():
            if controller in wanted:
                self.write("cgroup.subtree_control", f"+{controller}")

    def limit(self, max_memory: int | None, max_cpus: float | None) -> None:
        """At `max_memory` the kernel kills all processes at once. Swap is ruled out, or they would only slow down."""
        quota = max(_LEAST_CPU_QUOTA, round(max_cpus * _CPU_PERIOD)) if max_cpus else "max"
        for name, value in (
            ("cpu.max", f"{quota} {_CPU_PERIOD}"),
            ("memory.oom.group", int(max_memory is not None)),
            ("memory.swap.max", "max" if max_memory is None else 0),
            ("memory.max", "max" if max_memory is None else max_memory),
        ):
            if self.has(name):
                self.write(name, value)

    def own_pids(self) -> set[int]:
        """A process of another PID namespace is listed as 0, which is no PID."""
        return {int(pid) for pid in self.read("cgroup.procs").split()} - {0}

    def pids(self) -> set[int]:
        """The processes in it and below it."""
        return {pid for each in self._subtree() for pid in each.own_pids()}

    def enter(self) -> None:
        """Move this process here. The kernel may take some milliseconds over that."""
        self.write("cgroup.procs", 0)

    def move_processes_to(self, other: "Cgroup") -> None:
        """Move its own processes, and those that they fork meanwhile. Their memory stays charged where it was."""
        for _ in range(_MOST_ROUNDS):
            if not (pids := self.own_pids()):
                return
            for pid in pids:
                with suppress(ProcessLookupError):
                    other.write("cgroup.procs", pid)

    def dissolve_into(self, other: "Cgroup") -> None:
        """Remove it and all below it. Their processes go on in `other`. What the kernel will not let go yet stays."""
        for each in self._subtree():
            with suppress(OSError):
                each.move_processes_to(other)
                os.rmdir(each.path)

    def _subtree(self) -> list["Cgroup"]:
        """Children come before their parents."""
        return [Cgroup(directory) for directory, _, _ in os.walk(self.path, topdown=False, onerror=_unless_removed)]


def _unless_removed(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
