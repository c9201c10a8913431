"""How much room the tasks' files take on this host, for `max_disk`.

Output lies in a directory for each thousand ids, with a directory in it for each attempt. An attempt that has ended
is measured once. A thousand is listed again only when an attempt has come or gone, or still runs.
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ptaskd.config.paths import Paths
from ptaskd.pool.retention import output_directories
from ptaskd.store.disk_usage import DiskUsage

_MOST_DETAILED = 32
"""For so many thousands, those that changed last, the size of each attempt stays in memory."""
_TIMESTAMP_RESOLUTION = 1.0


class _Thousand(NamedTuple):
    size: int
    modified: float | None
    """The directory's time of change, if it will differ after the next change, and no attempt in it runs."""


class OutputUsage:
    def __init__(self, paths: Paths, store: DiskUsage) -> None:
        self._paths = paths
        self._store = store
        self._thousands: dict[str, _Thousand] = {}
        self._ended: dict[str, dict[str, int]] = {}

    def refresh(self) -> Iterator[None]:
        """Catch up with the files, in short steps. Exhaust this before `size`."""
        present = output_directories(self._paths)
        self._thousands = {name: self._thousands[name] for name in present if name in self._thousands}
        for name in present:
            try:
                self._update(name)
            except (FileNotFoundError, NotADirectoryError):
                self._thousands.pop(name, None)
            yield

    def size(self) -> int:
        """The output, and the copies of payloads that were fetched from PostgreSQL."""
        return sum(each.size for each in self._thousands.values()) + _size_of(self._paths.payload_copies)

    def of_tasks(self, ids: Sequence[int]) -> dict[int, int]:
        sizes = dict.fromkeys(ids, 0)
        for thousand in {str(task // 1000) for task in ids} & self._thousands.keys():
            directory, known = f"{self._paths.output}/{thousand}", self._ended.get(thousand, {})
            with suppress(FileNotFoundError):
                for name in os.listdir(directory):
                    if (task := _attempt(name)[0]) in sizes:
                        sizes[task] += known.get(name) or _size_of(f"{directory}/{name}")
        return sizes

    def _update(self, thousand: str) -> None:
        directory, now = f"{self._paths.output}/{thousand}", time.time()
        status = os.stat(directory)
        if thousand in self._thousands and self._thousands[thousand].modified == status.st_mtime:
            return
        names, known = os.listdir(directory), self._ended.pop(thousand, {})
        ended = {name: known[name] for name in names if name in known}
        new = {_attempt(name): name for name in names if name not in known}
        running = self._store.may_write(list(new)) if new else set()
        ended |= {name: _size_of(f"{directory}/{name}") for attempt, name in new.items() if attempt not in running}
        size = status.st_blocks * 512 + sum(ended.values())
        size += sum(_size_of(f"{directory}/{new[attempt]}") for attempt in running)
        is_settled = not running and abs(now - status.st_mtime) > _TIMESTAMP_RESOLUTION
        self._thousands[thousand] = _Thousand(size, status.st_mtime if is_settled else None)
        self._ended[thousand] = ended
        if len(self._ended) > _MOST_DETAILED:
            del self._ended[next(iter(self._ended))]


def _attempt(name: str) -> tuple[int, str]:
    """The task and the token of a directory. Task 0 stands for anything else."""
    task, _, token = name.partition("-")
    return (int(task), token) if task.isdecimal() and len(task) < 19 else (0, name)


def _size_of(directory: str) -> int:
    """The room that a directory and its files take. A file counts as at least its length, which is known at once."""
    size = 0
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory) as entries:
        size = os.stat(directory).st_blocks * 512
        for entry in entries:
            with suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                size += max(status.st_blocks * 512, status.st_size)
    return size
