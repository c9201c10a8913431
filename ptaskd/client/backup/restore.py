"""Making a paused pool of a backup. It is built under another name, and becomes `.ptaskd` in the last step."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import BinaryIO, NamedTuple

from ptaskd.client.backup import archive
from ptaskd.client.backup.fifos import Relocation
from ptaskd.config.paths import SETTINGS, STATE, Paths
from ptaskd.config.settings import Launch, parse_settings, read_settings_file
from ptaskd.errors import PtaskdError, UsageError, describe
from ptaskd.model.task import State
from ptaskd.pool.ingest import ingest_all
from ptaskd.store import Store
from ptaskd.store.backup import Reopened, has_had_tasks, reopen
from ptaskd.system import libc
from ptaskd.system.files import remove, sync_file, write_file

_FIRST_FILES = {".gitignore", "store.lock", "tasks.db"}


class Restored(NamedTuple):
    manifest: archive.Manifest
    counts: Mapping[State, int]
    reopened: Reopened
    flags: Mapping[str, object]
    """Those with which the original was started."""
    moved_fifos: Mapping[str, str]
    unused_settings: str | None
    """Where the backup's settings file is, if the directory had a different one."""


def restore(paths: Paths, file: BinaryIO) -> Restored:
    """If this raises, the directory is as it was."""
    _refuse_pool(paths)
    if "store" in read_settings_file(paths):
        raise UsageError(f"{paths.settings} names a PostgreSQL store; restore into another directory with -C")
    try:
        with ExitStack() as undo:
            _make_directories(paths.directory, undo)
            scratch = tempfile.mkdtemp(prefix=f"{STATE}-restore-", dir=paths.directory)
            undo.callback(shutil.rmtree, scratch, ignore_errors=True)
            restored = _build(Paths(paths.directory, state=os.path.basename(scratch)), file, undo)
            _sync_filesystem(scratch)
            _refuse_pool(paths)
            shutil.rmtree(paths.state, ignore_errors=True)
            os.rename(scratch, paths.state)
            undo.pop_all()
    except OSError as error:
        raise PtaskdError(
            f"cannot restore into {paths.directory}: {describe(error)}; "
            "the directory must be writable, with room for the whole pool"
        ) from None
    sync_file(paths.directory)
    return restored


def _refuse_pool(paths: Paths) -> None:
    if os.path.lexists(paths.state) and not _is_unused(paths):
        raise UsageError(
            f"{paths.directory} has a pool already; restore into another directory with -C, "
            f"or stop that pool and move its {STATE} away"
        )


def _is_unused(paths: Paths) -> bool:
    """Beside a settings file even `health` makes an empty store, and a probe may do so at any time.

    The files are listed again after the store is read, since a process that has it open shows by its -wal file.
    """

    def has_only_first_files() -> bool:
        return all(_FIRST_FILES.issuperset(names) for _, _, names in os.walk(paths.state))

    with suppress(PtaskdError):
        paths.check()
        return has_only_first_files() and not has_had_tasks(paths) and has_only_first_files()
    return False


def _build(paths: Paths, file: BinaryIO, undo: ExitStack) -> Restored:
    paths.create()
    manifest = archive.extract(file, paths.state)
    relocation = Relocation(paths.directory) if manifest.directory != paths.directory else None
    launch = _adapt_launch(paths, relocation)
    unused_settings = _install_settings(paths, relocation, undo)
    ingest_all(paths, launch, create=False)
    settings = launch.settings(paths)
    queues = set(settings.queues)
    with suppress(UsageError):  # the file may name queues that the original had not loaded yet
        queues.update(parse_settings(paths, read_settings_file(paths), {}).queues)
    with Store(paths, settings, create=False) as store:
        reopened = reopen(store, settings, queues)
        counts = store.stats.counts()
    return Restored(manifest, counts, reopened, launch.flags, relocation.moved if relocation else {}, unused_settings)


def _adapt_launch(paths: Paths, relocation: Relocation | None) -> Launch:
    """A pool that went back to SQLite, and has not started since, still has its server in here."""
    launch = Launch.load(paths) or Launch()
    launch = launch._replace(file={key: value for key, value in launch.file.items() if key != "store"})
    if relocation:
        launch = launch._replace(flags=relocation.in_settings(launch.flags), file=relocation.in_settings(launch.file))
    launch.save(paths)
    return launch


def _install_settings(paths: Paths, relocation: Relocation | None, undo: ExitStack) -> str | None:
    """A settings file that is there stays. If it differs, this returns where the backup's will be."""
    if not os.path.exists(unpacked := f"{paths.state}/{SETTINGS}"):
        return None
    content = relocation.in_text(_read(unpacked)) if relocation else _read(unpacked)
    if not os.path.lexists(paths.settings):
        undo.callback(remove, paths.settings)
        write_file(paths.settings, content)
    elif _read(paths.settings) != content:
        write_file(unpacked, content)
        return f"{paths.directory}/{STATE}/{SETTINGS}"
    remove(unpacked)
    return None


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _make_directories(directory: str, undo: ExitStack) -> None:
    if not os.path.isdir(directory):
        _make_directories(os.path.dirname(directory), undo)
        os.mkdir(directory)
        undo.callback(_remove_if_empty, directory)


def _remove_if_empty(directory: str) -> None:
    with suppress(OSError):
        os.rmdir(directory)


def _sync_filesystem(directory: str) -> None:
    """One call serves any number of files."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        libc.syncfs(descriptor)
    finally:
        os.close(descriptor)
