"""Where a pool's processes run: on which machine, and in which PID namespace. A PID means nothing elsewhere.

A directory on a network filesystem can be reached from several machines, whose locks may not exclude each other.
So a pool leaves the name of its machine in its directory for as long as it runs.
"""

import json
import os
from contextlib import suppress
from typing import NamedTuple

from ptaskd.config.paths import Paths
from ptaskd.system.files import open_private, remove
from ptaskd.system.process import boot_id, machine_id

INITIAL_PID_NAMESPACE = 0xEFFFFFFC
"""The kernel's fixed number for the namespace outside all containers, which lasts until the machine goes down."""


class Machine(NamedTuple):
    """Containers have names of their own, but share the `boot` of their kernel, and with it its locks."""

    name: str
    identity: str
    boot: str

    @classmethod
    def current(cls) -> "Machine":
        return cls(os.uname().nodename, machine_id(), boot_id())


def pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def record_path(paths: Paths) -> str:
    return f"{paths.state}/machine.json"


def record_machine(paths: Paths) -> None:
    """A full disk must not keep a pool from starting or reloading, so the record may be missing."""
    if _recorded(paths) != (machine := Machine.current()):
        with suppress(OSError), open(record_path(paths), "w", opener=open_private) as file:
            json.dump(machine._asdict(), file)


def forget_machine(paths: Paths) -> None:
    remove(record_path(paths))


def other_machine(paths: Paths) -> Machine | None:
    """The machine on record, unless it is the running kernel. It may be this machine before a reboot."""
    machine = _recorded(paths)
    return machine if machine and machine.boot != boot_id() else None


def _recorded(paths: Paths) -> Machine | None:
    with suppress(OSError, ValueError, TypeError, KeyError), open(record_path(paths), opener=open_private) as file:
        record = json.load(file)
        return Machine(*(record[field] for field in Machine._fields))
    return None
