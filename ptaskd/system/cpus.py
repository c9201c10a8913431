"""How many CPUs this process can keep busy: those it may run on, within the quotas of its cgroups."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from ptaskd.system.mounts import read_mounts


@cache
def usable_cpus() -> int:
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, cpu_quota() or allowed)


def cpu_quota(process: str = "/proc/self") -> int | None:
    """The tightest quota on a process's cgroup and the ancestors that it can see, rounded up to whole CPUs."""
    quotas = []
    with suppress(OSError):  # a kernel may have no cgroups
        quotas = [quota for directory in _cpu_cgroups(process) if (quota := _quota_in(directory))]
    return min(quotas, default=None)


def _cpu_cgroups(process: str) -> Iterator[str]:
    """The directories of the process's cgroup and its ancestors, in each mount that may control the CPU."""
    paths = _memberships(process)
    for mount in read_mounts(process):
        if mount.type not in paths or (mount.type == "cgroup" and "cpu" not in mount.options):
            continue
        # A container's mount shows only a subtree. In a cgroup namespace, ".." leads out of what it can name.
        root, path = _names(mount.root), _names(paths[mount.type])
        below = path[len(root) :]
        if path[: len(root)] == root and ".." not in below:
            for depth in range(len(below) + 1):
                yield os.path.join(mount.point, *below[:depth])


def _memberships(process: str) -> dict[str, str]:
    """The path of the process's cgroup in version 2, and in version 1's CPU hierarchy, by the type of their mounts."""
    paths = {}
    with open(f"{process}/cgroup", "rb") as file:
        for line in file:
            _hierarchy, controllers, path = os.fsdecode(line).rstrip("\n").split(":", 2)
            if not controllers:
                paths["cgroup2"] = path
            elif "cpu" in controllers.split(","):
                paths["cgroup"] = path
    return paths


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name]


def _quota_in(directory: str) -> int | None:
    """Version 2 has the quota and its period in one file, and version 1 in two. No quota is `max` or -1."""
    match [word for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for word in _words(directory, name)]:
        case [quota, period] if quota.isdigit():
            return math.ceil(int(quota) / int(period))
    return None


def _words(directory: str, name: str) -> list[bytes]:
    with suppress(OSError), open(f"{directory}/{name}", "rb") as file:
        return file.read().split()
    return []
