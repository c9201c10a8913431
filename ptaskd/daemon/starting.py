"""Starting a pool: one at a time, detached or in the foreground, and reporting once it is ready."""

import json
import os
import signal
import stat
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import NoReturn

from filelock import FileLock

from ptaskd import control
from ptaskd.daemon import preparing
from ptaskd.daemon.preparing import Wishes
from ptaskd.daemon.service import Service
from ptaskd.errors import PtaskdError, UsageError
from ptaskd.paths import Paths
from ptaskd.pool.forking import close_all_but
from ptaskd.pool.log import ERROR, Log
from ptaskd.slots import SUPERVISOR, Slots

Report = Callable[[list[str]], None]
"""Called with what the user should know, once the workers are ready."""


def start(paths: Paths, wishes: Wishes, foreground: bool, report: Report) -> bool:
    """False if the pool runs already. In the foreground it returns when the pool has stopped."""
    paths.create()
    close_all_but(wishes.lent)
    if foreground:
        os.chdir(paths.directory)
        return _serve(paths, wishes, True, report)
    if (notices := _detach(paths, wishes)) is not None:
        report(notices)
    return notices is not None


def start_lock(paths: Paths) -> AbstractContextManager[object]:
    """Held by a new supervisor until its pool is ready, and by `stop` for each step that it takes itself."""
    return FileLock(paths.start_lock, mode=0o600).acquire(poll_interval=0.01)


def supervisor_lock(paths: Paths) -> AbstractContextManager[object]:
    return FileLock(paths.supervisor_lock, mode=0o600).acquire(poll_interval=0.01)


def lent_fifos() -> list[int]:
    """The descriptors that a socket unit has passed to this process."""
    if os.environ.get("LISTEN_PID") != str(os.getpid()) or not os.environ.get("LISTEN_FDS", "").isdigit():
        return []
    lent = list(range(3, 3 + int(os.environ["LISTEN_FDS"])))
    for descriptor in lent:
        if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            raise UsageError("systemd passed something that is not a FIFO; use ListenFIFO= in the socket unit")
        os.set_inheritable(descriptor, False)
        os.set_blocking(descriptor, False)
    return lent


def _serve(paths: Paths, wishes: Wishes, echo: bool, ready: Report) -> bool:
    """False if the pool runs already. The start lock is this process's own, so `start` may die meanwhile."""
    slots = Slots(paths)
    with ExitStack() as starting:
        starting.enter_context(start_lock(paths))
        while slots.holder(SUPERVISOR) is not None:
            if not _is_leaving(slots):
                return False
            starting.close()
            slots.send(SUPERVISOR, signal.SIGCONT)
            slots.wait_until_gone(SUPERVISOR, 0.1)
            starting.enter_context(start_lock(paths))
        with supervisor_lock(paths):
            launch, notices = preparing.for_start(paths, wishes)
            service = Service(paths, launch, echo, wishes.lent)
            service.start()
            starting.close()
            ready(notices)
            service.run()
    return True


def _is_leaving(slots: Slots) -> bool:
    """Whether the supervisor is on its way out. Raises if that may take any time."""
    note = slots.note(SUPERVISOR)
    if why := note.get("stuck") or (note.get("draining") and "it lets its running tasks finish"):
        raise PtaskdError(f"the pool is still stopping: {why}; start it when 'ptaskd stop' has returned")
    return bool(note.get("stopping"))


def _detach(paths: Paths, wishes: Wishes) -> list[str] | None:
    """The new pool's notices, or None if one runs already."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        _become_daemon(paths, wishes, writer)
    os.close(writer)
    with open(reader, "rb") as pipe:
        line = pipe.readline()
    with suppress(ChildProcessError):
        os.waitpid(child, 0)
    if not line:
        raise PtaskdError(f"the supervisor died as it started; see {paths.log}")
    notices: list[str] | None = control.accepted(json.loads(line))["notices"]
    return notices


def _become_daemon(paths: Paths, wishes: Wishes, pipe: int) -> NoReturn:
    told = False

    def tell(message: control.Message) -> None:
        nonlocal told
        told = True
        with suppress(BrokenPipeError), open(pipe, "w") as parent:
            parent.write(json.dumps(message) + "\n")

    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        if os.fork():  # a process that leads no session can never acquire a terminal
            os._exit(0)
        os.chdir(paths.directory)
        null = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(null, stream)
        close_all_but([pipe, *wishes.lent])
        if not _serve(paths, wishes, False, lambda notices: tell({"notices": notices})):
            tell({"notices": None})
    except (PtaskdError, OSError) as error:
        if told:
            Log(paths.log).write(f"the supervisor failed: {traceback.format_exc()}", ERROR)
        else:
            tell(control.refusal(error))
    except BaseException:
        Log(paths.log).write(f"the supervisor failed: {traceback.format_exc()}", ERROR)
    finally:
        os._exit(0)
