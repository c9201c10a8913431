"""A timer on the wall clock, as a descriptor.

The timeout of a poll stands still while the machine is suspended, and ignores a step of the clock. This does neither.
"""

import errno
import os

from ptaskd.system import libc


class Alarm:
    """It turns readable at the time that was set, and also whenever the clock is stepped or the machine resumes."""

    def __init__(self) -> None:
        self._descriptor = libc.timerfd_create()

    def fileno(self) -> int:
        return self._descriptor

    def set(self, unix_time: float | None) -> None:
        """Replace the time, and forget that the alarm has gone off. None turns it off."""
        try:
            libc.timerfd_settime(self._descriptor, 0 if unix_time is None else max(unix_time, 1))
        except OSError as error:
            if error.errno != errno.ECANCELED:  # this only reports a step of the clock; the time is set
                raise

    def close(self) -> None:
        os.close(self._descriptor)
