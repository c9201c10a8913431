"""Whether a process runs, and which one is writing to a SQLite database, from /proc alone."""

import os
from contextlib import suppress

from ptaskd.model.health import Activity
from ptaskd.system.process_state import read_state

_WAL_WRITE_LOCK = 120
"""The byte of the -shm file that SQLite's one writer locks."""


def activity_of(pid: int | None) -> Activity | None:
    """None if the process is gone, or cannot be seen from here."""
    if not pid:
        return None
    with suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        name, state, cpu_ticks = read_state(pid)
        switches = sum(int(line.split()[-1]) for line in status if line.startswith((b"voluntary_", b"nonvoluntary_")))
        return Activity(pid, name, state, cpu_ticks, switches)
    return None


def sqlite_writer(database: str) -> int | None:
    """The PID of the process that is in a write transaction. It may be any program, such as a `sqlite3` shell.

    The file is never opened: closing it would drop the locks of this process's own connections.
    """
    with suppress(OSError), open("/proc/locks") as locks:
        file = os.stat(f"{database}-shm")
        for _, kind, _, mode, pid, place, start, end, *_ in map(str.split, locks):
            is_on_file = (kind, mode) == ("POSIX", "WRITE") and place.endswith(f":{file.st_ino}")
            if is_on_file and end.isdigit() and int(start) <= _WAL_WRITE_LOCK <= int(end):
                return int(pid)
    return None
