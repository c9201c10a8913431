"""The units, and systemd's two protocols with the test in systemd's place."""

import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import zipfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
from harness import PTASKD, WAIT_LIMIT, kill, require

CHECKOUT = Path(__file__).parents[2]


class Systemd:
    """Runs a pool in the foreground, hears what it says, and lends it FIFOs."""

    def __init__(self, pool, cleanup, address="notify.sock"):
        self._pool, self._cleanup = pool, cleanup
        self._socket = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self._socket.bind(address.replace("@", "\0"))
        self._socket.settimeout(WAIT_LIMIT)
        self.address = address
        self.heard = []
        self.fifos = []

    def hold(self, name="queue.fifo", mode=0o600):
        os.mkfifo(path := self._pool / name)
        path.chmod(mode)
        self.fifos.append(name)
        return self._cleanup.enter_context(open(path, "r+b", buffering=0))

    def launch(self, *flags, **variables):
        lend = "".join(f" {number}<>{name}" for number, name in enumerate(self.fifos, 3))
        own = "LISTEN_PID=$$ WATCHDOG_PID=${WATCHDOG_PID:-$$} JOURNAL_STREAM=$(stat -Lc %d:%i /proc/$$/fd/2)"
        env = {"NOTIFY_SOCKET": self.address, "LISTEN_FDS": str(len(self.fifos)), "INVOCATION_ID": "0123", **variables}
        command = ["bash", "-c", f'{own} exec "$@"{lend}', "-", *PTASKD, "start", "--foreground", "-n", "2", *flags]
        with open(self._pool / "journal", "a") as journal:
            main = subprocess.Popen(command, env=self._pool.env | env, stdin=subprocess.DEVNULL, stderr=journal)
        self._cleanup.callback(main.wait, WAIT_LIMIT)
        self._cleanup.callback(main.terminate)
        return main

    def start(self, *flags, **variables):
        main = self.launch(*flags, **variables)
        self.expect("READY=1")
        return main

    def expect(self, beginning):
        """Read on until an assignment begins like this."""
        while True:
            message = self._socket.recv(4096).decode().split("\n")
            self.heard += message
            if any(each.startswith(beginning) for each in message):
                return message

    def is_silent(self):
        self._socket.setblocking(False)
        try:
            return not self._socket.recv(4096)
        except BlockingIOError:
            return True

    def journal(self):
        return (self._pool / "journal").read_text()


@contextmanager
def systemd_at(pool, address):
    with ExitStack() as cleanup:
        yield Systemd(pool, cleanup, address)


@pytest.fixture
def systemd(pool):
    with systemd_at(pool, "notify.sock") as made:
        yield made


@pytest.mark.parametrize("abstract", [False, True])
def test_notifications_from_start_to_sigterm(pool, abstract):
    with systemd_at(pool, f"@ptaskd-test-{pool.mark}" if abstract else "notify.sock") as systemd:
        main = systemd.start()
        assert len(psutil.Process(main.pid).children()) == 2
        main.terminate()
        systemd.expect("STOPPING=1")
        assert main.wait(WAIT_LIMIT) == 0


def test_status_text_follows_the_work(pool, systemd):
    systemd.start()
    pool.write("true", "true", "false")
    systemd.expect("STATUS=2/2 workers; 0 queued, 0 running, 2 succeeded, 1 failed, 0 cancelled")


def test_pool_that_cannot_start_is_never_ready(pool, systemd):
    pool.configure("wrokers = 1")
    assert systemd.launch().wait(WAIT_LIMIT) == 2
    assert systemd.is_silent()
    assert "wrokers" in systemd.journal()


def test_pool_that_detaches_leaves_its_callers_socket_alone(pool, systemd):
    pool.start(env={"NOTIFY_SOCKET": systemd.address})
    pool.run("restart")
    assert systemd.is_silent()


def test_watchdog_is_fed_while_idle_and_after_a_reload(pool, systemd):
    main = systemd.start(WATCHDOG_USEC="150000")
    for _ in range(3):
        systemd.expect("WATCHDOG=1")
    main.send_signal(signal.SIGHUP)
    assert int(systemd.expect("RELOADING=1")[1].removeprefix("MONOTONIC_USEC=")) > 0
    systemd.expect("READY=1")
    for _ in range(3):
        systemd.expect("WATCHDOG=1")


def test_watchdog_of_another_process_is_not_fed(systemd):
    systemd.start(WATCHDOG_USEC="30000", WATCHDOG_PID=str(os.getpid())).terminate()
    systemd.expect("STOPPING=1")
    assert "WATCHDOG=1" not in systemd.heard


def test_refused_reload_is_reported_to_systemd(pool, systemd):
    main = systemd.start()
    pool.finish("true")
    pool.configure("wrokers = 1")
    main.send_signal(signal.SIGHUP)
    systemd.expect("RELOADING=1")
    systemd.expect("READY=1")
    for line in ("<6>ptaskd ", "<7>task 1 attempt 1 starts", "<3>the reload is refused"):
        assert f"\n{line}" in f"\n{systemd.journal()}"


def test_drain_keeps_asking_for_time(pool, systemd, gate):
    main = systemd.start()
    pool.write(gate.command)
    gate.wait_until_reached()
    with pool.stopping("--drain"):
        systemd.expect("STOPPING=1")
        for _ in range(2):
            systemd.expect("EXTEND_TIMEOUT_USEC=30000000")
        gate.open()
    assert (main.wait(WAIT_LIMIT), pool.state(1)) == (0, "succeeded")


def test_restart_is_left_to_systemd(pool, systemd):
    main = systemd.start()
    assert "systemctl restart" in pool.run("restart", code=1).stderr
    assert pool.supervisor() == main.pid


def test_tasks_inherit_nothing_of_the_service(pool, systemd):
    systemd.hold()
    systemd.start(WATCHDOG_USEC="60000000", LISTEN_FDNAMES="queue")
    pool.run("reload")
    pool.finish("env", "ls /proc/$$/fd; true")
    private = ("NOTIFY_SOCKET", "LISTEN_", "WATCHDOG_", "INVOCATION_ID", "JOURNAL_STREAM")
    assert "PTASKD_TASK_ID=1" in pool.stdout(1)
    assert [line for line in pool.stdout(1).splitlines() if line.startswith(private)] == []
    assert pool.stdout(2).split() == ["0", "1", "2"]


def test_activated_fifo_is_read_whole_and_left_unchanged(pool, systemd):
    fifo = systemd.hold(mode=0o640)
    fifo.write(b"echo early\n")
    main = systemd.start()
    pool.run("reload")
    pool.finish("echo late")
    main.terminate()
    assert main.wait(WAIT_LIMIT) == 0
    assert [pool.stdout(task) for task in (1, 2)] == ["early\n", "late\n"]
    status = pool.fifo.stat()
    assert os.path.samestat(status, os.fstat(fifo.fileno()))
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o640, 1)


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_activated_fifo_keeps_its_bytes_while_no_pool_runs(pool, systemd, end):
    fifo = systemd.hold()
    main = systemd.start()
    fifo.write(b"echo one\necho t")
    assert len(pool.finish()) == 1
    if end == "kill":
        kill(main.pid, *pool.workers())
    else:
        main.terminate()
    main.wait(WAIT_LIMIT)
    fifo.write(b"wo\necho three\n")
    systemd.start()
    assert [pool.stdout(task.id) for task in pool.finish()] == ["one\n", "two\n", "three\n"]


def test_half_a_line_never_runs_once_systemd_has_made_a_new_fifo(pool, systemd):
    systemd.hold().write(b"touch ha")
    main = systemd.start()
    pool.finish()
    main.terminate()
    main.wait(WAIT_LIMIT)
    pool.fifo.unlink()
    systemd.fifos.clear()
    systemd.hold()
    systemd.start()
    assert [(task.state, task.reason) for task in pool.finish("true")] == [("failed", "rejected"), ("succeeded", None)]


def test_each_activated_fifo_feeds_its_queue(pool, systemd):
    pool.configure('[queues.words]\nhandler = "echo"')
    systemd.hold("words.fifo", 0o620).write(b"$x\n")
    systemd.hold().write(b"echo $PTASKD_ATTEMPT\n")
    systemd.start()
    assert {task.queue: pool.stdout(task.id) for task in pool.finish()} == {"words": "$x\n", "default": "1\n"}


@pytest.mark.parametrize(
    ("name", "mode", "reason"),
    [("stray.fifo", 0o600, "no queue's FIFO"), ("queue.fifo", 0o666, "anyone"), ("queue.fifo", 0o620, "handler")],
)
def test_unsafe_or_unknown_activated_fifo_is_refused(systemd, name, mode, reason):
    fifo = systemd.hold(name, mode)
    fifo.write(b"true\n")
    assert systemd.launch().wait(WAIT_LIMIT) == 2
    assert reason in systemd.journal()
    fifo.write(b"end\n")
    assert fifo.read(100) == b"true\nend\n"


def verify(scope, directory, *units):
    analyze = require(shutil.which("systemd-analyze"), "systemd")
    done = subprocess.run(
        [analyze, f"--{scope}", "verify", "--recursive-errors=no", "--man=no", *(directory / unit for unit in units)],
        env=os.environ | {"XDG_RUNTIME_DIR": str(directory)},
        capture_output=True,
        text=True,
    )
    return done.returncode, [line for line in done.stderr.splitlines() if "ptaskd" in line]


@pytest.mark.parametrize(("scope", "stem"), [("system", "ptaskd@"), ("user", "ptaskd")])
def test_systemd_accepts_the_units(pool, scope, stem):
    """The command is a link in a directory whose name systemd would misread unquoted."""
    (link := pool / "50% $b in/ptaskd").parent.mkdir()
    link.symlink_to(Path(sys.executable).with_name("ptaskd"))
    subprocess.run([link, "units", "--dir", "units", *["--user"] * (scope == "user")], check=True)
    names = [f"{stem}.service", f"{stem}.socket"]
    assert sorted(os.listdir(pool / "units")) == names
    assert verify(scope, pool / "units", *names) == (0, [])
    link.unlink()
    assert verify(scope, pool / "units", *names)[0] != 0


def test_units_overwrites_nothing_unasked(pool):
    env = {"XDG_CONFIG_HOME": str(pool / "config")}
    service, fifo = map(Path, pool.run("units", "--user", env=env).stdout.splitlines())
    assert service == pool / "config/systemd/user/ptaskd.service"
    assert stat.S_IMODE(service.stat().st_mode) == 0o644
    assert "up to date" in pool.run("units", "--user", env=env).stderr
    ours = service.read_text()
    service.write_text("mine")
    fifo.unlink()
    assert "--force" in pool.run("units", "--user", env=env, code=1).stderr
    assert (service.read_text(), fifo.exists()) == ("mine", False)
    pool.run("units", "--user", "--force", env=env)
    assert (service.read_text(), fifo.exists()) == (ours, True)


def test_wheel_has_the_units(pool):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", pool / "dist"], cwd=CHECKOUT)
    [wheel] = (pool / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(pool / "site")
    (pool / "site/ptaskd/systemd/system/ptaskd@.socket").write_text("from the wheel")
    pool.run("units", "--dir", "units", env={"PYTHONPATH": str(pool / "site")})
    assert (pool / "units/ptaskd@.socket").read_text() == "from the wheel"
    assert f"\nExecStart={sys.executable} -P -m ptaskd -C " in (pool / "units/ptaskd@.service").read_text()
