"""Pending output: the file for each stream of an attempt that stands in for the store until the attempt is recorded.

It holds all of a small stream, or the excerpt of a large one that other hosts get. The transaction that records the
attempt removes it after its commit. The first release does not read it, and so cannot print its bytes twice.
"""

import os
from contextlib import suppress


def path(directory: str, stream: str) -> str:
    return f"{directory}/pending.{stream}"


def read(directory: str, stream: str) -> bytes | None:
    with suppress(OSError), open(path(directory, stream), "rb") as file:
        return file.read()
    return None


def remove(directory: str, streams: list[str]) -> None:
    """Remove the files of `streams`, and then the attempt's directory and its parent, if they are empty."""
    for stream in streams:
        with suppress(OSError):
            os.unlink(path(directory, stream))
    with suppress(OSError):
        os.rmdir(directory)
        os.rmdir(os.path.dirname(directory))
