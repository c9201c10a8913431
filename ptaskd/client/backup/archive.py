"""The format of a backup: a gzipped tar file of regular files. docs/guides/backup.md describes it, and it is released.

The manifest comes first, so a foreign file is refused at once. The store comes last, so a cut archive never has one.
"""

import gzip
import json
import os
import re
import shutil
import tarfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import IO, BinaryIO, NamedTuple, cast

from ptaskd import __version__
from ptaskd.errors import UsageError
from ptaskd.system.files import open_private

FORMAT = 1
_MANIFEST = "ptaskd-backup.json"
_STORE = "tasks.db"
_NAMES = re.compile(
    r"ptaskd\.toml|launch\.json|wait\.mark|tasks\.db|spool/[\w-]{1,64}\.[ab]|payloads/[0-9a-f]{1,64}"
    r"|output/\d{1,19}/\d{1,19}-[0-9a-f]{1,64}/(result|pending\.std(out|err)|std(out|err)\.\d{1,19})",
    re.ASCII,
)
_LONGEST_MANIFEST = 1 << 16
_BLOCK = 1 << 20
_FASTEST_COMPRESSION = 1
_GZIP_WINDOW = 16 + zlib.MAX_WBITS
_DAMAGE = (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)


class Manifest(NamedTuple):
    """`directory` is where the pool was, and `made_at` a Unix time."""

    directory: str
    made_at: float
    format: int = FORMAT
    ptaskd: str = __version__


class Writer:
    def __init__(self, tar: tarfile.TarFile, manifest: Manifest) -> None:
        self._tar = tar
        self._time = int(time.time())
        content = json.dumps(manifest._asdict()).encode()
        self._add(_MANIFEST, BytesIO(content), len(content))

    def add(self, name: str, file: BinaryIO, size: int | None = None) -> None:
        """Add a file that is open at its start, or its first `size` bytes. A file that no pool makes is left out."""
        if _NAMES.fullmatch(name):
            self._add(name, file, os.fstat(file.fileno()).st_size if size is None else size)

    def _add(self, name: str, file: BinaryIO, size: int) -> None:
        member = tarfile.TarInfo(name)
        member.size, member.mode, member.mtime = size, 0o600, self._time
        self._tar.addfile(member, file)
        _forget_members(self._tar)


class _Compressor:
    """Writes gzip. A `GzipFile` whose write has failed, as on a full disk, prints a traceback when it is collected."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._stream = zlib.compressobj(_FASTEST_COMPRESSION, wbits=_GZIP_WINDOW)

    def write(self, data: bytes) -> None:
        self._file.write(self._stream.compress(data))

    def finish(self) -> None:
        self._file.write(self._stream.flush())


@contextmanager
def writing(file: BinaryIO, manifest: Manifest) -> Iterator[Writer]:
    """The block must add the store last."""
    packed = _Compressor(file)
    with tarfile.open(fileobj=cast(BinaryIO, packed), mode="w|") as tar:
        yield Writer(tar, manifest)
    packed.finish()


def extract(file: BinaryIO, directory: str) -> Manifest:
    """Unpack into an empty directory. Only regular files with known names are made, so nothing can land outside it."""
    manifest = None
    try:
        with gzip.GzipFile(fileobj=file) as packed, tarfile.open(fileobj=packed, mode="r|") as tar:
            manifest, last = _read_manifest(tar, file.name), None
            while member := tar.next():
                if member.type != tarfile.REGTYPE or not _NAMES.fullmatch(member.name):
                    raise _foreign(file.name, f"it has a member {member.name!r:.80}")
                _write(_content(tar, member), f"{directory}/{member.name}")
                _forget_members(tar)
                last = member.name
            while packed.read(_BLOCK):  # gzip checks its checksum at the end
                pass
        if last != _STORE:
            raise EOFError("it does not end with the store")
    except _DAMAGE as error:
        if manifest is None and not isinstance(error, EOFError | zlib.error):
            raise _foreign(file.name, "it is no gzipped tar file") from None
        remedy = "copy it again, or use another backup"
        raise UsageError(f"{file.name} is cut short or damaged ({error}); {remedy}") from None
    return manifest


def _read_manifest(tar: tarfile.TarFile, name: str) -> Manifest:
    member = tar.next()
    if member is None or member.name != _MANIFEST or not member.isreg():
        raise _foreign(name, f"it does not begin with {_MANIFEST}")
    try:
        fields = json.loads(_content(tar, member).read(_LONGEST_MANIFEST))
        if fields["format"] > FORMAT:
            raise UsageError(
                f"{name} is from a newer release of ptaskd (backup format {fields['format']}; "
                f"this one reads up to {FORMAT}); upgrade ptaskd to restore it"
            )
        return Manifest(str(fields["directory"]), float(fields["made_at"]), fields["format"], str(fields["ptaskd"]))
    except (ValueError, TypeError, KeyError, RecursionError):
        raise _foreign(name, f"its {_MANIFEST} is not valid") from None


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    content = tar.extractfile(member)
    assert content is not None  # it is a regular file
    return content


def _write(content: IO[bytes], path: str) -> None:
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    with open(path, "wb", opener=open_private) as file:
        shutil.copyfileobj(content, file)


def _forget_members(tar: tarfile.TarFile) -> None:
    """`tarfile` keeps every header that it has seen, and a pool may have millions of files."""
    tar.members.clear()  # type: ignore[attr-defined]


def _foreign(name: str, why: str) -> UsageError:
    return UsageError(f"{name} is not a backup of a pool: {why}; name a file that 'ptaskd backup' has made")
