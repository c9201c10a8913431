"""Which cgroup a worker's children are born in. Without a delegated subtree, all of this does nothing.

A child is born in its parent's cgroup, and moving it afterwards would race with its forks. So the worker lives in the
cgroup of its next child, and it is the worker that moves on, into a new cgroup. That takes milliseconds, so it is done
while the child runs or the worker is idle. Short tasks that follow each other closely use one cgroup in turn.
A child with limits is forked, and enters a cgroup of its own, so that the worker is never under its limits.

A cgroup holds the processes of one child at a time. What an ended child leaves behind goes to the pool's cgroup.
"""

import os
import time
from contextlib import suppress
from math import inf

from ptaskd.system import delegation
from ptaskd.system.cgroup import Cgroup
from ptaskd.system.delegation import CONTROLLERS, Subtree

_MOVE_ON_AFTER = 0.1
_MOST_MEMORY_WHEN_NEW = 2 << 20
"""The worker's own use, such as the page cache of output that it writes, is charged to the cgroup that it is in."""


class Placement:
    """A process is in one cgroup, so there is one of these: `placement`."""

    def __init__(self) -> None:
        self.due_at = inf
        """The monotonic time at which to call `move_on`."""
        self._subtree: Subtree | None = None
        self._index = self._created = 0
        self._current: Cgroup | None = None
        self._listing = -1
        """A descriptor of the current cgroup's list of processes."""
        self._only_worker = b""
        self._spawns = 0
        """How many children were born in the current cgroup."""
        self._in_use: dict[Cgroup, bool] = {}
        """The cgroups of unreaped children, and for each whether that child was the first in it."""
        self._to_dissolve: list[Cgroup] = []
        """A cgroup cannot be removed while a process in it is exiting, so that is tried again with the next."""

    def begin(self, index: int) -> None:
        """Called in a new worker, once it holds its slot."""
        if delegation.subtree:
            self._subtree, self._index, self.due_at = delegation.subtree, index, 0.0
            self._only_worker = b"%d\n" % os.getpid()

    def for_limits(self, max_memory: int | None, max_cpus: float | None) -> Cgroup | None:
        """A new cgroup, which a forked child must `enter` before it executes its program. `release` must follow."""
        if self._subtree is None:
            return None
        cgroup = self._create()
        cgroup.limit(max_memory, max_cpus)
        self._in_use[cgroup] = True
        return cgroup

    def for_spawn(self) -> Cgroup | None:
        """The cgroup in which the next child will be born. `release` must follow, even if the spawn fails."""
        if self._subtree is None:
            return None
        if not self._is_fit_for_child():
            self.move_on()
        if self._current:
            self._in_use[self._current] = self._spawns == 0
            self._spawns += 1
            self.due_at = time.monotonic() + _MOVE_ON_AFTER
        return self._current

    def leave(self, cgroup: Cgroup) -> None:
        """Make sure that the worker is not in a cgroup that is about to be limited, frozen or killed."""
        if cgroup == self._current:
            self.move_on()

    def release(self, cgroup: Cgroup) -> int | None:
        """Called when a child has been reaped. Returns its peak memory, if the cgroup's is its own."""
        assert self._subtree
        peak = None
        if self._in_use.pop(cgroup):
            with suppress(OSError):
                peak = cgroup.number("memory.peak")
        if cgroup != self._current:
            self._dissolve(cgroup)
        return peak

    def move_on(self) -> None:
        """Go to a new cgroup. If none can be made, go to the pool's: the next child then has only its process tree."""
        assert self._subtree
        left, self._current, self._spawns, self.due_at = self._current, None, 0, inf
        if left:
            os.close(self._listing)
        try:
            (cgroup := self._create()).enter()
            self._listing, self._current = os.open(f"{cgroup.path}/cgroup.procs", os.O_RDONLY), cgroup
        except OSError:
            self._subtree.pool.enter()
        if left and left not in self._in_use:
            self._dissolve(left)

    def _create(self) -> Cgroup:
        assert self._subtree
        parent = self._subtree.worker(self._index)
        if not parent.read("cgroup.subtree_control").strip():
            parent.create()
            parent.enable_controllers(CONTROLLERS)
        self._created += 1
        cgroup = parent.child(f"{os.getpid()}.{self._created}")
        cgroup.create()
        return cgroup

    def _is_fit_for_child(self) -> bool:
        cgroup = self._current
        if cgroup is None or cgroup in self._in_use or os.pread(self._listing, 64, 0) != self._only_worker:
            return False
        return self._spawns > 0 or (cgroup.number("memory.current") or 0) <= _MOST_MEMORY_WHEN_NEW

    def _dissolve(self, cgroup: Cgroup) -> None:
        assert self._subtree
        self._to_dissolve.append(cgroup)
        with suppress(OSError):
            for each in self._to_dissolve:
                each.dissolve_into(self._subtree.pool)
        self._to_dissolve = [each for each in self._to_dissolve if os.path.isdir(each.path)]


placement = Placement()


def refusal_of_cpu_limit() -> str | None:
    """Why this pool cannot keep a task to a number of CPUs, with the remedy. None if it can."""
    if delegation.subtree is None:
        return (
            "--max-cpus needs a delegated cgroup, and this pool has none; "
            "run the pool under its systemd unit ('ptaskd units'), or use --nice"
        )
    if "cpu" not in delegation.subtree.controllers:
        return (
            "--max-cpus needs the cpu controller, and this pool's cgroup lacks it; for a user unit, "
            "have root set 'Delegate=cpu memory pids' with 'systemctl edit user@.service', or use --nice"
        )
    return None
