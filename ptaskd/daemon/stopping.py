"""Stopping a pool, or what is left of one: TERM, then KILL, until nothing of it runs."""

import select
import signal
import time
from contextlib import suppress

from ptaskd import control
from ptaskd.config import Launch, Settings
from ptaskd.daemon.starting import start_lock
from ptaskd.errors import NotRunning, PtaskdError
from ptaskd.paths import Paths
from ptaskd.pool.context import Pool
from ptaskd.pool.crew import Crew
from ptaskd.pool.log import Log
from ptaskd.slots import SUPERVISOR, Slots
from ptaskd.store import Store

_SECONDS_TO_ANSWER = 5.0
_KILL_AFTER = 30.0
"""How long after the grace a supervisor that is still there is killed."""


def stop(paths: Paths, grace: float | None, drain: bool) -> bool:
    """Returns when nothing is left running. False if nothing was."""
    slots = Slots(paths)
    with start_lock(paths):  # a start that is under way completes first
        supervisor = slots.holder(SUPERVISOR)
        launch = Launch.load(paths)
        settings = (launch or Launch()).settings(paths)
        grace = None if drain else settings.grace if grace is None else grace
        if supervisor is not None:
            _ask_to_stop(paths, slots, grace)
    if supervisor is not None:
        _await_supervisor(slots, supervisor, grace)
    with start_lock(paths):
        if slots.holder(SUPERVISOR) is not None or launch is None:  # a new pool has started since
            return supervisor is not None
        return _clear_remains(paths, settings, slots, grace) or supervisor is not None


def _ask_to_stop(paths: Paths, slots: Slots, grace: float | None) -> None:
    slots.send(SUPERVISOR, signal.SIGCONT)
    try:
        control.ask(paths, {"do": "stop", "grace": grace}, _SECONDS_TO_ANSWER)
    except NotRunning:
        slots.send(SUPERVISOR, signal.SIGTERM)
    except TimeoutError:
        pass  # it has the request, and reads it when it can


def _await_supervisor(slots: Slots, pid: int, grace: float | None) -> None:
    deadline = None if grace is None else time.monotonic() + grace + _KILL_AFTER
    stuck_since = None
    while slots.holder(SUPERVISOR) == pid:
        if stuck := slots.note(SUPERVISOR).get("stuck"):
            if time.monotonic() > (stuck_since := stuck_since or time.monotonic()) + 3:
                raise PtaskdError(f"{stuck}; make room on the disk, and the stop completes by itself")
        elif deadline and time.monotonic() > deadline:
            slots.send(SUPERVISOR, signal.SIGKILL)
        slots.send(SUPERVISOR, signal.SIGCONT)
        slots.wait_until_gone(SUPERVISOR, 0.25)


def _clear_remains(paths: Paths, settings: Settings, slots: Slots, grace: float | None) -> bool:
    """Do what a supervisor would for workers and tasks that outlived theirs. True if there were any."""
    with select.epoll() as poller, Store(paths, settings) as store:
        crew = Crew(Pool(paths, settings, Log(paths.log)), slots, poller)
        crew.find_workers()
        found = bool(crew.live) or any(slots.note(index).get("leader") for index in crew.vacated)
        with suppress(PtaskdError):  # processes are ended without the store; the next start records the rest
            while crew.live:
                for descriptor, _ in poller.poll(crew.stop(grace)):
                    crew.notice(descriptor)
            crew.recover(store)
            while crew.vacated:
                time.sleep(0.02)
                crew.recover(store)
        slots.remove_pid_file(SUPERVISOR)
        return found
