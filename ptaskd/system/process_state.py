"""What a process is doing, as /proc shows it, to tell one that works from one that is stuck."""

from typing import NamedTuple

_STATE, _USER_TIME, _SYSTEM_TIME = 0, 11, 12
"""Indexes into the fields of /proc/PID/stat that follow the name."""


class ProcessState(NamedTuple):
    name: str
    state: str
    """The kernel's letter, as in `ps`."""
    cpu_ticks: int


def read_state(pid: int) -> ProcessState:
    """Raises OSError if the process is gone, or cannot be seen from here."""
    with open(f"/proc/{pid}/stat", "rb") as stat:
        name, _, rest = stat.read().decode(errors="replace").partition("(")[2].rpartition(")")
    fields = rest.split()
    return ProcessState(name, fields[_STATE], int(fields[_USER_TIME]) + int(fields[_SYSTEM_TIME]))
