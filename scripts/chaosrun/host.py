"""One pool, handled as a user would: by its command, and by signals to its processes."""

import fcntl
import os
import signal
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil

from chaosrun.probes import MARK
from ptaskd.config.paths import Paths
from ptaskd.ipc.slots import SUPERVISOR, Slots
from ptaskd.system.process import Process

WAIT_LIMIT = 120

T = TypeVar("T")


class Stuck(Exception):
    """A pool did not do what it should have, so the run cannot go on."""

    violation = "stuck"


class Stranded(Stuck):
    """Tasks stay queued while every worker is idle, as they would if a reservation were never released."""

    violation = "stranded"


def until(condition: Callable[[], T | None], what: str, progress: Callable[[], object] = lambda: None) -> T:
    """Patience begins anew whenever `progress` changes, so a slow machine is not taken for a stuck pool."""
    seen, since = progress(), time.monotonic()
    while not (value := condition()):
        if (now := progress()) != seen:
            seen, since = now, time.monotonic()
        if time.monotonic() > since + WAIT_LIMIT:
            raise Stuck(f"gave up waiting for {what}")
        time.sleep(0.01)
    return value


def kill(victims: Iterable[Process]) -> None:
    """All at one moment: none gets to react to the death of another."""
    victims = list(victims)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for victim in victims:
            victim.send(number)
    until(lambda: not any(victim.is_alive() for victim in victims), "killed processes to go")


def marked(mark: str) -> list[Process]:
    """The processes that this run has started, however indirectly, with a mark that begins so."""
    found = []
    for each in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if (process := Process.find(each.pid)) and each.environ().get(MARK, "").startswith(mark):
                found.append(process)
    return [process for process in found if process.pid != os.getpid()]


class Host:
    def __init__(self, directory: Path, settings: str, environment: dict[str, str]) -> None:
        directory.mkdir()
        self.directory = directory
        self.settings = directory / "ptaskd.toml"
        self.settings.write_text(settings)
        self.pens: list[threading.Lock] = []
        """Each writer holds one of these while it writes."""
        self._environment = environment | {MARK: f"{directory}/"}
        self._slots = Slots(Paths(directory))

    def spawn(self, *arguments: object) -> subprocess.Popen[str]:
        command = [sys.executable, "-m", "ptaskd", *map(str, arguments)]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=self.directory, env=self._environment, text=True, **streams)

    def finish(self, command: subprocess.Popen[str]) -> None:
        """Wait for a command, which must succeed."""
        try:
            complaint = command.communicate(timeout=WAIT_LIMIT)[1].strip()
        except subprocess.TimeoutExpired:
            command.kill()
            complaint = f"it hung; {command.communicate()[1]}"
        if command.returncode:
            raise Stuck(f"'ptaskd {command.args[3]}' failed on {self.directory.name}: {complaint}")

    def run(self, *arguments: object) -> None:
        self.finish(self.spawn(*arguments))

    def supervisor(self) -> Process:
        return until(lambda: Process.find(self._slots.holder(SUPERVISOR) or 0), "a supervisor")

    def workers(self) -> list[Process]:
        return [process for pid in self._slots.workers().values() if (process := Process.find(pid))]

    def staying_workers(self) -> list[Process]:
        """The supervisor's own workers that have no order to leave."""
        pids = [pid for index, pid in self._slots.workers().items() if not self._slots.order(index)]
        supervisor = self.supervisor().pid
        return [process for pid in pids if (process := Process.find(pid)) and process.parent == supervisor]

    def processes(self) -> list[Process]:
        return marked(self._environment[MARK])

    @contextmanager
    def nothing_in_the_pipes(self) -> Iterator[None]:
        """For faults that leave no process alive: bytes still in a pipe are the one loss that they may cause."""
        with ExitStack() as pens:
            for pen in self.pens:
                if not pen.acquire(timeout=WAIT_LIMIT):
                    raise Stuck("a writer is held up by a running pool")
                pens.callback(pen.release)
            fifos = [path for path in (self.directory / ".ptaskd/fifos").iterdir() if path.is_fifo()]
            until(lambda: not any(map(_holds_bytes, fifos)), "the FIFOs to be emptied")
            yield


def _holds_bytes(fifo: Path) -> bool:
    descriptor = os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
    try:
        return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    finally:
        os.close(descriptor)
