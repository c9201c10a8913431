"""Finding, freezing and watching a pool's processes, without the cost of running `ptaskd status`."""

import os
import signal
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil
from harness import until

from ptaskd.config.paths import Paths
from ptaskd.ipc.slots import Slots
from ptaskd.system.flock import Flock


def slots_of(pool):
    return Slots(Paths(pool.directory))


def holder(pool, slot):
    return slots_of(pool).holder(slot)


def supervisor_of(pool):
    return holder(pool, 0)


def workers_of(pool):
    return list(slots_of(pool).workers().values())


def descriptors_of(pid):
    """What each descriptor of a process names. One that is closed during the listing is left out."""
    targets = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            targets[link.name] = link.readlink()
    return targets


@contextmanager
def holding(*lock_files):
    """Hold these locks of a pool, taken in this order, so that none of its processes has one."""
    with ExitStack() as held:
        for path in lock_files:
            held.enter_context(held.enter_context(closing(Flock(path))))
        yield


def freeze(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    until(lambda: all(psutil.Process(pid).status() == psutil.STATUS_STOPPED for pid in pids), "processes to freeze")


def context_switches(pids):
    """How often each process has slept or been preempted. It rises whenever one runs."""
    return [sum(psutil.Process(pid).num_ctx_switches()) for pid in pids]


def until_asleep(pids):
    """Wait until all are asleep at one moment, so that none holds a lock."""

    def asleep():
        before = context_switches(pids)
        states = {psutil.Process(pid).status() for pid in pids}
        return states == {psutil.STATUS_SLEEPING} and context_switches(pids) == before

    until(asleep, "processes to sleep")


def until_idle(pool, seconds=1.2):
    """Wait until the pool has slept for longer than its timers of a second. From then on, only an event wakes it."""
    first_seen = {}

    def has_slept_through():
        until_asleep(pids := [supervisor_of(pool), *workers_of(pool)])
        now = time.monotonic()
        return now - first_seen.setdefault(tuple(context_switches(pids)), now) > seconds

    until(has_slept_through, "the pool to stay asleep")
