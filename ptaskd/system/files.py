"""Private files: opening them safely, and replacing them in one step."""

import os
from contextlib import suppress


def open_private(path: str, flags: int) -> int:
    """Open a file of the pool, never through a link, and make it for its owner alone."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def is_deleted(descriptor: int) -> bool:
    return os.fstat(descriptor).st_nlink == 0


def write_file(path: str, content: bytes, *, durable: bool = False, size: int = 0) -> None:
    """Replace a file in one step: a reader or a crash sees all of the old or all of the new.

    With a `size`, room is allocated for that many bytes, and zeros follow the content.
    """
    temporary = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(temporary, "xb", opener=open_private) as file:
            file.write(content)
            file.flush()
            if size:
                os.posix_fallocate(file.fileno(), 0, size)
            if durable:
                os.fsync(file.fileno())
        os.rename(temporary, path)
    except OSError as error:
        remove(temporary)
        raise OSError(error.errno, error.strerror, path) from None
    if durable:
        sync_file(os.path.dirname(path))


def remove_half_written(path: str) -> None:
    """Clean up after any `write_file` of `path` that was killed. None may be under way."""
    directory, name = os.path.split(path)
    for each in os.listdir(directory):
        if each.startswith(f"{name}.") and each.endswith(".tmp"):
            remove(f"{directory}/{each}")


def sync_file(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
