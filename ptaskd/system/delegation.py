"""The cgroup subtree that systemd has delegated to this pool, if it has.

    UNIT/pool          the supervisor and its hooks, and what ended tasks have left in the background
    UNIT/worker-N/M    the worker of slot N and its children; `placement` makes these

Being allowed to write to a cgroup proves nothing: root may write to all, and a task to that of its pool. So systemd is
asked whether it delegates the unit, and whether this very process is the unit's main one.
"""

import os
from typing import NamedTuple

from ptaskd.system.cgroup import Cgroup

CONTROLLERS = ("cpu", "memory")
_MOUNT = "/sys/fs/cgroup"
_SECONDS_TO_ANSWER = 20


class Subtree(NamedTuple):
    root: Cgroup
    controllers: list[str]
    """Those of `CONTROLLERS` that it has. Without any, it can still find, suspend and kill processes."""

    @property
    def pool(self) -> Cgroup:
        return self.root.child("pool")

    def worker(self, index: int) -> Cgroup:
        return self.root.child(f"worker-{index}")


subtree: Subtree | None = None
"""Set by `take_subtree` in the supervisor, from which the workers inherit it."""


def take_subtree() -> None:
    """Begin to use the subtree, or go on with it after a reload. After an OSError the pool has none."""
    global subtree
    if (root := _delegated_cgroup()) is None:
        return
    taken = Subtree(root, [each for each in CONTROLLERS if each in root.read("cgroup.controllers").split()])
    taken.pool.create()
    root.move_processes_to(taken.pool)  # after a reload, these include the workers and tasks from before it
    root.enable_controllers(CONTROLLERS)
    subtree = taken


def _delegated_cgroup() -> Cgroup | None:
    if os.environ.get("SYSTEMD_EXEC_PID") != str(os.getpid()) or not Cgroup(_MOUNT).has("cgroup.controllers"):
        return None
    with open("/proc/self/cgroup") as file:
        path = next((line[3:].rstrip("\n").removesuffix("/pool") for line in file if line.startswith("0::")), "")
    if not path.endswith(".service") or not os.access(f"{_MOUNT}{path}/cgroup.subtree_control", os.W_OK):
        return None
    return Cgroup(_MOUNT + path) if is_delegated(_unit_properties(path), path, os.getpid()) else None


def is_delegated(unit: dict[str, str], path: str, pid: int) -> bool:
    """Whether a unit with these properties gives the cgroup `path` to the process `pid`.

    The unit must also end all its processes when it stops. systemd cannot start it again while a cgroup below it
    is in use, and nothing outside the unit would know of them.
    """
    is_ours = (unit.get("Delegate"), unit.get("ControlGroup"), unit.get("MainPID")) == ("yes", path, str(pid))
    return is_ours and unit.get("KillMode") in ("mixed", "control-group")


def _unit_properties(path: str) -> dict[str, str]:
    """systemd marks a delegated cgroup with an attribute too, but older versions do not do so for a user's units."""
    import subprocess

    scope = "--user" if f"/user@{os.getuid()}.service/" in path else "--system"
    argv = ["systemctl", scope, "show", "--property=Delegate,ControlGroup,MainPID,KillMode", "--", path.split("/")[-1]]
    environment = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
    environment["PATH"] = f"{environment.get('PATH', '')}:{os.defpath}".lstrip(":")
    try:
        answer = subprocess.run(argv, env=environment, capture_output=True, text=True, timeout=_SECONDS_TO_ANSWER)
    except subprocess.TimeoutExpired:
        raise OSError("systemctl did not answer") from None
    if answer.returncode:
        raise OSError(f"systemctl failed: {answer.stderr.strip()}")
    return {name: value for name, _, value in (line.partition("=") for line in answer.stdout.splitlines())}
