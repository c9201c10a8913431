"""Forking a worker. The child keeps only its own descriptors, takes its slot, and reports that it is ready."""

import gc
import os
import signal
import traceback
from contextlib import ExitStack
from functools import partial

from ptaskd.errors import PtaskdError, describe
from ptaskd.intake import Intake
from ptaskd.ipc.log import ERROR
from ptaskd.ipc.slots import Slots
from ptaskd.pool.pool import Pool
from ptaskd.pool.worker.loop import Worker
from ptaskd.system import libc
from ptaskd.system.fork import ForkedChild, Report
from ptaskd.system.placement import placement

_BOOT_TIMEOUT = 5


class CannotBoot(PtaskdError):
    """A worker could not be forked, or could not set itself up."""


def fork_worker(pool: Pool, intake: Intake, index: int) -> int:
    """Returns a pidfd of the new worker, once it holds its slot."""
    with ExitStack() as cleanup:
        try:
            child = _fork(pool, intake, index)
            cleanup.callback(child.close)
            pidfd = child.open_pidfd()
        except OSError as error:
            raise CannotBoot(f"cannot fork worker {index}: {describe(error)}; raise the limit, or use fewer") from None
        if child.has_reported(_BOOT_TIMEOUT) and (report := child.read_report()):
            os.close(pidfd)
            raise CannotBoot(f"worker {index} cannot start: {report['error']}")
    return pidfd


def _fork(pool: Pool, intake: Intake, index: int) -> ForkedChild:
    supervisor = libc.pidfd_open(os.getpid())
    keep = [supervisor, *intake.pipes, *pool.paths.descriptors, *pool.observer.descriptors]
    gc.freeze()  # or the collector would touch, and so copy, every page that a worker shares
    try:
        return ForkedChild(partial(_run_worker, pool, intake, index, supervisor), keep)
    finally:
        os.close(supervisor)


def _run_worker(pool: Pool, intake: Intake, index: int, supervisor: int, report: Report) -> int:
    """The child's main function. An empty report means that the worker is ready."""
    pool.log.after_fork()
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        intake.after_fork()
        try:
            if not (slots := Slots(pool.paths)).take(index):
                return 0  # a late child of the last supervisor has the slot, and ours will find that child
            placement.begin(index)
            worker = Worker(pool, slots, index, intake, supervisor)
        except (OSError, PtaskdError) as error:
            report({"error": describe(error)})
            return 1
        report({})
        worker.run()
    except BaseException:
        pool.log.write(f"worker {index} failed: {traceback.format_exc()}", ERROR)
        return 1
    return 0
