"""Stopping a pool, or what is left of one: TERM, then KILL, until nothing of it runs."""

import os
import select
import signal
import time
from contextlib import ExitStack, suppress

from ptaskd import control
from ptaskd.config import Launch, Settings
from ptaskd.daemon.starting import start_lock
from ptaskd.errors import NotRunning, PtaskdError, UsageError
from ptaskd.paths import Paths
from ptaskd.pool.context import Pool
from ptaskd.pool.crew import Crew
from ptaskd.pool.log import Log
from ptaskd.pool.supervisor import PATIENCE
from ptaskd.slots import SUPERVISOR, Slots, has_exited, send_through
from ptaskd.store import Store

_SECONDS_TO_ANSWER = 5.0
_KILL_AFTER = 30.0
"""How long after the grace a supervisor that is still there is killed."""


def stop(paths: Paths, grace: float | None, drain: bool) -> bool:
    """Returns when nothing is left running. False if nothing was."""
    slots = Slots(paths)
    with ExitStack() as descriptors:
        with start_lock(paths):  # a start that is under way completes first
            settings = _last_settings(paths)
            if drain:
                grace = None
            elif grace is None:
                grace = (settings or Launch().settings(paths)).grace
            if (supervisor := slots.pidfd(SUPERVISOR)) is not None:
                descriptors.callback(os.close, supervisor)
                _ask_to_stop(paths, supervisor, grace)
        if supervisor is not None:
            _await_supervisor(slots, supervisor, grace)
    had_remains = settings is not None and _clear_remains(paths, settings, slots, grace)
    return had_remains or supervisor is not None


def _last_settings(paths: Paths) -> Settings | None:
    """None if no pool has started here. A record that cannot be read must not keep a pool from stopping."""
    with suppress(UsageError):
        return launch.settings(paths) if (launch := Launch.load(paths)) else None
    return None


def _ask_to_stop(paths: Paths, supervisor: int, grace: float | None) -> None:
    send_through(supervisor, signal.SIGCONT)
    try:
        control.ask(paths, {"do": "stop", "grace": grace}, _SECONDS_TO_ANSWER)
    except NotRunning:
        send_through(supervisor, signal.SIGTERM)
    except TimeoutError:
        pass  # it has the request, and reads it when it can


def _await_supervisor(slots: Slots, supervisor: int, grace: float | None) -> None:
    deadline = None if grace is None else time.monotonic() + grace + _KILL_AFTER
    stuck_since = None
    while not has_exited(supervisor, 0.25):
        if stuck := slots.note(SUPERVISOR).get("stuck"):
            if time.monotonic() > (stuck_since := stuck_since or time.monotonic()) + 3:
                raise PtaskdError(f"{stuck}; make room on the disk, and the stop completes by itself")
        elif deadline and time.monotonic() > deadline:
            send_through(supervisor, signal.SIGKILL)
        send_through(supervisor, signal.SIGCONT)


def _clear_remains(paths: Paths, settings: Settings, slots: Slots, grace: float | None) -> bool:
    """Do what a supervisor would for workers and tasks that outlived theirs. True if there were any.

    The start lock is free between the steps, so a long drain holds up neither a start nor a sterner stop.
    """
    found = False
    with select.epoll() as poller, Store(paths, settings, PATIENCE, create=False) as store:
        crew = Crew(Pool(paths, settings, Log(paths.log)), slots, poller)
        while True:
            with start_lock(paths):
                if slots.holder(SUPERVISOR) is not None:  # a new pool has started, and sees to the rest
                    return found
                crew.find_workers()
                found |= bool(crew.live) or any(map(crew.has_remains, crew.vacated))
                crew.stop(grace)
                if _recover(crew, store) and not crew.live:
                    slots.remove_stale_pid_files()
                    return found
            for descriptor, _ in poller.poll(0.5 if crew.live else 0.02):
                crew.notice(descriptor)


def _recover(crew: Crew, store: Store) -> bool:
    """Whether dead workers have left no process. Those are ended without the store; a start records the rest."""
    with suppress(PtaskdError):
        crew.recover(store)
        return not crew.vacated
    return not any(map(crew.has_remains, crew.vacated))
