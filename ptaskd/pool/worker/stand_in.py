"""The permit to stand in for the supervisor. It keeps a host to few connections, however many workers it has."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ptaskd.config.paths import Paths
from ptaskd.system.files import open_private
from ptaskd.system.flock import holder_of, try_lock


@contextmanager
def permit(paths: Paths) -> Iterator[bool]:
    """Whether the caller may connect during the block. It never waits. False means that another worker is at it."""
    with ExitStack() as descriptors:
        yield _take(paths, descriptors)


def _take(paths: Paths, descriptors: ExitStack) -> bool:
    """A holder may be suspended, so the permit is the first of a row of locks that no suspended process has."""
    number = 0
    while True:
        path = f"{paths.state}/stand-in.{number}.lock"
        try:
            descriptor = open_private(path, os.O_RDWR | os.O_CREAT)
        except OSError:  # a connection too many is better than a lost lease
            return True
        descriptors.callback(os.close, descriptor)
        if try_lock(descriptor):
            return True
        if not holder_of(path).suspended:
            return False
        number += 1
