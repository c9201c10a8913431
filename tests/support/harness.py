"""Real pools for tests: the installed command, real FIFOs, and waiting for conditions."""

import json
import os
import select
import shlex
import signal
import subprocess
import sys
import termios
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import ptaskd
from ptaskd.config.paths import Paths
from ptaskd.ipc import control

PTASKD = [sys.executable, "-m", "ptaskd"]
MARK = "PTASKD_TEST_MARK"
WAIT_LIMIT = 40
"""The seconds after which a test gives up waiting."""


def until(condition, what=None, seconds=WAIT_LIMIT):
    """Return the first true value of `condition`, or fail."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(0.01)
    return value


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def kill(*pids):
    """KILL processes that the test started, all at one moment, and wait until they are gone."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
    until(lambda: not any(map(is_alive, pids)), "killed processes to go")


class Pool:
    """A directory in which `ptaskd` runs. Every process that it starts carries a mark in its environment."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.directory.mkdir(exist_ok=True)
        self.fifo = self.directory / "queue.fifo"
        self.mark = os.urandom(8).hex()
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("PTASKD_")}
        self.env |= {MARK: self.mark, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def __truediv__(self, name):
        return self.directory / name

    @property
    def client(self):
        return ptaskd.Client(self.directory)

    def spawn(self, *arguments, **options):
        options = {"cwd": self.directory, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        options["env"] = self.env | options.get("env", {})
        return subprocess.Popen(
            [*PTASKD, *(each if isinstance(each, bytes) else str(each) for each in arguments)], **options
        )

    def run(self, *arguments, code=0, input=None, text=True, **options):
        """Run a command to its end. It must exit with `code`, unless that is None, and with no traceback."""
        stdin = subprocess.DEVNULL if input is None else subprocess.PIPE
        with self.spawn(*arguments, **{"stdin": stdin} | options) as process:
            try:
                out, err = process.communicate(input if input is None else os.fsencode(input), timeout=2 * WAIT_LIMIT)
            finally:
                process.kill()
        assert b"Traceback" not in (err or b"") or arguments[0] in ("logs", "run"), err.decode(errors="replace")
        assert code in (None, process.returncode), (process.returncode, out, err)
        streams = [os.fsdecode(each) if text and each is not None else each for each in (out, err)]
        return subprocess.CompletedProcess(arguments, process.returncode, *streams)

    def shell(self, script, code=0):
        done = subprocess.run(
            ["bash", "-c", script], cwd=self.directory, env=self.env, capture_output=True, timeout=2 * WAIT_LIMIT
        )
        assert done.returncode == code, done
        return os.fsdecode(done.stdout)

    def configure(self, settings):
        (self / "ptaskd.toml").write_text(settings)

    def start(self, *flags, workers=2, **options):
        return self.run("start", *(["-n", workers] if workers else []), *flags, **options)

    def write(self, *lines, fifo="queue.fifo"):
        with open(self / fifo, "ab") as writer:
            writer.write(b"".join(os.fsencode(line) + b"\n" for line in lines))

    def finish(self, *lines):
        """Write lines, wait until nothing is open, and return all tasks."""
        if lines:
            self.write(*lines)
        self.client.wait(timeout=WAIT_LIMIT)
        return self.client.list()

    def submit(self, *arguments, **options):
        return int(self.run("submit", *arguments, **options).stdout)

    def state(self, task):
        with suppress(ptaskd.NoSuchTask):
            return self.client.show(task).state
        return None

    def reach(self, task, state):
        until(lambda: self.state(task) == state, f"task {task} to be {state}")
        return self.client.show(task)

    def stdout(self, task):
        return os.fsdecode(self.client.logs(task).stdout)

    def status(self):
        return json.loads(self.run("status", "--json", code=None).stdout)

    def workers(self):
        return [worker["pid"] for worker in self.status()["workers"]]

    def supervisor(self):
        return self.status()["supervisor_pid"]

    def log(self):
        return (self / ".ptaskd/ptaskd.log").read_text()

    @contextmanager
    def stopping(self, *flags):
        """Run `ptaskd stop` during the block, and check after the block that it succeeds."""
        with self.spawn("stop", *flags) as stop:
            until(lambda: "is stopping" in self.log().rpartition(" started with ")[2])
            yield
            assert stop.wait(WAIT_LIMIT) == 0

    def processes(self):
        """Every test calls this several times, so it does not have psutil parse each environment on the machine."""
        found, entry = [], f"{MARK}={self.mark}".encode()
        for pid in sorted({*psutil.pids()} - {os.getpid()}):
            with suppress(psutil.Error, OSError), open(f"/proc/{pid}/environ", "rb", buffering=0) as environment:
                if entry in environment.read():
                    found.append(psutil.Process(pid))
        return found

    def close(self):
        """Stop the pool, and fail if any process of it is left."""
        try:
            if self.processes() and (self / ".ptaskd").is_dir() and not self._stop_through_socket():
                self.run("stop", "--grace", "0", code=None)
            with suppress(AssertionError):
                until(lambda: not self.processes())
        finally:
            left = self.processes()
            names = [process.cmdline() for process in left]
            kill(*(process.pid for process in left))
        assert not names, f"processes were left behind: {names}"

    def _stop_through_socket(self):
        """Ask the supervisor to stop, which saves starting a Python. Return whether that ended every process."""
        try:
            control.ask(Paths(self.directory), {"do": "stop", "grace": 0}, 1)
            return until(lambda: not self.processes(), seconds=1)
        except (ptaskd.PtaskdError, OSError, AssertionError):
            return False


class Gate:
    """Tasks that run `command` block until the gate opens. After that they pass at once."""

    def __init__(self, directory):
        self._fifo, self._arrivals, self._opened = (Path(directory) / name for name in ("fifo", "arrivals", "open"))
        self._fifo.parent.mkdir()
        os.mkfifo(self._fifo)
        self._arrivals.touch()
        self._holder = os.open(self._fifo, os.O_RDWR)
        fifo, arrivals, opened = (shlex.quote(str(each)) for each in (self._fifo, self._arrivals, self._opened))
        self.command = f"{{ echo $$ >> {arrivals}; [ -e {opened} ] || read -r _ <> {fifo}; }}"

    def pids(self):
        """The shell of each attempt that has reached the gate, in order."""
        return [int(line) for line in self._arrivals.read_text().split()]

    def wait_until_reached(self, times=1):
        until(lambda: len(self.pids()) >= times, f"{times} at the gate")
        return self.pids()

    def let_through(self, count=1):
        os.write(self._holder, b"\n" * count)

    def open(self):
        self._opened.touch()
        if select.select([], [self._holder], [], 0)[1]:
            self.let_through(1024)

    def close(self):
        os.close(self._holder)


def on_terminal(pool, *arguments, env=None, once_drawn=lambda: None):
    """Return what a command writes to a terminal of 80 columns."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    drawn = b""
    with pool.spawn(*arguments, stdout=theirs, stderr=theirs, env={"TERM": "xterm", "NO_COLOR": ""} | (env or {})):
        os.close(theirs)
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while block := terminal.read(1 << 16):
                drawn += block
                once_drawn()
    return drawn.decode().replace("\r\n", "\n")


def require(found, what):
    """Skip the test if `what` was not found, or fail it if PTASKD_TEST_REQUIRE_ALL is set."""
    if not found:
        (pytest.fail if os.environ.get("PTASKD_TEST_REQUIRE_ALL") else pytest.skip)(f"{what} is not installed")
    return found
