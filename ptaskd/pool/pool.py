"""`Pool` holds what the supervisor and its workers share, and `Observer` lets a batch follow their attempts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.execution.launcher import Launcher
from ptaskd.ipc.log import Log


class Observer:
    """Its methods are called in the process that starts or records an attempt. The base class does nothing."""

    descriptors: Sequence[int] = ()
    """The descriptors that a forked worker must keep open for the observer."""

    def changed(self, tasks: Sequence[int]) -> None:
        """An attempt of each of these tasks has started or ended, and the store says so."""


class Pool(NamedTuple):
    paths: Paths
    settings: Settings
    log: Log
    observer: Observer = Observer()
    launcher: Callable[[Paths, Settings], Launcher] = Launcher
