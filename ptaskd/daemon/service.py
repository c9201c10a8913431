"""The daemon's main loop: it steps the supervisor, and answers signals, commands and systemd in between."""

import os
import resource
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from ptaskd import __version__
from ptaskd.config.paths import Paths
from ptaskd.config.settings import Launch
from ptaskd.daemon.control_server import ControlServer
from ptaskd.daemon.handover import Handover
from ptaskd.daemon.host_registration import HostRegistration
from ptaskd.daemon.reload import RELOAD_REFUSED, Reloader
from ptaskd.daemon.systemd_notify import Notifier
from ptaskd.errors import PtaskdError, describe
from ptaskd.intake import Intake
from ptaskd.ipc import control
from ptaskd.ipc.log import ERROR, WARNING, Log
from ptaskd.ipc.slots import SUPERVISOR, Slots
from ptaskd.model.escaping import printable
from ptaskd.pool.late_imports import preload
from ptaskd.pool.pool import Pool
from ptaskd.pool.requirements import allow_descriptors
from ptaskd.pool.supervisor.loop import LOCK_TIMEOUT, Supervisor, earliest
from ptaskd.pool.supervisor.scheduler import Scheduler
from ptaskd.system import delegation
from ptaskd.system.descriptors import close_all
from ptaskd.system.files import remove
from ptaskd.system.flock import Flock

_PAUSE_WITHOUT_DESCRIPTORS = 0.1
_TRIAL_CHECK_INTERVAL = 1.0
_LONGEST_ERROR_IN_NOTE = 500


class Service:
    """The caller holds the supervisor's lock. It calls `start`, or `take_over` after a reload, and then `run`."""

    def __init__(
        self,
        paths: Paths,
        launch: Launch,
        foreground: bool,
        socket_activated: Sequence[int],
        handover: Handover | None = None,
    ) -> None:
        self._paths = paths = paths.pinned()
        self._launch = launch
        self._foreground = foreground
        self._socket_activated = socket_activated
        self._notifier = Notifier(foreground)
        self._slots = Slots(paths)
        self._settings = launch.settings(paths)
        self._log = Log(paths.log, foreground, self._settings.log_format)
        self._log.take_over_stderr()
        preload(self._settings)
        self._take_cgroups()
        self._intake = Intake(paths, self._settings, LOCK_TIMEOUT)
        self._supervisor = supervisor = Supervisor(Pool(paths, self._settings, self._log), self._slots, self._intake)
        if self._settings.schedules:
            supervisor.add_scheduler(Scheduler(supervisor.pool, supervisor.store))
        self._server = ControlServer(paths, supervisor.poller, handover.listener if handover else None)
        self._reloader = Reloader(supervisor, self._notifier, socket_activated, self._hand_over)
        self._registration = HostRegistration(supervisor.pool, self._slots)
        supervisor.file_repair.add(paths.control, self._server.listen_again)
        supervisor.file_repair.add(paths.launch, lambda: self._launch.save(paths))
        self._waiting_for_sync: list[socket.socket] = []
        self._published_note: dict[str, object] = {}

    def start(self) -> None:
        """Returns once the workers are ready. If they cannot start, it stops the pool again and raises."""
        self._register_host(is_start=True)
        try:
            self._open_fifos(inherited_slot=None)
            self._supervisor.start()
        except (PtaskdError, OSError) as error:
            self._log.write(f"the pool cannot start: {describe(error)}", ERROR)
            self._supervisor.stop(0)
            self.run()
            raise
        self._announce("started")

    def run(self) -> None:
        supervisor = self._supervisor
        while not supervisor.finished:
            retry_after = supervisor.perform(lambda: self._registration.complete(supervisor.store))
            readable = supervisor.step(earliest(retry_after, self._publish_status()))
            if supervisor.displaced:
                break
            self._pause_if_out_of_descriptors(readable)
            while supervisor.caught_up and self._waiting_for_sync:
                control.answer(self._waiting_for_sync.pop(), {})
            self._handle_signals(supervisor.take_signals())
            for connection, request in self._server.collect(readable):
                self._handle_request(connection, request)
            self._reloader.advance(readable)
        self._leave()

    # Starting and leaving

    def _take_cgroups(self) -> None:
        try:
            delegation.take_subtree()
        except OSError as error:
            self._log.write(f"the pool goes on without cgroups: {describe(error)}", WARNING)

    def _register_host(self, is_start: bool = False) -> None:
        allow_descriptors(self._settings.workers)
        self._registration.register(is_start)
        self._launch.save(self._paths)

    def _open_fifos(self, inherited_slot: int | None) -> None:
        """This holds the queue lock, so that an old worker cannot take itself for the last process of its pool."""
        lock = Flock(self._paths.queue_lock)
        with lock:
            ours_are_reading = inherited_slot is not None or bool(self._slots.readers())
            self._slots.take_when_free(SUPERVISOR, inherited_slot)
            self._slots.set_note(SUPERVISOR, {"wanted": self._supervisor.wanted})
            self._intake.open(self._socket_activated, ours_are_reading)
        lock.close()

    def _announce(self, verb: str) -> None:
        self._log.write(f"ptaskd {__version__} {verb} with {self._supervisor.wanted} workers, PID {os.getpid()}")
        self._publish_status()
        self._notifier.send("READY=1")

    def _leave(self) -> None:
        self._reloader.end_trial()
        self._server.close()
        if self._supervisor.displaced:  # the socket's path and the log are now another pool's
            self._supervisor.leave()
            return
        remove(self._paths.control)
        if SUPERVISOR in self._slots.held:
            self._supervisor.leave()
        self._log.write("the pool has stopped")

    # Signals and commands

    def _handle_signals(self, signals: set[int]) -> None:
        if signals & {signal.SIGTERM, signal.SIGINT}:
            self._stop(self._settings.grace)
        if signal.SIGHUP in signals:
            self._reloader.requested = True

    def _handle_request(self, connection: socket.socket, request: control.Message) -> None:
        if self._reloader.trial and request.get("do") in ("reload", "scale"):  # the trial has read the settings
            self._server.defer(connection, request)
            return
        self._supervisor.skip_next_sleep()
        match request:
            case {"do": "sync"}:
                self._waiting_for_sync.append(connection)
            case {"do": "reload"}:
                self._reloader.waiting.append(connection)
                self._reloader.requested = True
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
        self._publish_status()
        self._log.write(f"the pool is stopping; {how}")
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
        self._publish_status()
        return {}

    def _pause_if_out_of_descriptors(self, readable: list[int]) -> None:
        """A connection that cannot be accepted keeps the listener readable, and the loop would spin."""
        if self._server.fileno() in readable and self._server.is_out_of_descriptors():
            limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            self._supervisor.errors.report(
                f"commands must wait, since the supervisor has used up its {limit} open files (raise 'ulimit -n')"
            )
            time.sleep(_PAUSE_WITHOUT_DESCRIPTORS)

    # The two sides of a reload's exec

    def _hand_over(self, launch: Launch, notices: list[str]) -> None:
        self._supervisor.prepare_for_reload()
        if self._reloader.requested:  # the settings may have changed again since the trial read them
            self._supervisor.signals.caught.add(signal.SIGHUP)
        while self._waiting_for_sync:
            self._server.defer(self._waiting_for_sync.pop(), {"do": "sync"})
        Handover(
            launch=launch,
            fallback=self._launch,
            reply={"notices": notices},
            echo=self._foreground,
            slot=self._slots.held[SUPERVISOR],
            listener=self._server.fileno(),
            fifos=[descriptor for descriptor in self._intake.pipes if descriptor not in self._socket_activated],
            waiting=[connection.fileno() for connection in self._reloader.waiting],
            unanswered=self._server.unanswered(),
        ).execute(self._paths, self._socket_activated, self._supervisor.signals)

    def take_over(self, handover: Handover) -> None:
        """Start after a reload. If the new settings fail, this executes itself again with the old ones."""
        if handover.fallback is None:
            with suppress(PtaskdError, OSError):  # these are the old settings, which the store has already
                self._register_host()
            self._open_fifos(handover.slot)
        else:
            try:
                self._register_host()
                self._open_fifos(handover.slot)
            except (PtaskdError, OSError) as error:
                self._log.write(f"{RELOAD_REFUSED}: {describe(error)}", ERROR)
                rollback = handover._replace(launch=handover.fallback, fallback=None, reply=control.refusal(error))
                rollback.execute(self._paths, self._socket_activated, self._supervisor.signals)
        close_all(handover.fifos)
        try:
            self._supervisor.start()
        except (PtaskdError, OSError) as error:
            self._supervisor.errors.report(describe(error))
        self._announce("reloaded" if handover.fallback else "goes on")
        for descriptor in handover.waiting:
            control.answer(socket.socket(fileno=descriptor), handover.reply)
        self._server.adopt(handover.unanswered)
        self._supervisor.skip_next_sleep()

    # Status

    def _publish_status(self) -> float | None:
        """Keep the `status` command and systemd up to date. Returns the seconds until the loop must wake again."""
        supervisor, notifier = self._supervisor, self._notifier
        error = supervisor.errors.current
        note: dict[str, object] = {
            "wanted": supervisor.wanted,
            "stopping": supervisor.stopping,
            "draining": supervisor.stopping and supervisor.grace is None,
            "trouble": error[:_LONGEST_ERROR_IN_NOTE] if error else None,
            "over_max_disk": supervisor.over_max_disk,
            "systemd": notifier.active,
            "cgroup": delegation.subtree.controllers if delegation.subtree else None,
        }
        if note != self._published_note and SUPERVISOR in self._slots.held:
            self._slots.set_note(SUPERVISOR, note)
            self._published_note = note
        return earliest(
            notifier.feed_watchdog(),
            notifier.send_status(self._status_text, supervisor.stopping),
            _TRIAL_CHECK_INTERVAL if self._reloader.trial else None,
        )

    def _status_text(self) -> str:
        supervisor = self._supervisor
        text = supervisor.errors.current or ""
        if not text:
            with suppress(PtaskdError, OSError):
                text = ", ".join(f"{count} {state}" for state, count in supervisor.store.stats.counts().items())
        return f"{len(supervisor.workers.live)}/{supervisor.wanted} workers; {printable(text)}"
