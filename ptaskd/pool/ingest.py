"""Turning spooled lines into tasks in the store. Workers and the supervisor share this code."""

from contextlib import closing

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Launch
from ptaskd.intake import Intake
from ptaskd.store import Store


def ingest(intake: Intake, store: Store) -> bool:
    """Make tasks of some spooled lines, and commit them with the spools' new positions. True if more lines wait."""
    more = False
    with store.transaction():
        for arrival in intake.arrivals(store.enqueue.position):
            store.enqueue.ingest(arrival.stream, arrival.position, arrival.drafts)
            more |= arrival.more
    return more


def ingest_all(paths: Paths, launch: Launch, create: bool = True) -> None:
    """Make tasks of all spooled lines, under the settings with which they were accepted."""
    settings = launch.settings(paths)
    intake = Intake(paths, settings)
    with closing(intake.lock), Store(paths, settings, create=create) as store:
        while ingest(intake, store):
            pass
        checkpoint(intake, store, idle=True)


def checkpoint(intake: Intake, store: Store, idle: bool) -> None:
    """Sync all that was accepted so far to disk, and only then drop the spools' copy of the lines that are tasks."""
    with store.snapshot():
        reclaimable = intake.reclaimable(store.enqueue.position)
    intake.sync()
    store.sync(idle)
    intake.reclaim(reclaimable)


def start_new_streams(paths: Paths, launch: Launch) -> None:
    """Rename the spools' streams, so that a copy of this directory shares no positions with it in a shared store.

    Call it after `ingest_all`, while no worker is alive.
    """
    settings = launch.settings(paths)
    intake = Intake(paths, settings)
    with closing(intake.lock), Store(paths, settings) as store:
        intake.start_new_streams(store.enqueue.position)
