"""Starting a pool: one at a time, detached or in the foreground, and reporting once it is ready."""

import json
import os
import resource
import signal
import stat
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import NoReturn

from daemon import DaemonContext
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
    with ExitStack() as starting:
        starting.enter_context(start_lock(paths))
        if _runs_on(paths):
            return False
        if not foreground:
            report(_detach(paths, wishes))
            return True
        os.chdir(paths.directory)

        def ready(notices: list[str]) -> None:
            starting.close()
            report(notices)

        _serve(paths, wishes, True, ready)
        return True


def start_lock(paths: Paths) -> AbstractContextManager[object]:
    """Held by `start` until the pool is ready, and by a `stop` that cleans up without a supervisor."""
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


def _runs_on(paths: Paths) -> bool:
    """Whether a supervisor is there to stay. One that is on its way out is waited for."""
    slots = Slots(paths)
    while slots.holder(SUPERVISOR) is not None:
        note = slots.note(SUPERVISOR)
        if not note.get("stopping"):
            return True
        if note.get("stuck") or note.get("draining"):
            why = note.get("stuck") or "it lets its running tasks finish"
            raise PtaskdError(f"the pool is still stopping: {why}; start it when 'ptaskd stop' has returned")
        slots.wait_until_gone(SUPERVISOR, 0.1)
    return False


def _serve(paths: Paths, wishes: Wishes, echo: bool, ready: Report) -> None:
    with supervisor_lock(paths):
        launch, notices = preparing.for_start(paths, wishes)
        _allow_descriptors(launch.settings(paths).workers)
        service = Service(paths, launch, echo, wishes.lent)
        service.start()
        ready(notices)
        service.run()


def _allow_descriptors(workers: int) -> None:
    """The supervisor holds one descriptor for each worker."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < workers + 256:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, workers + 256), hard))


def _detach(paths: Paths, wishes: Wishes) -> list[str]:
    """python-daemon's first parent exits at once, so we fork before it and hear back through a pipe."""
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
    return list(control.accepted(json.loads(line))["notices"])


def _become_daemon(paths: Paths, wishes: Wishes, pipe: int) -> NoReturn:
    told = False

    def tell(message: control.Message) -> None:
        nonlocal told
        told = True
        with suppress(BrokenPipeError), open(pipe, "w") as parent:
            parent.write(json.dumps(message) + "\n")

    try:
        os.umask(umask := os.umask(0))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        close_all_but([pipe, *wishes.lent])
        DaemonContext(
            working_directory=paths.directory,
            umask=umask,
            detach_process=True,
            prevent_core=False,
            signal_map={},
            files_preserve=[pipe, *wishes.lent],
        ).open()
        _serve(paths, wishes, False, lambda notices: tell({"notices": notices}))
    except (PtaskdError, OSError) as error:
        if told:
            Log(paths.log).write(f"the supervisor failed: {traceback.format_exc()}", ERROR)
        else:
            tell(control.refusal(error))
    except BaseException:
        Log(paths.log).write(f"the supervisor failed: {traceback.format_exc()}", ERROR)
    finally:
        os._exit(0)
