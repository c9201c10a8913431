"""Forking a child that runs ptaskd's own code, and hearing from it whether it could start."""

import json
import os
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

from ptaskd.system import libc
from ptaskd.system.descriptors import close_all_but, is_readable

Report = Callable[[dict[str, Any]], None]
"""Sends the child's one message to its parent: that it is ready, or why it is not."""


class ForkedChild:
    """The parent's handle on a child that calls `main(report)`, and exits with the code that `main` returns.

    `main` starts in a new session, with every signal blocked, and with no descriptors but the standard streams
    and `keep`. It unblocks signals once it has its own handlers. The parent must reap the child.

    A signal that came during the fork is handled as the constructor returns. A caller that must not lose
    the child to a KeyboardInterrupt makes it inside `signals_blocked`.
    """

    def __init__(self, main: Callable[[Report], int | None], keep: Iterable[int]) -> None:
        with signals_blocked(), ExitStack() as on_failure:
            self._reader, writer = os.pipe()
            on_failure.callback(os.close, self._reader)
            try:
                self.pid = os.fork()
                if self.pid == 0:
                    self._run_child(main, keep, writer)
            finally:
                os.close(writer)
            on_failure.pop_all()

    def open_pidfd(self) -> int:
        """A pidfd of the child. If none can be opened, the child is killed, since nobody could watch it."""
        try:
            return libc.pidfd_open(self.pid)
        except OSError:
            os.kill(self.pid, signal.SIGKILL)  # it is our child and unreaped, so the PID is still its own
            raise

    def has_reported(self, timeout: float | None) -> bool:
        """Whether the child reports, or exits without a report, within `timeout` seconds."""
        return is_readable(self._reader, timeout)

    def read_report(self) -> dict[str, Any] | None:
        """Wait for the child's report. None if the child exited without one."""
        with open(self._reader, "rb", closefd=False) as pipe:
            line = pipe.readline()
        return json.loads(line) if line.endswith(b"\n") else None

    def close(self) -> None:
        """Stop listening for the report. The child goes on."""
        os.close(self._reader)

    def _run_child(self, main: Callable[[Report], int | None], keep: Iterable[int], writer: int) -> NoReturn:
        code = 1
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            os.close(self._reader)  # at the limit on open files, this makes room for listing the others
            close_all_but([writer, *keep])
            code = main(partial(_send_report, writer)) or 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)


@contextmanager
def signals_blocked() -> Iterator[None]:
    """Signals that come inside the block are handled at its end."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _send_report(writer: int, message: dict[str, Any]) -> None:
    with suppress(BrokenPipeError), open(writer, "wb") as pipe:
        pipe.write(json.dumps(message).encode() + b"\n")
