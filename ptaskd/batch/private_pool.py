"""The foreground of an Executor's private pool, which `client/executor/private_pool.py` executes.

The pool is a batch whose tasks come from another process, the *caller*. This process stands between the two. It stops
the supervisor when the caller has gone, and kills the workers when the supervisor has gone. If it is killed itself, the
supervisor cleans up, as for any batch. It is in the caller's process group, so Ctrl-Z reaches it.
"""

import gc
import json
import os
import select
import signal
import socket
import sys
import tempfile
import time
from array import array
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, NoReturn

from ptaskd.batch.forwarding import ForwardingLauncher
from ptaskd.batch.options import RunOptions
from ptaskd.batch.pool_settings import make_pool_settings
from ptaskd.batch.processes import BatchProcesses
from ptaskd.batch.record import EXECUTOR, Record
from ptaskd.batch.supervisor import Shutdown, SupervisorProcess
from ptaskd.errors import PtaskdError, UsageError, describe
from ptaskd.ipc import private_channel as channel
from ptaskd.pool import requirements, retention
from ptaskd.store import Store
from ptaskd.system import libc
from ptaskd.system.descriptors import close_all_but, is_readable
from ptaskd.system.process import is_suspended
from ptaskd.system.signals import Signals
from ptaskd.system.startup import undo_locale_coercion

_FOR_THE_CALLER = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
"""These come to the whole process group. The pool goes on if the caller survives them."""
_PRUNE_AFTER = 0.25
_TASKS_PER_TRANSACTION = 1000
_TIME_TO_STOP = 1.0
_LOOK_AT_CALLER_EVERY = 0.1
_TIME_TO_DIE = 1.0
"""A killed process closes its pipes a moment before its pidfd turns readable."""


class ExecutorRecord(Record):
    owner = EXECUTOR
    option = "record="
    seconds_to_wait = 1.0  # the pool of a caller that was just killed may not have noticed yet


def main() -> NoReturn:
    """It begins with every signal blocked. Its argument is a JSON object with the Executor's choices."""
    close_all_but([channel.DESCRIPTOR])
    os.set_inheritable(channel.DESCRIPTOR, False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    undo_locale_coercion()
    gc.enable()
    connection = socket.socket(fileno=channel.DESCRIPTOR)
    try:
        _run(connection, json.loads(sys.argv[1]))
    except (PtaskdError, OSError) as error:
        _send(connection, channel.REFUSED if isinstance(error, UsageError) else channel.FAILED, describe(error))
    _send(connection, channel.DONE, "")
    os._exit(0)  # the caller is waiting, and all is closed


def _run(connection: socket.socket, given: dict[str, Any]) -> None:
    for warning in requirements.check(given["record"] or tempfile.gettempdir()):
        _print_warning(warning)
    caller = libc.pidfd_open(given["caller"])
    if os.getppid() != given["caller"]:
        return
    flags = {"workers": given["workers"]}
    pool_settings = make_pool_settings(flags | {"gpus": given["gpus"]})
    with ExitStack() as cleanup, ExitStack() as claim:
        record = ExecutorRecord(RunOptions("", flags, {}, pool_settings, record=given["record"]), cleanup)
        requirements.allow_descriptors(record.settings.workers)
        record.claim(claim)
        processes = BatchProcesses()
        launcher = partial(ForwardingLauncher, temporary=record.temporary)
        # The claim ends before the wait for the supervisor, so that a rerun queues behind that and is not refused.
        supervisor = cleanup.enter_context(closing(SupervisorProcess(record, launcher, [channel.DESCRIPTOR])))
        _send(connection, channel.READY, record.paths.directory)
        with Store(record.paths, record.settings, create=False) as store:
            _Foreground(connection, caller, record, store, supervisor, processes).run()


class _Foreground:
    def __init__(
        self,
        connection: socket.socket,
        caller: int,
        record: Record,
        store: Store,
        supervisor: SupervisorProcess,
        processes: BatchProcesses,
    ) -> None:
        self._connection = connection
        self._caller, self._caller_pid = caller, os.getppid()
        self._record = record
        self._store = store
        self._supervisor = supervisor
        self._processes = processes
        self._signals = Signals(signal.SIGTERM, signal.SIGTSTP, *_FOR_THE_CALLER)
        self._poller = select.poll()
        for descriptor in (connection.fileno(), caller, self._signals.fileno(), supervisor.pidfd):
            self._poller.register(descriptor, select.POLLIN)
        self._poller.register(supervisor.hint_pipe, 0)  # it hangs up when the last worker has gone
        self._released = array(channel.ID_TYPE)
        self._prune_at: float | None = None
        self._finishing = self._stopped = self._abandoned = False

    def run(self) -> None:
        """Returns when the caller no longer needs the store. It may still collect from a pool that has stopped."""
        while not (self._abandoned or (self._finishing and self._stopped)):
            timeout = None if self._prune_at is None else max(0.0, self._prune_at - time.monotonic()) * 1000
            readable = dict(self._poller.poll(timeout))
            if self._signals.fileno() in readable:
                self._handle_signals()
            if self._supervisor.pidfd in readable or self._supervisor.hint_pipe in readable:
                self._handle_stop()
            if self._connection.fileno() in readable:
                self._receive()
            if self._caller in readable:
                # A child that the caller has forked may still hold its end, and would never read it.
                self._connection.shutdown(socket.SHUT_RDWR)
                self._abandoned = True
            if self._prune_at is not None and time.monotonic() >= self._prune_at:
                self._prune()

    def _handle_signals(self) -> None:
        caught = self._signals.take()
        if signal.SIGTERM in caught:
            self._supervisor.shut_down(Shutdown.STOP)
        if signal.SIGTSTP in caught:
            self._suspend_with_caller()

    def _suspend_with_caller(self) -> None:
        """Keep the calls stopped for as long as the caller is. It may ignore Ctrl-Z, or be continued alone."""
        deadline = time.monotonic() + _TIME_TO_STOP
        while not is_suspended(self._caller_pid):
            if time.monotonic() > deadline or is_readable(self._caller, 0.01):
                return
        with self._processes.suspended(spared_pid=self._supervisor.pid):
            while is_suspended(self._caller_pid):
                is_readable(self._caller, _LOOK_AT_CALLER_EVERY)

    def _handle_stop(self) -> None:
        self._poller.unregister(self._supervisor.pidfd)
        self._poller.unregister(self._supervisor.hint_pipe)
        self._stopped = True
        if was_killed := is_readable(self._supervisor.pidfd, 0 if self._finishing else _TIME_TO_DIE):
            self._processes.kill()
        if not self._finishing:
            _send(self._connection, channel.FAILED, f"its supervisor was {'killed' if was_killed else 'stopped'}")

    def _receive(self) -> None:
        try:
            message = self._connection.recv(channel.LONGEST_MESSAGE)
        except ConnectionError:
            message = b""
        if message.startswith(channel.RELEASE):
            self._released.frombytes(message[1:])
            self._prune_at = self._prune_at or time.monotonic() + _PRUNE_AFTER
        elif message == channel.FINISH:
            self._finishing, self._prune_at = True, None
            self._supervisor.shut_down(Shutdown.FINISH)
        else:
            self._abandoned = True

    def _prune(self) -> None:
        """Delete some of the released tasks. On a full disk it is tried again later."""
        try:
            retention.discard(self._record.paths, self._store, sorted(self._released[:_TASKS_PER_TRANSACTION]))
        except (PtaskdError, OSError):
            self._prune_at = time.monotonic() + _PRUNE_AFTER
            return
        del self._released[:_TASKS_PER_TRANSACTION]
        self._prune_at = time.monotonic() + self._store.pruning.rest if self._released else None


def _send(connection: socket.socket, kind: bytes, text: str) -> None:
    with suppress(ConnectionError):
        connection.send(kind + os.fsencode(text)[: channel.LONGEST_BODY])


def _print_warning(warning: str) -> None:
    with suppress(OSError):
        os.write(2, os.fsencode(f"ptaskd: {warning}\n"))
