"""What the processes of a pool have in common, and the points at which a batch takes part."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.execution.launcher import Launcher
from ptaskd.ipc.log import Log
from ptaskd.model.task import Claim, State
from ptaskd.store import Store


class Observer:
    """Hears of attempts, in whichever process begins or records them. This one does nothing."""

    descriptors: Sequence[int] = ()
    """What a forked worker must keep open for it."""

    def started(self, claim: Claim) -> None:
        """An attempt is about to be spawned."""

    def recording(self, store: Store, state: State | None) -> None:
        """A result is being recorded. What this does to the store commits with it."""

    def recorded(self, claim: Claim) -> None:
        """A result is in the store."""


class Pool(NamedTuple):
    paths: Paths
    settings: Settings
    log: Log
    observer: Observer = Observer()
    launcher: Callable[[Paths, Settings], Launcher] = Launcher
