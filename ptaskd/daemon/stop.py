"""Stopping a pool, or what is left of one: TERM, then KILL, until nothing of it runs."""

import os
import select
import signal
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Launch, Settings
from ptaskd.daemon.detach import SECONDS_TO_UNWIND
from ptaskd.daemon.start import LONG_WAIT, OnWait, start_lock
from ptaskd.errors import NotRunning, PtaskdError, UsageError, describe
from ptaskd.ipc import control, machine, slot_notes
from ptaskd.ipc.log import Log
from ptaskd.ipc.slots import ORDER_SIGNAL, OUT_OF_REACH, STARTER, SUPERVISOR, Slots, signal_pidfd
from ptaskd.pool.pool import Pool
from ptaskd.pool.supervisor.loop import LOCK_TIMEOUT
from ptaskd.pool.supervisor.recovery import refuse_unseen_attempts
from ptaskd.pool.supervisor.worker_table import LEAVE, WorkerTable
from ptaskd.store import Store
from ptaskd.system.descriptors import is_readable
from ptaskd.system.flock import holder_of

_SECONDS_TO_ANSWER = 5.0
_SECONDS_TO_START = 3.0
"""How long a start that is under way may take to complete, before it is ended."""
_STUCK_TIMEOUT = 3.0
"""How long the supervisor may fail to save the last lines, before `stop` gives up waiting for it."""
_KILL_AFTER = 30.0
"""How long after the grace a supervisor that is still there is killed."""
_SPARED = LEAVE | {"spared": True}
"""The order of a worker whose task runs `stop` itself. Two such tasks neither end nor wait for each other."""
_OUT_OF_REACH = "the pool's processes are in another PID namespace or on another machine; run 'ptaskd stop' there"


def stop(paths: Paths, grace: float | None, drain: bool, on_wait: OnWait) -> bool:
    """Returns when nothing is left running. False if nothing was."""
    slots = Slots(paths)
    slots.refuse_other_machine()
    with ExitStack() as descriptors:
        with _after_starts(paths, slots, on_wait) as ended_a_start:
            settings = _last_settings(paths)
            grace = _grace(paths, settings, grace, drain)
            if (supervisor := slots.pidfd(SUPERVISOR)) is not None:
                descriptors.callback(os.close, supervisor)
            if running := supervisor is not None or slots.holder(SUPERVISOR) is not None:
                _ask_to_stop(paths, slots, grace)
        if drain and settings and slots.workers():
            _name_suspended_tasks(paths, settings, on_wait)
        if running:
            _await_supervisor(slots, supervisor, grace, on_wait)
    had_leftovers = settings is not None and _stop_leftovers(paths, settings, slots, grace, on_wait)
    return had_leftovers or running or ended_a_start


def stop_from_inside(paths: Paths, grace: float | None, drain: bool, own: int, on_wait: OnWait) -> None:
    """As `stop`, for the task in the slot `own`, or for `on_finish`. Returns when all other tasks have ended.

    The supervisor is asked only to drain, and leaves after the caller. Ending the other tasks is done from here.
    """
    slots, settings = Slots(paths), _last_settings(paths)
    grace = _grace(paths, settings, grace, drain)
    with _start_lock(paths, on_wait):
        if slots.holder(SUPERVISOR) is not None:
            _ask_to_stop(paths, slots, None)
        if own != SUPERVISOR and "grace" not in slots.order(own):
            slots.set_order(own, _SPARED)
            slots.send(own, ORDER_SIGNAL)
    with select.epoll() as poller:
        workers = WorkerTable(Pool(paths, settings or Launch().settings(paths), Log(paths.log)), slots, poller)
        workers.exclude(own)
        workers.find_workers()
        while workers.live:
            with _start_lock(paths, on_wait):
                for index in [index for index in workers.live if slots.order(index) == _SPARED]:
                    workers.exclude(index)
                workers.stop(grace)
            for descriptor, _ in poller.poll(0.1):
                workers.handle_exit(descriptor)


def kill_supervisor(paths: Paths) -> None:
    """Make way for a new supervisor, when this one only waits for the task that restarts the pool."""
    slots = Slots(paths)
    slots.send(SUPERVISOR, signal.SIGKILL)
    slots.wait_until_gone(SUPERVISOR, _SECONDS_TO_ANSWER)


def _grace(paths: Paths, settings: Settings | None, given: float | None, drain: bool) -> float | None:
    if drain:
        return None
    return (settings or Launch().settings(paths)).grace if given is None else given


def _start_lock(paths: Paths, on_wait: OnWait) -> AbstractContextManager[object]:
    with suppress(TimeoutError):
        return start_lock(paths, LONG_WAIT)
    on_wait(f"waiting for another start or stop, which holds {paths.start_lock}; is it suspended?")
    return start_lock(paths)


@contextmanager
def _after_starts(paths: Paths, slots: Slots, on_wait: OnWait) -> Iterator[bool]:
    """Hold the start lock. A start that does not complete in time is ended. Yields whether there was one."""
    ended = False
    try:
        lock = start_lock(paths, _SECONDS_TO_START)
    except TimeoutError:
        ended = _end_start(slots)
        lock = _start_lock(paths, on_wait)
    with lock:
        yield ended


def _end_start(slots: Slots) -> bool:
    """End the start that is under way, if any. The new order in its slot also ends the starts that wait behind it."""
    if (starter := slots.pidfd(STARTER)) is None:
        if slots.holder(STARTER) == OUT_OF_REACH:
            raise PtaskdError(_OUT_OF_REACH)
        return False
    with suppress(OSError):
        slots.set_order(STARTER, {"stop": os.urandom(8).hex()})
    signal_pidfd(starter, signal.SIGTERM, signal.SIGCONT)
    if not is_readable(starter, SECONDS_TO_UNWIND) and slots.holder(STARTER) is not None:
        signal_pidfd(starter, signal.SIGKILL)
    os.close(starter)
    return True


def _last_settings(paths: Paths) -> Settings | None:
    """None if no pool has started here. A record that cannot be read must not keep a pool from stopping."""
    with suppress(UsageError):
        return launch.settings(paths) if (launch := Launch.load(paths)) else None
    return None


def _ask_to_stop(paths: Paths, slots: Slots, grace: float | None) -> None:
    slots.send(SUPERVISOR, signal.SIGCONT)
    try:
        control.ask(paths, {"do": "stop", "grace": grace}, _SECONDS_TO_ANSWER)
    except NotRunning:
        if slots.holder(SUPERVISOR) == OUT_OF_REACH and not slots.note(SUPERVISOR).get("stopping"):
            raise PtaskdError(_OUT_OF_REACH) from None
        slots.send(SUPERVISOR, signal.SIGTERM)
    except TimeoutError:
        pass  # it has the request, and reads it when it can


def _name_suspended_tasks(paths: Paths, settings: Settings, on_wait: OnWait) -> None:
    """A drain leaves them suspended, and so lasts until the user does something about them."""
    with suppress(PtaskdError), Store(paths, settings, LOCK_TIMEOUT, create=False) as store, store.within(LONG_WAIT):
        if ids := " ".join(map(str, store.requests.suspended())):
            on_wait(f"the drain waits for suspended tasks; run 'ptaskd unsuspend {ids}', or 'ptaskd stop' to end them")


def _await_supervisor(slots: Slots, supervisor: int | None, grace: float | None, on_wait: OnWait) -> None:
    """`supervisor` is its pidfd, or None if it is out of reach."""
    began = time.monotonic()
    stuck_since, has_reported = None, False
    while not _has_left(slots, supervisor):
        now, note = time.monotonic(), slots.note(SUPERVISOR)
        if stuck := note.get("stuck"):
            stuck_since = stuck_since or now
            if now > stuck_since + _STUCK_TIMEOUT:
                raise PtaskdError(f"{stuck}; once that is mended, the stop completes by itself")
        elif grace is not None and now > began + grace + _KILL_AFTER:
            if supervisor is None:
                raise PtaskdError(_OUT_OF_REACH)
            signal_pidfd(supervisor, signal.SIGKILL)
        elif (error := note.get("trouble")) and not has_reported and now > began + LONG_WAIT:
            on_wait(f"the pool is still stopping: {error}")
            has_reported = True
        if supervisor is not None:
            signal_pidfd(supervisor, signal.SIGCONT)


def _has_left(slots: Slots, supervisor: int | None) -> bool:
    """Whether the supervisor exits within a moment. One that is out of reach is known only by its slot."""
    if supervisor is not None:
        return is_readable(supervisor, 0.25)
    time.sleep(0.02)
    return slots.holder(SUPERVISOR) != OUT_OF_REACH


def _stop_leftovers(paths: Paths, settings: Settings, slots: Slots, grace: float | None, on_wait: OnWait) -> bool:
    """Do what a supervisor would for workers and tasks that outlived theirs. True if there were any.

    The start lock is free between the steps, so a long drain holds up neither a start nor a stop with less grace.
    """
    found = False
    with select.epoll() as poller, Store(paths, settings, LOCK_TIMEOUT, create=False) as store:
        workers = WorkerTable(Pool(paths, settings, Log(paths.log)), slots, poller)
        while True:
            with _start_lock(paths, on_wait):
                if slots.holder(SUPERVISOR) is not None:  # a new pool has started, and sees to the rest
                    return found
                if OUT_OF_REACH in slots.workers().values():
                    raise PtaskdError(_OUT_OF_REACH)
                refuse_unseen_attempts(slots)
                workers.find_workers()
                found |= bool(workers.live) or any(map(workers.has_leftover_processes, workers.vacated))
                workers.stop(grace)
                if _recover(paths, workers, slots, store, on_wait) and not workers.live:
                    slots.remove_stale_pid_files()
                    machine.forget_machine(paths)
                    return found
            for descriptor, _ in poller.poll(0.5 if workers.live else 0.02):
                workers.handle_exit(descriptor)


def _recover(paths: Paths, workers: WorkerTable, slots: Slots, store: Store, on_wait: OnWait) -> bool:
    """Whether all processes of dead workers are gone. If the store fails, the next start records their attempts."""
    try:
        workers.recover(store)
    except PtaskdError as error:
        if any(map(workers.has_leftover_processes, workers.vacated)):
            return False
        in_slots = any((note := slot_notes.read(slots, index)) and note.outcome for index in workers.vacated)
        in_journal = store.scoreboard.open() and store.scoreboard.has_unrecorded()
        if not workers.live and (in_slots or in_journal):
            holder = holder_of(paths.store_lock)
            why = holder.describe(paths.store_lock) if holder.suspended else describe(error)
            on_wait(f"the last results are kept, and the next start records them: {why}")
        return True
    return not workers.vacated
