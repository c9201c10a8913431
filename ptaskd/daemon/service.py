"""The daemon's main process: a supervisor that also answers signals, commands and systemd."""

import os
import resource
import select
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from ptaskd import __version__
from ptaskd.config.paths import Paths
from ptaskd.config.settings import Launch
from ptaskd.daemon.control_server import Requests
from ptaskd.daemon.reload import Handover, Trial
from ptaskd.daemon.systemd_notify import Notifier
from ptaskd.errors import PtaskdError, StoreBusy, describe
from ptaskd.intake import Intake
from ptaskd.ipc import control
from ptaskd.ipc.log import ERROR, INFO, Log
from ptaskd.ipc.slots import SUPERVISOR, Slots
from ptaskd.model.task import printable
from ptaskd.pool.context import Pool
from ptaskd.pool.preload import preload
from ptaskd.pool.supervisor.loop import LOCK_TIMEOUT, Supervisor
from ptaskd.pool.worker.boot import allow_descriptors
from ptaskd.store import Store
from ptaskd.system.files import remove
from ptaskd.system.flock import Flock

_REFUSED = "the reload is refused, and the old settings stay"
_RETRY_AFTER = 0.5
_PAUSE_WITHOUT_DESCRIPTORS = 0.1


class Service:
    """Whoever makes one holds the supervisor's lock. With a `handover` it goes on after a reload."""

    def __init__(
        self,
        paths: Paths,
        launch: Launch,
        echo: bool,
        socket_activated: Sequence[int],
        handover: Handover | None = None,
    ) -> None:
        self._paths = paths = paths.pinned()
        self._launch = launch
        self._echo = echo
        self._socket_activated = socket_activated
        self._handover = handover
        self._notifier = Notifier(foreground=echo)
        self._log = Log(paths.log, echo)
        self._slots = Slots(paths)
        self._settings = launch.settings(paths)
        preload(self._settings)
        self._intake = Intake(paths, self._settings, LOCK_TIMEOUT)
        self._supervisor = Supervisor(Pool(paths, self._settings, self._log), self._slots, self._intake)
        self._requests = Requests(paths, self._supervisor.poller, handover and handover.listener)
        self._supervisor.repairs.keep(paths.control, self._requests.listen_again)
        self._supervisor.repairs.keep(paths.launch, lambda: self._launch.save(paths))
        self._syncing: list[socket.socket] = []
        self._reloaders: list[socket.socket] = []
        self._reload_wanted = False
        self._trial: Trial | None = None
        self._published: object = None
        self._inherited: dict[int, int] = {}
        """The PIDs of the workers that an earlier supervisor forked, by slot. They may run older code."""
        self._on_record = False
        """Whether the store knows that all of this pool runs this code."""

    def start(self) -> None:
        """Returns once the workers are ready. If they cannot be, it stops the pool again and raises."""
        self._inherited = self._slots.workers()
        self._register_host()
        try:
            self._open_fifos()
            self._supervisor.start()
        except (PtaskdError, OSError) as error:
            self._log.write(f"the pool cannot start: {describe(error)}", ERROR)
            self._supervisor.stop(0)
            self.run()
            raise
        self._announce("started")

    def take_over(self, handover: Handover) -> None:
        """As `start`, after a reload. Whatever fails, the pool carries on, if need be with the old settings."""
        self._inherited = self._slots.workers()
        try:
            with suppress(*() if handover.fallback else (PtaskdError, OSError)):  # the old ones are on record
                self._register_host()
            self._open_fifos()
        except (PtaskdError, OSError) as error:
            if handover.fallback is None:
                raise
            self._log.write(f"{_REFUSED}: {describe(error)}", ERROR)
            retreat = handover._replace(launch=handover.fallback, fallback=None, reply=control.refusal(error))
            retreat.execute(self._paths, self._socket_activated, self._supervisor.signals)
        for descriptor in handover.fifos:
            os.close(descriptor)
        try:
            self._supervisor.start()
        except (PtaskdError, OSError) as error:
            self._supervisor.trouble.report(describe(error))
        self._announce("reloaded" if handover.fallback else "goes on")
        for descriptor in handover.waiting:
            control.answer(socket.socket(fileno=descriptor), handover.reply)
        self._requests.adopt(handover.unanswered)
        self._supervisor.hurry()

    def run(self) -> None:
        supervisor = self._supervisor
        while not supervisor.finished:
            waits = (self._record_code(), self._publish())
            readable = supervisor.step(min((wait for wait in waits if wait), default=None))
            self._pause_if_out_of_descriptors(readable)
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

    def _register_host(self) -> None:
        allow_descriptors(self._settings.workers)
        with Store(self._paths, self._settings, create=False) as store:
            store.join(inherits_workers=bool(self._inherited))
        self._launch.save(self._paths)
        self._on_record = not self._inherited

    def _record_code(self) -> float | None:
        """Tell the store once the inherited workers have gone. Returns the seconds until the next try."""
        if self._on_record:
            return None
        try:
            if all(self._slots.holder(index) != pid for index, pid in self._inherited.items()):
                self._supervisor.store.migrations.record_new_workers()
                self._on_record = True
        except StoreBusy:
            return _RETRY_AFTER
        except (PtaskdError, OSError) as error:
            self._supervisor.trouble.report(describe(error))
            return _RETRY_AFTER
        return None

    def _pause_if_out_of_descriptors(self, readable: list[int]) -> None:
        """A connection that cannot be accepted keeps the listener readable, and the loop would spin."""
        if self._requests.fileno() not in readable:
            return
        try:
            os.close(os.dup(self._requests.fileno()))
        except OSError:
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            self._supervisor.trouble.report(
                f"commands must wait, since the supervisor has used up its {limit} open files (raise 'ulimit -n')"
            )
            time.sleep(_PAUSE_WITHOUT_DESCRIPTORS)

    def _announce(self, verb: str) -> None:
        self._log.write(f"ptaskd {__version__} {verb} with {self._supervisor.wanted} workers, PID {os.getpid()}")
        self._publish()
        self._notifier.send("READY=1")

    def _open_fifos(self) -> None:
        """Under the queue lock, so that an old worker cannot take itself for the last of its pool."""
        lock = Flock(self._paths.queue_lock)
        with lock:
            ours_are_reading = bool(self._handover or self._slots.readers())
            while not self._slots.take(SUPERVISOR, self._handover and self._handover.slot):
                time.sleep(0.01)  # a child that the last supervisor had just forked is about to let go
            self._slots.set_note(SUPERVISOR, {"wanted": self._supervisor.wanted})
            self._intake.open(self._socket_activated, ours_are_reading)
        lock.close()

    def _heed(self, signals: set[int]) -> None:
        if signals & {signal.SIGTERM, signal.SIGINT}:
            self._stop(self._settings.grace)
        self._reload_wanted |= signal.SIGHUP in signals

    def _serve(self, connection: socket.socket, request: control.Message) -> None:
        if self._trial and request.get("do") in ("reload", "scale"):  # the trial has read the settings already
            self._requests.put_off(connection, request)
            return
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
        self._supervisor.stop(grace)
        self._publish()
        self._log.write(f"the pool is stopping; {how}", INFO)
        self._notifier.send("STOPPING=1")

    def _scale(self, workers: int) -> control.Message:
        try:
            allow_descriptors(workers)
            self._launch._replace(scale=workers).save(self._paths)
        except (PtaskdError, OSError) as error:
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
        try:
            if self._supervisor.stopping and (self._trial or self._reload_wanted):
                self._reload_wanted = False
                raise PtaskdError("the pool is stopping")
            if self._trial is None and self._reload_wanted:
                self._reload_wanted = False
                self._notifier.reloading()
                self._trial = Trial(self._paths, self._socket_activated)
                self._supervisor.poller.register(self._trial, select.EPOLLIN)
            elif self._trial and (self._trial.fileno() in readable or self._trial.overdue()):
                self._hand_over(*self._trial.verdict())
        except (PtaskdError, OSError) as error:
            self._refuse_reload(error)

    def _refuse_reload(self, error: Exception) -> None:
        if self._trial:
            self._supervisor.poller.unregister(self._trial)
            self._trial.close()
            self._trial = None
        self._log.write(f"{_REFUSED}: {describe(error)}", ERROR)
        if not self._supervisor.stopping:
            self._notifier.send("READY=1")
        while self._reloaders:
            control.answer(self._reloaders.pop(), control.refusal(error))
        self._supervisor.hurry()

    def _hand_over(self, launch: Launch, notices: list[str]) -> None:
        self._supervisor.retire()
        if self._reload_wanted:  # the settings may have changed again since the trial read them
            self._supervisor.signals.caught.add(signal.SIGHUP)
        while self._syncing:
            self._requests.put_off(self._syncing.pop(), {"do": "sync"})
        Handover(
            launch=launch,
            fallback=self._launch,
            reply={"notices": notices},
            echo=self._echo,
            slot=self._slots.held[SUPERVISOR],
            listener=self._requests.fileno(),
            fifos=[descriptor for descriptor in self._intake.pipes if descriptor not in self._socket_activated],
            waiting=[connection.fileno() for connection in self._reloaders],
            unanswered=self._requests.unanswered(),
        ).execute(self._paths, self._socket_activated, self._supervisor.signals)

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
        waits = [notifier.feed_watchdog(), self._trial and 1.0, notifier.report(self._summary, supervisor.stopping)]
        return min((wait for wait in waits if wait), default=None)

    def _summary(self) -> str:
        supervisor = self._supervisor
        text = supervisor.trouble.current
        with suppress(PtaskdError, OSError):
            text = text or ", ".join(f"{count} {state}" for state, count in supervisor.store.stats.counts().items())
        return f"{len(supervisor.workers.live)}/{supervisor.wanted} workers; {printable(text or '')}"
