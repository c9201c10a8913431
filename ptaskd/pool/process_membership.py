"""Finding the pool and the slot to which a process belongs.

A token alone does not tell, since a copy of a store has the same tokens.
"""

import os
from collections.abc import Iterator
from contextlib import suppress

from ptaskd.config.paths import STATE, Paths
from ptaskd.ipc import slot_notes
from ptaskd.ipc.slots import SUPERVISOR, Slots
from ptaskd.system.attempt_processes import AttemptProcesses
from ptaskd.system.process import TOKEN_VARIABLE, Process


def environment_of(pid: int) -> dict[str, str]:
    """The environment with which a process began. Empty if it is gone, or is not ours to read."""
    with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
        entries = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
        return {name: value for name, _, value in entries if name}
    return {}


def runs_in_another_pool(paths: Paths, token: str, shared_store: bool) -> bool:
    """Whether the processes with this token are another pool's. This is for when no slot note can tell.

    They are if another pool's worker leads their session, or if they were started for another pool's directory.
    In a shared store the directory does not count, since a host takes over from a dead pool that had its name.
    """
    environments = {member: environment_of(member.pid) for member in AttemptProcesses(token, None).members()}
    members = {member.pid for member in environments}
    for session in {member.session for member in environments} - members:
        if Process.find(session) and not _is_same_file(f"/proc/{session}/cwd", paths.base):
            return True
    directories = {each.get("PTASKD_DIR") for each in environments.values() if each.get(TOKEN_VARIABLE) == token}
    pools = [each for each in directories if each and os.path.isdir(f"{each}/{STATE}")]
    return not shared_store and bool(pools) and not any(_is_same_file(each, paths.directory) for each in pools)


def slot_of_caller(slots: Slots) -> int | None:
    """The slot whose attempt this process is part of: SUPERVISOR in `on_finish`, and None outside the pool."""
    ancestry = list(_ancestry())
    pids, token = {each.pid for each in ancestry}, os.environ.get(TOKEN_VARIABLE)
    groups = {(each.group, each.session) for each in ancestry}
    for index, worker in slots.workers().items():
        note = slot_notes.read(slots, index)
        if note and not note.outcome:
            in_group = note.leader is not None and (note.leader.pid, note.leader.session) in groups
            if note.token == token or worker in pids or in_group:
                return index
    if supervisor := Process.find(slots.holder(SUPERVISOR) or 0):
        for each in ancestry:  # the supervisor gives the hook a group of its own, within its session
            if (each.parent, each.session, each.group) == (supervisor.pid, supervisor.session, each.pid):
                return SUPERVISOR
    return None


def _ancestry() -> Iterator[Process]:
    """This process, its parent, and so on."""
    pid = os.getpid()
    while process := Process.find(pid):
        yield process
        pid = process.parent


def _is_same_file(one: str, other: str) -> bool:
    with suppress(OSError):
        return os.path.samefile(one, other)
    return False
