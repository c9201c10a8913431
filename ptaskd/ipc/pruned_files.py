"""While a backup runs, the files of pruned tasks are moved aside for it, and it deletes them when it is done.

The backup begins to keep them before it copies the store, and a task's files go only after its rows. So each file that
the copy names is in its place or in `Paths.pruned_files`, and neither the backup nor whoever prunes has to wait.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fcntl import LOCK_SH, flock

from ptaskd.config.paths import Paths
from ptaskd.system.files import remove
from ptaskd.system.flock import has_shared_holder


@contextmanager
def kept(paths: Paths) -> Iterator[None]:
    """Files are set aside during the block, or until this process dies. It needs the backup's lock."""
    with ExitStack() as cleanup:
        os.makedirs(paths.pruned_files, 0o700, exist_ok=True)
        cleanup.callback(shutil.rmtree, paths.pruned_files, ignore_errors=True)
        cleanup.callback(os.close, directory := os.open(paths.pruned_files, os.O_RDONLY | os.O_DIRECTORY))
        flock(directory, LOCK_SH)
        yield


def set_aside(paths: Paths, path: str) -> bool:
    """Move a blob or the directory of an attempt aside if a backup runs. If this returns False, delete it."""
    if has_shared_holder(paths.pruned_files):
        with suppress(OSError):
            os.rename(path, _aside(paths, path))
            return True
    return False


def delete_abandoned(paths: Paths) -> None:
    """Delete what was set aside for a backup that was killed. One that begins after the listing needs none of it."""
    with suppress(OSError):
        if (names := os.listdir(paths.pruned_files)) and not has_shared_holder(paths.pruned_files):
            for path in (f"{paths.pruned_files}/{name}" for name in names):
                if os.path.isdir(path):
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    remove(path)


def open_anywhere(paths: Paths, path: str) -> int | None:
    """A descriptor of a blob or of the directory of an attempt, whether or not it has been set aside."""
    for place in (path, _aside(paths, path)):
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.open(place, os.O_RDONLY | os.O_NOFOLLOW)
    return None


def _aside(paths: Paths, path: str) -> str:
    return f"{paths.pruned_files}/{os.path.basename(path)}"
