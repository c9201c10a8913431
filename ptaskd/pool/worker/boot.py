"""Forking a worker: it keeps only what is its own, takes its slot, and says that it is ready."""

import gc
import os
import resource
import select
import signal
import traceback
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import NoReturn

from ptaskd.errors import PtaskdError, UsageError, describe
from ptaskd.intake import Intake
from ptaskd.ipc.log import ERROR
from ptaskd.ipc.slots import Slots
from ptaskd.pool.context import Pool
from ptaskd.pool.worker.loop import Worker
from ptaskd.system import libc

_SECONDS_TO_BOOT = 5
_OTHER_DESCRIPTORS = 32
"""What a supervisor needs for its store, its FIFOs, its locks and the commands that talk to it."""


class CannotBoot(PtaskdError):
    """A worker could not begin to work."""


def fork_worker(pool: Pool, intake: Intake, index: int) -> int:
    """Returns a pidfd of the new worker, once it holds its slot."""
    with ExitStack() as descriptors:
        try:
            reader, pidfd = _fork(pool, intake, index, descriptors)
        except OSError as error:
            raise CannotBoot(f"cannot fork worker {index}: {describe(error)}; raise the limit, or use fewer") from None
        waiting = select.poll()
        waiting.register(reader, select.POLLIN)
        if waiting.poll(_SECONDS_TO_BOOT * 1000) and (complaint := os.read(reader, 1 << 16)):
            os.close(pidfd)
            raise CannotBoot(f"worker {index} cannot start: {os.fsdecode(complaint)}")
    return pidfd


def _fork(pool: Pool, intake: Intake, index: int, descriptors: ExitStack) -> tuple[int, int]:
    """Returns the pipe on which the worker complains, which `descriptors` will close, and the worker's pidfd."""
    with ExitStack() as until_forked:
        reader, writer = os.pipe()
        descriptors.callback(os.close, reader)
        until_forked.callback(os.close, writer)
        until_forked.callback(os.close, lifeline := libc.pidfd_open(os.getpid()))
        gc.freeze()  # or the collector would touch, and so copy, every page that a worker shares
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        until_forked.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        if (pid := os.fork()) == 0:
            _become_worker(pool, intake, index, lifeline, writer)
    try:
        return reader, libc.pidfd_open(pid)
    except OSError:
        os.kill(pid, signal.SIGKILL)  # it is our child and unreaped, so the PID is still its own
        raise


def _become_worker(pool: Pool, intake: Intake, index: int, lifeline: int, report: int) -> NoReturn:
    code = 1
    try:
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            close_all_but([lifeline, report, *intake.pipes, *pool.paths.descriptors, *pool.observer.descriptors])
            pool.log.after_fork()
            intake.after_fork()
            if not (slots := Slots(pool.paths)).take(index):
                os._exit(0)  # a late child of the last supervisor has it; ours will find that one, and wait for it
            worker = Worker(pool, slots, index, intake, lifeline)
        except (OSError, PtaskdError) as error:
            os.write(report, os.fsencode(describe(error)))
        else:
            os.close(report)
            worker.run()
            code = 0
    except BaseException:
        pool.log.write(f"worker {index} failed: {traceback.format_exc()}", ERROR)
    finally:
        os._exit(code)


def close_all_but(keep: Iterable[int]) -> None:
    """Close every descriptor above stderr, except `keep`. In some builds `os.closerange` would try every number."""
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *keep}:
        with suppress(OSError):  # the listing's own descriptor is closed already
            os.close(descriptor)


def allow_descriptors(workers: int) -> None:
    """The supervisor holds one descriptor for each worker. Raises if the hard limit has no room for that many."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < (needed := workers + _OTHER_DESCRIPTORS):
        raise UsageError(
            f"the limit on open files is {hard}, and this many workers ({workers}) need {needed}; "
            "use fewer, or start the pool with a higher 'ulimit -n' (LimitNOFILE= under systemd)"
        )
    if soft < workers + 256:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, workers + 256), hard))
