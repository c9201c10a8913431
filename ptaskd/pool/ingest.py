"""From the spools to the store, and the last reading of all. Workers and the supervisor share this code."""

import time
from collections.abc import Callable
from contextlib import suppress

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Launch
from ptaskd.errors import PtaskdError, StoreBusy, describe
from ptaskd.intake import Intake
from ptaskd.ipc.slots import Slots
from ptaskd.store import Store


def ingest(intake: Intake, store: Store) -> bool:
    """Make tasks of some spooled lines, in one transaction with the new positions. True if more wait."""
    more = False
    with store.transaction():
        for arrival in intake.arrivals(store.enqueue.position):
            store.enqueue.ingest(arrival.stream, arrival.position, arrival.drafts)
            more |= arrival.more
    return more


def settle(intake: Intake, store: Store, idle: bool) -> None:
    """Put everything accepted so far beyond a power cut, and only then drop the spools' copy of it."""
    with store.snapshot():
        settled = intake.settled(store.enqueue.position)
    intake.sync()
    store.sync(idle)
    intake.reclaim(settled)


def catch_up(paths: Paths, launch: Launch, create: bool = True) -> None:
    """Make tasks of all spooled lines, under the settings with which they were accepted."""
    settings = launch.settings(paths)
    intake = Intake(paths, settings)
    try:
        with Store(paths, settings, create=create) as store:
            while ingest(intake, store):
                pass
            settle(intake, store, idle=True)
    finally:
        intake.lock.close()


def branch(paths: Paths, launch: Launch) -> None:
    """After `catch_up`, while no worker lives. A copy of this directory must not share positions in a shared store."""
    settings = launch.settings(paths)
    intake = Intake(paths, settings)
    try:
        with Store(paths, settings) as store:
            intake.branch(store.enqueue.position)
    finally:
        intake.lock.close()


def leave(paths: Paths, intake: Intake, slots: Slots, index: int, complain: Callable[[str], None]) -> None:
    """Give up a slot and the FIFOs. The last process of a pool first saves all that they hold.

    It does not leave while the disk is too full for that: the bytes would go with it.
    """
    while True:
        try:
            with intake.lock:
                if not intake.pipes or any(other != index for other in slots.readers()):
                    intake.close()
                    slots.release(index)
                    return
                intake.shut()
                slots.stop_reading(index)
            break
        except FileNotFoundError:  # the pool's directory was deleted, so there is nowhere to save them
            break
        except (OSError, StoreBusy) as error:
            complain(f"cannot save the last lines, so the pool is still here: {describe(error)}")
            time.sleep(0.25)
    with suppress(OSError, PtaskdError):  # what is left in a spool waits for the next start
        if launch := Launch.load(paths):
            catch_up(paths, launch, create=False)
    slots.release(index)
