"""Reading the health of a pool: look once, and go on looking for a moment if something seems to stand still."""

import time
from contextlib import closing

from ptaskd.client.pool_facts import read_facts
from ptaskd.client.session import Session
from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.errors import NotRunning, StoreError
from ptaskd.ipc.slots import SUPERVISOR, Slots
from ptaskd.ipc.wakeup import WakeupPipe
from ptaskd.model.health import Check, Facts, Health, Problem, StoreFacts
from ptaskd.report.health import DOWN, judge, stalls
from ptaskd.store import Store

_SECONDS_FOR_STORE = 0.8
_SECONDS_TO_WATCH = 0.6
_SECONDS_FOR_LAST_LOOK = 0.2
"""With the start of Python, these three add up to the 2 s in which `health` answers."""
_SECONDS_FOR_REPAIR = 0.3
"""A supervisor that is well puts deleted files back in this time, and a frozen one never does."""
_FIRST_PAUSE = 0.02


def read_health(paths: Paths) -> Health:
    """A missing pool, or a store that cannot be read in time, is a problem and not an error."""
    try:
        session = Session(paths, repair_timeout=_SECONDS_FOR_REPAIR)
    except NotRunning as error:
        return Health(False, [Problem(Check.SUPERVISOR, str(error))])
    except StoreError as error:
        is_running = Slots(paths).holder(SUPERVISOR) is not None
        down = [] if is_running else [Problem(Check.SUPERVISOR, DOWN)]
        return Health(is_running, [*down, Problem(Check.STORE, str(error))])
    with session, session.store.within(_SECONDS_FOR_STORE):
        return examine(session.paths, session.settings, session.store)


def examine(paths: Paths, settings: Settings, store: Store, store_error: str | None = None) -> Health:
    """For a pool that is well, this is nearly always one look and no wait."""
    first = read_facts(paths, settings, store, store_error)
    if _prompt_supervisor(paths, first):
        first = first._replace(has_unread_wakeups=True)
    return judge(first, _watch(paths, settings, first) if stalls(first, first) else None)


def _prompt_supervisor(paths: Paths, facts: Facts) -> bool:
    """Wake the supervisor if only its answer can show that it lives, or to have it log a suspended lock holder."""
    with closing(WakeupPipe(paths.supervisor_wakeup)) as wakeup:
        if any(holder.is_suspended for _, holder in facts.lock_holders):
            for check, message in judge(facts, None).problems:
                if check is Check.STORE:
                    wakeup.wake(message)
        if is_unseen := facts.has_supervisor and facts.supervisor is None and not facts.is_changing:
            wakeup.wake()
    return is_unseen


def _watch(paths: Paths, settings: Settings, first: Facts) -> Facts | None:
    """The first look in which all has moved, or else the last. The caller's store may be held to one snapshot."""
    end, pause = time.monotonic() + _SECONDS_TO_WATCH, _FIRST_PAUSE
    store_error = None if isinstance(first.store, StoreFacts) else first.store
    with Store(paths, settings, create=False) as store, store.within(_SECONDS_TO_WATCH + _SECONDS_FOR_LAST_LOOK):
        while True:
            time.sleep(max(0.0, min(pause, end - time.monotonic())))
            last, pause = read_facts(paths, settings, store, store_error), 2 * pause
            if not store_error and not isinstance(last.store, StoreFacts):
                return None  # the first look has read it, so it may only be slow
            if time.monotonic() >= end or not stalls(first, last):
                return last
