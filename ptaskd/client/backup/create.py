"""Writing a backup. It holds the store's lock only to record the journal; the rest is reading.

The copy of the store is the moment of the backup, and names the files that belong to it. Those are of attempts that
have ended, so they no longer change, and `pruned_files` keeps them from being deleted meanwhile.
"""

import os
import shlex
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from glob import glob
from tempfile import TemporaryDirectory
from typing import BinaryIO, NamedTuple

from ptaskd.client.backup import archive
from ptaskd.client.session import Session
from ptaskd.config.paths import Paths
from ptaskd.config.settings import Launch
from ptaskd.errors import NotRunning, PtaskdError, UsageError, describe
from ptaskd.intake.spool import Spool, size_of_whole_lines
from ptaskd.ipc import pruned_files
from ptaskd.model.task import State
from ptaskd.store import Store
from ptaskd.store.backup import attempts_with_files, blobs_in_use, copy_store, has_had_tasks
from ptaskd.system import flock
from ptaskd.system.files import open_private, sync_file

_SECONDS_TO_CATCH_UP = 3.0
"""The supervisor empties the FIFOs at once. Lines that are not tasks after this long are saved in their spool."""


class Backup(NamedTuple):
    """`missing` counts the attempts and the blobs whose files the pool had lost before."""

    counts: Mapping[State, int]
    size: int
    missing: int


def back_up(session: Session, file: str) -> Backup:
    """Replace `file` in one step, once the whole archive is on disk."""
    _check_pool(session)
    destination = _destination(session.paths, file)
    with _lock(session.paths), pruned_files.kept(session.paths):
        try:
            with TemporaryDirectory(prefix=".ptaskd-backup-", dir=os.path.dirname(destination)) as scratch:
                (copy := Paths(scratch)).create()
                with open(unfinished := f"{scratch}/archive", "xb", opener=open_private) as output:
                    backup = _write(session, copy, output)
                sync_file(unfinished)
                os.rename(unfinished, destination)
            sync_file(os.path.dirname(destination))
        except OSError as error:
            raise PtaskdError(
                f"cannot back up to {file}: {describe(error)}; its directory must be writable, "
                "with room for the archive and for a copy of the store"
            ) from None
    return backup


def _write(session: Session, copy: Paths, output: BinaryIO) -> Backup:
    paths, store = session.paths, session.store
    with suppress(TimeoutError):
        session.catch_up(_SECONDS_TO_CATCH_UP)
    store.reservations.settle()
    with archive.writing(output, archive.Manifest(paths.directory, time.time())) as writer:
        for path in (paths.settings, paths.launch, paths.wait_mark):
            with suppress(FileNotFoundError), open(path, "rb") as file:
                writer.add(os.path.basename(path), file)
        _copy_store_and_add_spools(paths, copy, writer)
        with Store(copy, session.settings._replace(durable=False), create=False) as copied:
            counts = copied.stats.counts()
            missing = _add_output(session, copied, writer) + _add_blobs(session, copied, writer)
        with open(copy.database, "rb") as file:
            writer.add(os.path.basename(copy.database), file)
    return Backup(counts, output.tell(), missing)


def _copy_store_and_add_spools(paths: Paths, copy: Paths, writer: archive.Writer) -> None:
    """The spools are opened before the copy and read after it, so they have each line that the copy lacks."""
    with ExitStack() as files, closing(flock.Flock(paths.queue_lock)) as queue_lock:
        spools = {}
        for name in glob("*.[ab]", root_dir=paths.spool):
            Spool(path := f"{paths.spool}/{name}").stream()  # it raises for a damaged one, as a restore would
            spools[name] = files.enter_context(open(path, "rb"))
        copy_store(paths, copy)
        with queue_lock:
            sizes = {name: size_of_whole_lines(spool.fileno()) for name, spool in spools.items()}
        for name, spool in spools.items():
            writer.add(f"spool/{name}", spool, sizes[name])


def _add_output(session: Session, copied: Store, writer: archive.Writer) -> int:
    """Returns how many attempts have lost their files."""
    paths, lost = session.paths, []
    with copied.snapshot() as transaction:
        for task, token, has_output in attempts_with_files(transaction):
            path = paths.attempt_output(task, token)
            if (directory := pruned_files.open_anywhere(paths, path)) is not None:
                _add_directory(writer, path.removeprefix(f"{paths.state}/"), directory)
            elif has_output:
                lost.append(task)
    if pruned := session.store.pruning.deleted(lost):
        raise PtaskdError(
            f"the output of task {pruned[0]} was deleted during the backup, as a pool of an earlier release does "
            "when it prunes; run 'ptaskd reload', and back up again"
        )
    return len(lost)


def _add_directory(writer: archive.Writer, name: str, directory: int) -> None:
    """Through its descriptor, which this closes, the directory can be read even while it is set aside."""
    try:
        for each in sorted(os.listdir(directory)):
            with suppress(FileNotFoundError), open(each, "rb", opener=partial(os.open, dir_fd=directory)) as file:
                writer.add(f"{name}/{each}", file)
    finally:
        os.close(directory)


def _add_blobs(session: Session, copied: Store, writer: archive.Writer) -> int:
    """Returns how many are lost."""
    lost = 0
    with copied.snapshot() as transaction:
        for name in blobs_in_use(transaction):
            if (blob := pruned_files.open_anywhere(session.paths, session.store.payloads.blobs.path(name))) is None:
                lost += 1
                continue
            with open(blob, "rb") as file:
                writer.add(f"payloads/{name}", file)
    return lost


def _check_pool(session: Session) -> None:
    if session.store.is_shared:
        raise UsageError(
            "backup is for a pool on SQLite, and this one keeps its tasks in PostgreSQL; "
            "use the pg_dump recipe in docs/guides/backup.md"
        )
    if (launch := Launch.load(session.paths)) and launch.batch:
        raise UsageError(
            f"{session.paths.directory} is the record of a batch or an Executor, not a pool; "
            "copy the directory while nothing runs in it"
        )
    if not os.path.lexists(session.paths.database) or not (launch or has_had_tasks(session.paths)):
        raise NotRunning(  # an empty archive would take the place of the one that is needed now
            f"there is nothing to back up, since the pool in {session.paths.directory} is new or has lost its store; "
            "run 'ptaskd start', or restore an earlier backup"
        )


def _destination(paths: Paths, file: str) -> str:
    """A link is followed, so that the archive lands on the disk that it points to."""
    path = os.path.realpath(file)
    if file == "-" or file.endswith("/") or (os.path.lexists(path) and not os.path.isfile(path)):
        raise UsageError(f"{shlex.quote(file)} is not a regular file; name the archive, as in pool.tar.gz")
    if not os.path.isdir(directory := os.path.dirname(path)):
        raise UsageError(f"there is no directory {directory}; make it first")
    if path.startswith(f"{os.path.realpath(paths.state)}/") or path == os.path.realpath(paths.settings):
        raise UsageError(f"{file} is among the pool's own files; put the archive somewhere else")
    return path


def _lock(paths: Paths) -> ExitStack:
    try:
        return flock.acquire(paths.backup_lock, 0)
    except TimeoutError:
        raise PtaskdError("another backup of this pool is running; try again when it has ended") from None
