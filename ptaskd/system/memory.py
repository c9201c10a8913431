"""The memory that some processes hold together, as /proc shows it.

Pages of mapped files do not count. The kernel can drop them, as it does in a cgroup before it ends anything.
"""

from collections.abc import Iterable
from contextlib import suppress


def at_most(pids: Iterable[int]) -> int:
    """This is quick, but counts a shared page once for each process."""
    return sum(_resident(pid) for pid in pids)


def proportional(pids: Iterable[int]) -> int:
    """This divides a shared page among its users. The kernel walks every page table for it."""
    return sum(_proportional(pid) for pid in pids)


def _resident(pid: int) -> int:
    with suppress(OSError):
        return _total(f"/proc/{pid}/status", (b"RssAnon:", b"RssShmem:", b"VmSwap:"))
    return 0


def _proportional(pid: int) -> int:
    try:
        return _total(f"/proc/{pid}/smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:", b"SwapPss:"))
    except OSError:  # it is gone, or hides its mappings, as a setuid program does
        return _resident(pid)


def _total(path: str, fields: tuple[bytes, ...]) -> int:
    with open(path, "rb") as file:
        return 1024 * sum(int(line.split()[1]) for line in file if line.startswith(fields))
