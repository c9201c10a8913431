"""Finding, freezing and watching a pool's processes, without the cost of running `ptaskd status`."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil
from harness import until

from ptaskd.config.paths import Paths
from ptaskd.ipc.slots import Slots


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
