"""ptaskd as PID 1 of a PID namespace with a host name of its own, which is what a container makes it."""

import os
import signal
import subprocess
from contextlib import ExitStack

import psutil
import pytest
from harness import PTASKD, WAIT_LIMIT, until

UNSHARE = ["unshare", "--pid", "--fork", "--mount-proc", "--uts", "--kill-child"]
POOL = ("start", "--foreground", "-n", "1")
LEAVE_ORPHAN = "(setsid env -i /bin/sh -c 'echo $$ > orphan' &); until [ -s orphan ]; do sleep 0.01; done"


class Container:
    def __init__(self, pool, arguments, hostname):
        self._pool = pool
        script = f'echo {hostname} > /proc/sys/kernel/hostname && exec "$@"'
        command = [*UNSHARE, "sh", "-c", script, "sh", *PTASKD, *arguments]
        self._unshare = subprocess.Popen(command, cwd=pool.directory, env=pool.env, stderr=subprocess.PIPE, text=True)
        [self.first] = until(psutil.Process(self._unshare.pid).children)

    def run(self, *arguments):
        """A command inside, as `docker exec` runs it."""
        enter = ["nsenter", "--target", str(self.first.pid), "--pid", "--mount", "--uts", "--wd"]
        command = [*enter, *PTASKD, *arguments]
        return subprocess.run(command, env=self._pool.env, capture_output=True, text=True, timeout=WAIT_LIMIT)

    def wait(self):
        """The exit code and stderr of the first process."""
        _, said = self._unshare.communicate(timeout=WAIT_LIMIT)
        return self._unshare.returncode, said

    def close(self):
        self._unshare.kill()
        self.wait()


@pytest.fixture
def contain(pool):
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("it needs the right to make namespaces")
    with ExitStack() as containers:

        def start(*arguments, hostname="first"):
            containers.callback((container := Container(pool, arguments, hostname)).close)
            return container

        yield start


def until_well(pool):
    until(lambda: pool.client.health()["ok"], "the pool to be well")


@pytest.mark.parametrize("command", ["start", "run", "map"])
def test_orphans_are_reaped_and_term_ends_the_container(pool, contain, gate, command):
    (pool / "lines").write_text(f"{LEAVE_ORPHAN}; {gate.command}\n")
    container = contain(*{"start": POOL, "run": ("run", "lines"), "map": ("map", "sh {}", ":::", "lines")}[command])
    if command == "start":
        until_well(pool)
        pool.write("sh lines")
    gate.wait_until_reached()
    orphan = f"/proc/{container.first.pid}/root/proc/{int((pool / 'orphan').read_text())}"
    until(lambda: not os.path.exists(orphan), "the orphan to be reaped")
    container.first.terminate()
    assert container.wait()[0] == (0 if command == "start" else 128 + signal.SIGTERM)
    if command == "start":
        assert pool.state(1) == "queued"


def test_hup_reloads_and_a_probe_works_from_inside(pool, contain, gate):
    container = contain(*POOL)
    until_well(pool)
    pool.write(gate.command)
    gate.wait_until_reached()
    pool.configure("[queues.added]")
    container.first.send_signal(signal.SIGHUP)
    until((pool / "added.fifo").exists)
    until_well(pool)
    assert container.run("health").stdout == "OK\n"
    assert '"supervisor_pid": 1,' in container.run("status", "--json").stdout
    gate.open()
    pool.reach(1, "succeeded")
    assert len(gate.pids()) == 1


def test_restart_is_refused_since_stop_ends_the_container(pool, contain):
    container = contain(*POOL)
    until_well(pool)
    done = container.run("restart")
    assert (done.returncode, "restart the container" in done.stderr) == (1, True)
    assert pool.client.health()["ok"]
    container.run("stop")
    assert container.wait()[0] == 0


def test_a_container_with_another_name_takes_over_from_a_killed_one(pool, contain, gate):
    container = contain(*POOL)
    until_well(pool)
    pool.write(gate.command)
    gate.wait_until_reached()
    container.first.kill()
    container.wait()
    assert pool.client.health()["state"] == "down"
    gate.open()
    contain(*POOL, hostname="second")
    assert (pool.reach(1, "succeeded").host, len(gate.pids())) == ("second", 2)


def test_on_postgres_a_lease_waits_for_the_same_host_name(pool, contain, url):
    pool.configure(f'store = "{url}"\nhost = "fixed"')
    for _ in range(2):
        container = contain(*POOL)
        until_well(pool)
        container.first.kill()
        container.wait()
    code, said = contain(*POOL, hostname="second").wait()
    assert (code, "when its lease has ended" in said) == (2, True)
