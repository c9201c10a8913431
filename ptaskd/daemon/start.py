"""Starting a pool: one at a time, detached or in the foreground, and reporting once it is ready."""

import os
import signal
import stat
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from math import inf
from types import FrameType

from ptaskd.config.paths import Paths
from ptaskd.daemon import preflight
from ptaskd.daemon.detach import detached
from ptaskd.daemon.preflight import StartOptions
from ptaskd.daemon.service import Service
from ptaskd.errors import NotRunning, PtaskdError, UsageError
from ptaskd.ipc import control, machine
from ptaskd.ipc.log import ERROR, Log
from ptaskd.ipc.slots import STARTER, SUPERVISOR, Slots
from ptaskd.pool import ingest
from ptaskd.pool.supervisor.recovery import refuse_unseen_attempts
from ptaskd.system.descriptors import close_all_but
from ptaskd.system.flock import acquire
from ptaskd.system.fork import Report

OnReady = Callable[[list[str]], None]
"""Called with what the user should know, once the workers are ready."""

OnWait = Callable[[str], None]
"""Called with the reason for a wait, once that has lasted LONG_WAIT."""

LONG_WAIT = 5.0
_START_ENDED = "the start was ended before the pool was ready"


class _Terminated(BaseException):
    """TERM came before the pool was ready. Like Ctrl-C, it interrupts whatever the start waits for."""


def start(paths: Paths, start_options: StartOptions, foreground: bool, report: OnReady, on_wait: OnWait) -> bool:
    """False if the pool runs already. In the foreground it returns when the pool has stopped."""
    paths.create()
    close_all_but(start_options.socket_activated)
    Slots(paths).refuse_other_machine()
    if foreground:
        os.chdir(paths.directory)
        try:
            return _serve(paths, start_options, report, foreground=True)
        except _Terminated:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
            raise PtaskdError(_START_ENDED) from None  # the first process of a container does not die of a signal
    if (notices := _detach(paths, start_options, on_wait)) is not None:
        report(notices)
    return notices is not None


def start_lock(paths: Paths, timeout: float = inf) -> AbstractContextManager[object]:
    """Held by a new supervisor until its pool is ready, and by `stop` for each step that it takes itself.

    It is taken by this call, which raises TimeoutError after `timeout` seconds.
    """
    return acquire(paths.start_lock, timeout)


def supervisor_lock(paths: Paths) -> AbstractContextManager[object]:
    return acquire(paths.supervisor_lock, inf)


def activated_fifos() -> list[int]:
    """The descriptors that a socket unit has passed to this process."""
    if os.environ.get("LISTEN_PID") != str(os.getpid()) or not os.environ.get("LISTEN_FDS", "").isdigit():
        return []
    socket_activated = list(range(3, 3 + int(os.environ["LISTEN_FDS"])))
    for descriptor in socket_activated:
        if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            raise UsageError("systemd passed something that is not a FIFO; use ListenFIFO= in the socket unit")
        os.set_inheritable(descriptor, False)
        os.set_blocking(descriptor, False)
    return socket_activated


def _serve(paths: Paths, start_options: StartOptions, ready: OnReady, foreground: bool) -> bool:
    """Run the pool until it stops. False if one runs already.

    The daemon takes the start lock itself, so it does no harm if the `start` command dies meanwhile.
    """
    signal.signal(signal.SIGTERM, _terminate)  # until the service takes the signals over
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    slots = Slots(paths)
    earlier_order = slots.order(STARTER)
    with ExitStack() as starting:
        starting.enter_context(start_lock(paths))
        slots.refuse_other_machine()
        while slots.holder(SUPERVISOR) is not None:
            if start_options.socket_activated and paths.is_personal() and not slots.note(SUPERVISOR).get("systemd"):
                _take_over(paths, slots)
                continue
            if not _is_leaving(slots):
                return False
            starting.close()
            slots.send(SUPERVISOR, signal.SIGCONT)
            slots.wait_until_gone(SUPERVISOR, 0.1)
            starting.enter_context(start_lock(paths))
        if slots.order(STARTER) != earlier_order:  # `stop` has ended the start that this one waited for
            raise PtaskdError(_START_ENDED)
        refuse_unseen_attempts(slots)
        starting.enter_context(_as_starter(paths, slots))
        with supervisor_lock(paths):
            launch, notices = preflight.for_start(paths, start_options)
            if launch.settings(paths).store and not slots.workers():
                ingest.start_new_streams(paths, launch)
            service = Service(paths, launch, foreground, start_options.socket_activated)
            service.start()
            starting.close()
            ready(notices)
            service.run()
    return True


def _take_over(paths: Paths, slots: Slots) -> None:
    """The user unit replaces the supervisor that `ptaskd -u` started, and adopts its workers with their tasks.

    A stop would cut those tasks short, and a drain could keep the unit waiting for days.
    """
    with suppress(NotRunning, TimeoutError):
        control.ask(paths, {"do": "sync"}, LONG_WAIT)
    slots.send(SUPERVISOR, signal.SIGKILL)
    slots.wait_until_gone(SUPERVISOR, LONG_WAIT)
    if slots.holder(SUPERVISOR) is not None:
        raise PtaskdError("the pool runs outside systemd, and cannot be taken over; run 'ptaskd -u stop'")
    Log(paths.log).write("the user unit takes the pool over; running tasks go on")


def _terminate(_number: int, _frame: FrameType | None) -> None:
    raise _Terminated


@contextmanager
def _as_starter(paths: Paths, slots: Slots) -> Iterator[None]:
    slots.take_when_free(STARTER)
    try:
        yield
    except BaseException:
        if not slots.workers():
            machine.forget_machine(paths)
        raise
    finally:
        slots.release(STARTER)


def _is_leaving(slots: Slots) -> bool:
    """Whether the supervisor is stopping. Raises if there is no bound on how long that takes."""
    note = slots.note(SUPERVISOR)
    if note.get("stuck") or note.get("draining"):
        why = note.get("stuck") or "it lets its running tasks finish"
        raise PtaskdError(f"the pool is still stopping: {why}; start it when 'ptaskd stop' has returned")
    return bool(note.get("stopping"))


def _detach(paths: Paths, start_options: StartOptions, on_wait: OnWait) -> list[str] | None:
    """The new pool's notices, or None if one runs already."""
    with detached(
        partial(_run_daemon, paths, start_options), paths.directory, start_options.socket_activated
    ) as daemon:
        if not daemon.has_reported(LONG_WAIT):
            on_wait("the pool is not ready yet; Ctrl-C or 'ptaskd stop' ends the start")
        answer = daemon.read_report()
    if answer is None:
        raise PtaskdError(f"the supervisor died as it started; see {paths.log}")
    notices: list[str] | None = control.accepted(answer)["notices"]
    return notices


def _run_daemon(paths: Paths, start_options: StartOptions, report: Report) -> None:
    is_ready = False

    def ready(notices: list[str]) -> None:
        nonlocal is_ready
        is_ready = True
        report({"notices": notices})

    try:
        if not _serve(paths, start_options, ready, foreground=False):
            report({"notices": None})
    except _Terminated:
        report(control.refusal(PtaskdError(_START_ENDED)))
    except BaseException as error:
        if isinstance(error, PtaskdError | OSError) and not is_ready:
            report(control.refusal(error))
        else:
            Log(paths.log).write(f"the supervisor failed: {traceback.format_exc()}", ERROR)
