"""Forking a daemon that is detached from its caller's terminal, directory and task."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from ptaskd.system import libc
from ptaskd.system.descriptors import redirect_to_null
from ptaskd.system.fork import ForkedChild, Report, signals_blocked
from ptaskd.system.process import TOKEN_VARIABLE

SECONDS_TO_UNWIND = 3.0
"""How long a start that has been sent TERM may take to clean up, before it gets KILL."""


@contextmanager
def detached(main: Callable[[Report], None], directory: str, keep: Sequence[int]) -> Iterator[ForkedChild]:
    """Run `main` in a daemon. Ctrl-C inside the block ends the daemon, which outlives any other end of this process.

    The child forks the daemon and exits. It is reaped only after the block, so that until then no other
    process group can get its number.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    with ExitStack() as cleanup:
        child = None
        try:
            with signals_blocked():
                child = ForkedChild(partial(_become_daemon, main, directory, mask), keep)
                cleanup.callback(os.waitpid, child.pid, 0)
                cleanup.callback(child.close)
                os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
            yield child
        except KeyboardInterrupt:
            if child:
                _end_daemon(child)
            raise


def _become_daemon(main: Callable[[Report], None], directory: str, mask: set[int], report: Report) -> None:
    libc.erase_variable(TOKEN_VARIABLE)  # a pool that a task starts must not be ended with that task
    if os.fork():  # a process that leads no session can never acquire a terminal
        return
    os.chdir(directory)
    redirect_to_null(0, 1, 2)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask - {signal.SIGINT})
    main(report)


def _end_daemon(child: ForkedChild) -> None:
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGTERM)
        has_reported = False
        with suppress(KeyboardInterrupt):
            has_reported = child.has_reported(SECONDS_TO_UNWIND)
        if not has_reported:
            os.killpg(child.pid, signal.SIGKILL)
