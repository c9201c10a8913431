"""The keeper: a batch's supervisor, in a process of its own, so that it outlives a front that is killed.

The front sends it orders through one pipe, and the end of that pipe is an order too: to stop the tasks
and clean up. Through another, the keeper and its workers tell the front that the store has news.
"""

import json
import math
import os
import select
import signal
import struct
import time
import traceback
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import NoReturn

from ptaskd.batch.backpressure import Pacer
from ptaskd.batch.launcher import BatchLauncher
from ptaskd.batch.record import Record
from ptaskd.errors import PtaskdError
from ptaskd.intake import Intake
from ptaskd.ipc import control
from ptaskd.ipc.log import Log
from ptaskd.ipc.slots import SUPERVISOR, Slots
from ptaskd.model.task import DEFAULT_QUEUE, Claim, State
from ptaskd.pool.context import Observer, Pool
from ptaskd.pool.preload import preload
from ptaskd.pool.supervisor.loop import LOCK_TIMEOUT, Supervisor
from ptaskd.pool.worker.boot import close_all_but
from ptaskd.store import Store
from ptaskd.system import libc
from ptaskd.system.process import Tree

_ID = struct.Struct("q")


class Order(Enum):
    FINISH = b"f"  # all is done
    DRAIN = b"d"  # let running tasks finish, and then end the script
    STOP = b"s"  # end them too, with the grace
    KILL = b"k"  # and without


class Messenger(Observer):
    """Sends the id of each task that changes. It is only a hint, so it is dropped if the front lags."""

    def __init__(self, pipe: int, fail_fast: bool) -> None:
        self.descriptors = (pipe,)
        self._fail_fast = fail_fast

    def started(self, claim: Claim) -> None:
        self.send(claim.id)

    def recording(self, store: Store, state: State | None) -> None:
        if self._fail_fast and state is State.FAILED:
            store.changes.set_paused([DEFAULT_QUEUE], True)

    def recorded(self, claim: Claim) -> None:
        self.send(claim.id)

    def send(self, task: int) -> None:
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(self.descriptors[0], _ID.pack(task))


class SupervisorProcess:
    """The front's handle. It exists once the workers are ready and nothing of an earlier run is left running."""

    def __init__(self, record: Record, fail_fast: bool, pacer: Pacer | None) -> None:
        self.script_token = os.urandom(8).hex()
        (orders, self._orders), (ready, tell) = os.pipe(), os.pipe()
        self.news, news = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if (pid := os.fork()) == 0:
            _become_keeper(record, Messenger(news, fail_fast), pacer, orders, tell, self.script_token)
        self.pid = pid
        self.death = libc.pidfd_open(pid)
        """Readable only if the keeper was killed, since it stays until `close`."""
        for descriptor in (orders, tell, news):
            os.close(descriptor)
        self.stopped = False
        """No worker is left, and so no task runs."""
        try:
            with open(ready, "rb") as report:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                if not (line := report.readline()):
                    raise PtaskdError("the batch's supervisor died as it started")
            control.accepted(json.loads(line))
        except BaseException:
            self.close()
            raise

    def order(self, order: Order) -> None:
        with suppress(OSError):
            os.write(self._orders, order.value)

    def hints(self) -> set[int]:
        """The tasks that have changed since the last call, more or less."""
        try:
            data = os.read(self.news, 1 << 16)
        except BlockingIOError:
            return set()
        self.stopped = not data
        return {task for (task,) in _ID.iter_unpack(data)}

    def close(self) -> None:
        """Returns when the keeper has gone."""
        orders, self._orders = self._orders, -1
        os.close(orders)
        with suppress(ChildProcessError):
            os.waitpid(self.pid, 0)
        os.close(self.death)
        os.close(self.news)


def _become_keeper(
    record: Record, messenger: Messenger, pacer: Pacer | None, orders: int, tell: int, script_token: str
) -> NoReturn:
    try:
        os.setsid()
        with open(os.devnull, "r+b", buffering=0) as null:
            os.dup2(null.fileno(), 0)
            os.dup2(null.fileno(), 1)
        close_all_but([orders, tell, *messenger.descriptors, *record.paths.descriptors])
        preload(record.settings)
        launcher = partial(BatchLauncher, pacer=pacer, temporary=record.temporary)
        pool = Pool(record.paths, record.settings, Log(record.paths.log), messenger, launcher)
        script = Tree(script_token, None)
        finished = _supervise(record, pool, messenger, orders, tell, script)
        deadline = time.monotonic() + record.settings.grace
        if not finished:
            script.send(signal.SIGTERM, signal.SIGCONT)
        os.close(messenger.descriptors[0])
        if not finished and not script.wait(deadline - time.monotonic()):
            script.kill(math.inf)
        while os.read(orders, 64):  # the front reads the store until it closes this
            pass
        record.discard()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _supervise(record: Record, pool: Pool, messenger: Messenger, orders: int, tell: int, script: Tree) -> bool:
    """Run the pool until it has stopped. True if that was because all was done."""
    slots = Slots(pool.paths)
    supervisor = Supervisor(pool, slots, Intake(pool.paths, pool.settings, LOCK_TIMEOUT))
    supervisor.repairs.keep(pool.paths.launch, record.save_launch)
    supervisor.repairs.keep(pool.paths.batch_lock, record.lock)
    reply: control.Message = {}
    try:
        _start(supervisor, slots)
    except (PtaskdError, OSError) as error:
        reply = control.refusal(error)
        supervisor.stop(0)
    with suppress(BrokenPipeError), open(tell, "w") as front:
        front.write(json.dumps(reply) + "\n")
    supervisor.poller.register(orders, select.EPOLLIN)
    graces = {Order.FINISH: None, Order.DRAIN: None, Order.STOP: pool.settings.grace, Order.KILL: 0.0}
    order, told = None, None
    while not supervisor.finished:
        if orders in supervisor.step():
            if not (given := os.read(orders, 1)):
                supervisor.poller.unregister(orders)
                script.send(signal.SIGCONT)  # the front may have died in Ctrl-Z, and only parked subshells can reap
            supervisor.stop(graces[order := Order(given) if given else Order.STOP])
        if supervisor.signals.take() & {signal.SIGTERM, signal.SIGINT}:
            supervisor.stop(pool.settings.grace)
        if told != (trouble := supervisor.trouble.current) and (told := trouble) and record.has_store():
            with suppress(OSError):
                os.write(2, os.fsencode(f"ptaskd: {trouble}; the batch keeps trying\n"))
        messenger.send(0)
    supervisor.leave()
    return order is Order.FINISH


def _start(supervisor: Supervisor, slots: Slots) -> None:
    while not slots.take(SUPERVISOR):  # the keeper of a front that was killed is still ending its tasks
        time.sleep(0.01)
    slots.set_note(SUPERVISOR, {"wanted": supervisor.wanted})
    with Store(supervisor.pool.paths, supervisor.pool.settings) as store:
        Record.take_over(store, supervisor.pool.settings)
        supervisor.start()
        while store.stats.counts()[State.RUNNING]:
            supervisor.step(0.05)
