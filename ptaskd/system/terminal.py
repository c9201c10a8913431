"""A pseudo-terminal for one attempt.

It is the controlling terminal of the caller's own session, and the attempt is its foreground group, as a job is under a
shell. If the attempt led a session of its own, the death of its first process would send HUP to the others, and they
would lose their grace after TERM.
"""

import fcntl
import os
import signal
import termios
from contextlib import ExitStack, suppress

MAX_LINE = 4095
"""The kernel drops the rest of a longer line."""
_ROWS, _COLUMNS = 24, 80
_IUTF8 = 0o40000
_INPUT_FLAGS, _OUTPUT_FLAGS = 0, 1


class Terminal:
    """The caller must lead a session, and closes `master` and `slave` itself, after `release`."""

    def __init__(self) -> None:
        self._untyped = b""
        self.master, self.slave = os.openpty()
        with ExitStack() as on_failure:
            on_failure.callback(os.close, self.master)
            on_failure.callback(os.close, self.slave)
            modes = termios.tcgetattr(self.slave)
            modes[_INPUT_FLAGS] = modes[_INPUT_FLAGS] & ~termios.IXON | _IUTF8  # no typed byte may stop the output
            modes[_OUTPUT_FLAGS] &= ~termios.OPOST  # a newline stays a newline, and does not become CR LF
            termios.tcsetattr(self.slave, termios.TCSANOW, modes)
            termios.tcsetwinsize(self.slave, (_ROWS, _COLUMNS))
            os.set_blocking(self.master, False)
            fcntl.ioctl(self.slave, termios.TIOCSCTTY, 0)
            on_failure.pop_all()

    def take_foreground(self) -> None:
        """Called in the child, once it leads its process group and while it blocks TTOU."""
        os.tcsetpgrp(self.slave, os.getpid())

    def type_line(self, data: bytes) -> bool:
        """It never blocks. False if the terminal is so full of unread input that an earlier line still waits."""
        if not self.flush():
            return False
        self._untyped = data + b"\n"
        self.flush()
        return True

    def flush(self) -> bool:
        """Type what did not fit earlier. True if nothing is left."""
        if self._untyped:
            with suppress(OSError):
                self._untyped = self._untyped[os.write(self.master, self._untyped) :]
        return not self._untyped

    def release(self) -> None:
        """Give up the terminal. As when a window is closed, what is left of its foreground group gets HUP."""
        handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)  # if no child came to be, that group is the caller's
        with suppress(OSError):  # a privileged task may have taken it away
            fcntl.ioctl(self.slave, termios.TIOCNOTTY)
        signal.signal(signal.SIGHUP, handler)
