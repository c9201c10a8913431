"""Waiting for a file descriptor, and closing descriptors."""

import os
import select
from collections.abc import Iterable
from contextlib import suppress

_LONGEST_POLL = 24 * 24 * 3600.0
"""The kernel takes a timeout as a 32-bit number of milliseconds, which is a little more than these 24 days."""


def is_readable(descriptor: int, timeout: float | None = 0) -> bool:
    """Whether a read would not block, after waiting for up to `timeout` seconds. None waits without limit.

    A pipe is readable at its end too, and a pidfd is readable once its process has exited.
    """
    poller = select.poll()  # select() would fail on descriptors above 1023
    poller.register(descriptor, select.POLLIN)
    if timeout is None:
        return bool(poller.poll())
    return bool(poller.poll(min(max(0.0, timeout), _LONGEST_POLL) * 1000))


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def close_all_but(keep: Iterable[int]) -> None:
    """Close every descriptor above stderr, except `keep`. In some builds `os.closerange` would try every number."""
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *keep}:
        with suppress(OSError):  # the listing's own descriptor is closed already
            os.close(descriptor)


def redirect_to_null(*streams: int) -> None:
    """Make /dev/null take the place of the given standard streams, which must be open."""
    null = os.open(os.devnull, os.O_RDWR)
    for stream in streams:
        os.dup2(null, stream)
    os.close(null)
