"""A batch's supervisor. It has a process of its own, so that it can clean up after a foreground that is killed.

The foreground asks for a shutdown through one pipe. If that pipe closes, the supervisor ends the tasks and removes
the temporary files. Through a second pipe, the supervisor and its workers hint that the store has changed.
"""

import math
import os
import select
import signal
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from enum import Enum
from functools import partial

from ptaskd.batch.record import Record
from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.errors import PtaskdError
from ptaskd.execution.launcher import Launcher
from ptaskd.intake import Intake
from ptaskd.ipc import control
from ptaskd.ipc.log import Log
from ptaskd.ipc.slots import SUPERVISOR, Slots
from ptaskd.ipc.stderr import say
from ptaskd.model.task import State
from ptaskd.pool.late_imports import preload
from ptaskd.pool.pool import Observer, Pool
from ptaskd.pool.supervisor.loop import LOCK_TIMEOUT, Supervisor
from ptaskd.store import Store
from ptaskd.system.attempt_processes import AttemptProcesses
from ptaskd.system.descriptors import close_all, redirect_to_null
from ptaskd.system.fork import ForkedChild, Report, signals_blocked

_HINT = struct.Struct("q")
_NO_TASK = 0

MakeLauncher = Callable[[Paths, Settings], Launcher]


class Shutdown(Enum):
    FINISH = b"f"
    """All tasks have ended. What a task script has left in the background stays."""
    DRAIN = b"d"
    """Let the running tasks finish, and then end the task script."""
    STOP = b"s"
    """End the running tasks with the grace, and then the task script."""
    KILL = b"k"
    """Like STOP, but the tasks get no grace."""


class HintSender(Observer):
    """Sends the foreground the id of each task that changes. A hint is dropped if the foreground lags behind."""

    def __init__(self, pipe: int, shared: Sequence[int]) -> None:
        self.descriptors = (pipe, *shared)
        self._pipe = pipe

    def changed(self, tasks: Sequence[int]) -> None:
        if tasks:
            with suppress(BlockingIOError, BrokenPipeError):
                os.write(self._pipe, b"".join(map(_HINT.pack, tasks[: select.PIPE_BUF // _HINT.size])))

    def close(self) -> None:
        os.close(self._pipe)


class SupervisorProcess:
    """The foreground's handle. The constructor returns once the workers are ready and no earlier task still runs.

    The descriptors in `shared` stay open in the workers, for their launchers.
    """

    def __init__(self, record: Record, launcher: MakeLauncher, shared: Sequence[int] = ()) -> None:
        self.source_token = os.urandom(8).hex()
        self.stopped = False
        """Whether all workers have gone, so that no task runs."""
        requests, self._requests = os.pipe()
        self.hint_pipe, hints = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        main = partial(_main, record, HintSender(hints, shared), launcher, requests, self.source_token)
        with ExitStack() as on_failure:
            with signals_blocked():
                child = ForkedChild(main, keep=[requests, hints, *shared, *record.paths.descriptors])
                close_all([requests, hints])
                self.pid = child.pid
                self.pidfd = child.open_pidfd()
                """It turns readable only if the supervisor is killed, since that otherwise stays until `close`."""
                on_failure.callback(self.close)
            with closing(child):
                if (reply := child.read_report()) is None:
                    raise PtaskdError(f"the {record.owner}'s supervisor died as it started")
            control.accepted(reply)
            on_failure.pop_all()

    def shut_down(self, shutdown: Shutdown) -> None:
        with suppress(OSError):
            os.write(self._requests, shutdown.value)

    def read_hints(self) -> set[int]:
        """The ids of tasks that have changed since the last call. Some may be missing."""
        try:
            data = os.read(self.hint_pipe, 1 << 16)
        except BlockingIOError:
            return set()
        self.stopped = not data
        return {task for (task,) in _HINT.iter_unpack(data)}

    def close(self) -> None:
        """Returns when the supervisor has exited."""
        requests, self._requests = self._requests, -1  # a signal handler may still call `shut_down`
        os.close(requests)
        with suppress(ChildProcessError):
            os.waitpid(self.pid, 0)
        close_all([self.pidfd, self.hint_pipe])


def _main(
    record: Record, hints: HintSender, launcher: MakeLauncher, requests: int, source_token: str, report: Report
) -> None:
    """The life of the supervisor's process."""
    redirect_to_null(0, 1)
    preload(record.settings)
    pool = Pool(record.paths, record.settings, Log(record.paths.log), hints, launcher)
    slots = Slots(pool.paths)
    supervisor = Supervisor(pool, slots, Intake(pool.paths, pool.settings, LOCK_TIMEOUT))
    try:
        _start(supervisor, slots, record)
    except (PtaskdError, OSError) as error:
        supervisor.stop(0)
        report(control.refusal(error))
    else:
        report({})
    source_processes = AttemptProcesses(source_token, None)
    if _supervise(supervisor, record, hints, requests, source_processes) is Shutdown.FINISH:
        hints.close()
    else:
        source_processes.send(signal.SIGTERM, signal.SIGCONT)
        hints.close()
        if not source_processes.wait(record.settings.grace):
            source_processes.kill(math.inf)
    while os.read(requests, 64):  # the foreground reads the store until it closes this pipe
        pass
    record.discard()


def _start(supervisor: Supervisor, slots: Slots, record: Record) -> None:
    slots.take_when_free(SUPERVISOR)  # the supervisor of a killed foreground may still be ending its tasks
    slots.set_note(SUPERVISOR, {"wanted": supervisor.wanted})
    supervisor.file_repair.add(record.paths.launch, record.save_launch)
    supervisor.file_repair.add(record.paths.batch_lock, record.lock)
    with Store(record.paths, record.settings) as store:
        record.cancel_earlier_tasks(store)
        supervisor.start()
        while store.stats.counts()[State.RUNNING]:
            supervisor.step(0.05)


def _supervise(
    supervisor: Supervisor, record: Record, hints: HintSender, requests: int, source_processes: AttemptProcesses
) -> Shutdown | None:
    """Run the pool until it has stopped. Returns the foreground's last request, if it made one."""
    grace = record.settings.grace
    graces = {Shutdown.FINISH: None, Shutdown.DRAIN: None, Shutdown.STOP: grace, Shutdown.KILL: 0.0}
    shutdown, last_error = None, None
    supervisor.poller.register(requests, select.EPOLLIN)
    supervisor.hook.on_first_failure = say
    # Unless it is interrupted, a batch runs every hook, since no later start would.
    while not supervisor.finished or (supervisor.hook.has_work and supervisor.grace is None and record.has_store()):
        if requests in supervisor.step():
            if request := os.read(requests, 1):
                shutdown = Shutdown(request)
            else:
                shutdown = Shutdown.STOP
                supervisor.poller.unregister(requests)
                # The foreground may have died during Ctrl-Z, and only the parked subshells can reap their attempts.
                source_processes.send(signal.SIGCONT)
            supervisor.stop(graces[shutdown])
        if supervisor.take_signals() & {signal.SIGTERM, signal.SIGINT}:
            supervisor.stop(grace)
        error = supervisor.errors.current
        if error and error != last_error and record.has_store():  # the foreground reports a deleted store
            say(f"{error}; the {record.owner} keeps trying")
        last_error = error
        hints.changed([_NO_TASK])
    if supervisor.hook.is_running:
        say("--on-finish was cut short, and has not run to its end for every task")
    supervisor.leave()
    return shutdown
