"""The daemon's main process: a supervisor that also answers signals, commands and systemd."""

import os
import select
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from ptaskd import __version__, control
from ptaskd.config import Launch
from ptaskd.daemon.notify import Notifier
from ptaskd.daemon.reloading import Handover, Trial
from ptaskd.daemon.requests import Requests
from ptaskd.errors import PtaskdError, describe
from ptaskd.flock import Flock
from ptaskd.intake import Intake
from ptaskd.paths import Paths, remove
from ptaskd.pool.context import Pool
from ptaskd.pool.log import ERROR, INFO, Log
from ptaskd.pool.supervisor import PATIENCE, Supervisor
from ptaskd.process import machine_id
from ptaskd.slots import SUPERVISOR, Slots
from ptaskd.store import Store
from ptaskd.task import State, printable

_STATUS_INTERVAL = 1.0


class Service:
    """Whoever makes one holds the supervisor's lock. With a `handover` it goes on after a reload."""

    def __init__(
        self, paths: Paths, launch: Launch, echo: bool, lent: Sequence[int], handover: Handover | None = None
    ) -> None:
        self._paths = paths
        self._launch = launch
        self._echo = echo
        self._lent = lent
        self._handover = handover
        self._notifier = Notifier()
        self._log = Log(paths.log, echo)
        self._slots = Slots(paths)
        self._settings = launch.settings(paths)
        self._intake = Intake(paths, self._settings, PATIENCE)
        self._supervisor = Supervisor(Pool(paths, self._settings, self._log), self._slots, self._intake)
        self._requests = Requests(paths, self._supervisor.poller, handover and handover.listener)
        self._syncing: list[socket.socket] = []
        self._reloaders: list[socket.socket] = []
        self._reload_wanted = False
        self._trial: Trial | None = None
        self._published: object = None
        self._status_at = 0.0

    def start(self) -> None:
        """Returns once the workers are ready. If they cannot be, it stops the pool again and raises."""
        with Store(self._paths, self._settings) as store:
            store.hosts.join(printable(f"{machine_id()}:{self._paths.directory}"), self._settings)
        self._launch.save(self._paths)
        try:
            self._open_fifos()
            self._supervisor.start()
        except (PtaskdError, OSError) as error:
            if self._handover is None:
                self._log.write(f"the pool cannot start: {describe(error)}", ERROR)
                self._supervisor.stop(0)
                self.run()
                raise
            self._supervisor.trouble.report(describe(error))
        verb = "reloaded" if self._handover else "started"
        self._log.write(f"ptaskd {__version__} {verb} with {self._supervisor.wanted} workers, PID {os.getpid()}")
        self._publish()
        self._notifier.send("READY=1")

    def run(self) -> None:
        supervisor = self._supervisor
        while not supervisor.finished:
            readable = supervisor.step(self._publish())
            self._answer_those_who_waited()
            self._heed(supervisor.signals.take())
            for connection, request in self._requests.collect(readable):
                self._serve(connection, request)
            self._go_on_reloading(readable)
        self._requests.close()
        remove(self._paths.control)
        if SUPERVISOR in self._slots.held:
            supervisor.leave()
        self._log.write("the pool has stopped")

    def _open_fifos(self) -> None:
        """Under the queue lock, so that an old worker cannot take itself for the last of its pool."""
        lock = Flock(self._paths.queue_lock)
        with lock:
            ours_are_reading = bool(self._handover or self._slots.workers())
            while not self._slots.take(SUPERVISOR, self._handover and self._handover.slot):
                time.sleep(0.01)  # a child that the last supervisor had just forked is about to let go
            self._slots.set_note(SUPERVISOR, {"wanted": self._supervisor.wanted})
            self._intake.open(self._lent, ours_are_reading)
        lock.close()
        for descriptor in self._handover.fifos if self._handover else ():
            os.close(descriptor)

    def _heed(self, signals: set[int]) -> None:
        if signals & {signal.SIGTERM, signal.SIGINT}:
            self._stop(self._settings.grace)
        self._reload_wanted |= signal.SIGHUP in signals

    def _serve(self, connection: socket.socket, request: control.Message) -> None:
        self._supervisor.hurry()
        match request:
            case {"do": "sync"}:
                self._syncing.append(connection)
            case {"do": "reload"}:
                self._reloaders.append(connection)
                self._reload_wanted = True
            case {"do": "stop", "grace": grace}:
                self._stop(grace)
                control.answer(connection, {})
            case {"do": "scale", "workers": int(workers)}:
                control.answer(connection, self._scale(workers))
            case _:
                control.answer(connection, control.refusal(PtaskdError("the pool runs older code; restart it")))

    def _stop(self, grace: float | None) -> None:
        how = "running tasks may finish" if grace is None else f"running tasks have {grace:g}s"
        self._log.write(f"the pool is stopping; {how}", INFO)
        self._notifier.send("STOPPING=1")
        self._supervisor.stop(grace)
        self._publish()

    def _scale(self, workers: int) -> control.Message:
        try:
            self._launch._replace(scale=workers).save(self._paths)
        except OSError as error:
            return control.refusal(error)
        self._launch = self._launch._replace(scale=workers)
        self._supervisor.wanted = workers
        self._log.write(f"the pool is scaled to {workers} workers")
        self._supervisor.step()
        self._publish()
        return {}

    def _answer_those_who_waited(self) -> None:
        while self._supervisor.caught_up and self._syncing:
            control.answer(self._syncing.pop(), {})

    def _go_on_reloading(self, readable: list[int]) -> None:
        """The new code tries the new settings in a child, while this pool works on."""
        supervisor = self._supervisor
        try:
            if self._reload_wanted and supervisor.stopping:
                raise PtaskdError("the pool is stopping")
            if self._reload_wanted and self._trial is None:
                self._reload_wanted = False
                self._notifier.reloading()
                self._trial = Trial(self._paths, self._lent)
                supervisor.poller.register(self._trial, select.EPOLLIN)
            elif self._trial and (self._trial.fileno() in readable or self._trial.overdue()):
                trial, self._trial = self._trial, None
                supervisor.poller.unregister(trial)
                self._hand_over(*trial.verdict())
        except (PtaskdError, OSError) as error:
            self._reload_wanted = False
            self._log.write(f"the reload is refused, and the old settings stay: {describe(error)}", ERROR)
            if not supervisor.stopping:
                self._notifier.send("READY=1")
            while self._reloaders:
                control.answer(self._reloaders.pop(), control.refusal(error))

    def _hand_over(self, launch: Launch, notices: list[str]) -> None:
        if self._supervisor.stopping:
            raise PtaskdError("the pool is stopping")
        if self._reload_wanted:  # the settings may have changed again since the trial read them
            return
        self._supervisor.retire()
        fifos = [descriptor for descriptor in self._intake.pipes if descriptor not in self._lent]
        waiting = [connection.fileno() for connection in self._reloaders]
        slot, listener = self._slots.held[SUPERVISOR], self._requests.fileno()
        handover = Handover(launch, notices, self._echo, slot, listener, fifos, waiting)
        handover.execute(self._paths, self._lent, self._supervisor.signals)

    def _publish(self) -> float | None:
        """Keep `status` and systemd up to date. Returns the seconds until that is next due."""
        supervisor, notifier = self._supervisor, self._notifier
        note = {
            "wanted": supervisor.wanted,
            "stopping": supervisor.stopping,
            "draining": supervisor.stopping and supervisor.grace is None,
            "trouble": supervisor.trouble.current and supervisor.trouble.current[:500],
            "systemd": notifier.active,
        }
        if note != self._published and SUPERVISOR in self._slots.held:
            self._slots.set_note(SUPERVISOR, note)
            self._published = note
        waits = [notifier.feed_watchdog(), self._trial and 1.0, notifier.active and self._send_status()]
        return min((wait for wait in waits if wait), default=None)

    def _send_status(self) -> float | None:
        supervisor = self._supervisor
        if (left := self._status_at - time.monotonic()) > 0:
            return left
        text = supervisor.trouble.current
        with suppress(PtaskdError, OSError):
            counts = supervisor.store.figures.counts()
            text = text or ", ".join(f"{counts[state]} {state}" for state in State)
        workers = f"{len(supervisor.crew.live)}/{supervisor.wanted} workers"
        self._notifier.send(f"STATUS={workers}; {printable(text or '')}")
        if supervisor.stopping:
            self._notifier.send(f"EXTEND_TIMEOUT_USEC={30_000_000}")
        self._status_at = time.monotonic() + _STATUS_INTERVAL
        return _STATUS_INTERVAL if supervisor.stopping else None
