"""Commands that reach a pool's directory from another PID namespace, or from another machine."""

import json
import os
import subprocess
import uuid

import pytest
from harness import WAIT_LIMIT, is_alive, kill, until

from ptaskd.config.paths import Paths
from ptaskd.errors import PtaskdError
from ptaskd.ipc import machine
from ptaskd.ipc.slots import Slots
from ptaskd.system import mounts

CONTAINER = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]


@pytest.fixture(autouse=True)
def namespaces():
    if subprocess.run([*CONTAINER, "--uts", "true"], capture_output=True).returncode:
        pytest.skip("it needs the right to make namespaces")


def run(pool, wrapper, script):
    return subprocess.run(
        [*wrapper, "bash", "-c", script], cwd=pool.directory, env=pool.env, capture_output=True, text=True, timeout=60
    )


def on_machine(pool, name, script):
    """Run under another host name and another boot id, as a second client of a file server would."""
    (boot := pool / f"../boot-{uuid.uuid4()}").write_text(f"{uuid.uuid4()}\n")
    become = f"echo {name} > /proc/sys/kernel/hostname && mount --bind {boot} /proc/sys/kernel/random/boot_id"
    return run(pool, ["unshare", "--uts", "--mount"], f"{become} && {script}")


@pytest.fixture
def shell(pool, gate):
    """The PID of the one task of a started pool."""
    pool.start(workers=1)
    pool.write(gate.command)
    return gate.wait_until_reached()[0]


def test_stop_from_a_container_stops_the_pool(pool, shell):
    done = run(pool, CONTAINER, "ptaskd stop")
    assert (done.returncode, done.stderr) == (0, "ptaskd: stopped\n")
    assert (is_alive(shell), pool.supervisor(), pool.state(1)) == (False, None, "queued")


def test_other_commands_from_a_container_do_no_harm(pool, shell):
    supervisor = pool.supervisor()
    assert "already started" in run(pool, CONTAINER, "ptaskd start").stderr
    assert "restart it there" in run(pool, CONTAINER, "ptaskd restart").stderr
    assert is_alive(shell)
    assert run(pool, CONTAINER, "ptaskd cancel 1 && ptaskd submit --wait 'echo ran'").stdout.endswith("ran\n")
    assert (is_alive(shell), pool.state(1), pool.supervisor()) == (False, "cancelled", supervisor)


def test_stop_from_a_container_fails_if_it_cannot_reach_the_workers(pool, shell):
    kill(pool.supervisor())
    done = run(pool, CONTAINER, "ptaskd stop")
    assert (done.returncode, "run 'ptaskd stop' there" in done.stderr) == (1, True)
    assert (is_alive(shell), pool.state(1)) == (True, "running")


@pytest.mark.parametrize("command", ["start", "stop"])
def test_a_container_does_not_recover_a_task_that_may_still_run_outside(pool, shell, command):
    if machine.pid_namespace() != machine.INITIAL_PID_NAMESPACE:
        pytest.skip("it needs to run outside any container")
    kill(pool.supervisor(), *pool.workers())
    done = run(pool, CONTAINER, f"ptaskd {command}")
    assert (done.returncode, "died outside this container" in done.stderr) == (1, True)
    assert (is_alive(shell), pool.state(1)) == (True, "running")


def test_a_new_container_recovers_the_tasks_of_one_that_has_ended(pool):
    (pool / "line").write_text("[ -e ran ] || { touch ran; sleep 600; }\n")
    first = "ptaskd start -n 1 && cat line >> queue.fifo && until [ -e ran ]; do sleep 0.01; done"
    assert run(pool, CONTAINER, first).returncode == 0
    assert run(pool, CONTAINER, "ptaskd start -n 1 && ptaskd wait 1 && ptaskd stop").returncode == 0
    assert pool.client.show(1).attempts == 2


def test_stop_from_outside_ends_the_task_that_a_dead_pool_left_in_a_container(pool, gate):
    script = "ptaskd start -n 1 && : > started && read -r _"
    with subprocess.Popen([*CONTAINER, "bash", "-c", script], env=pool.env, stdin=subprocess.PIPE) as container:
        until((pool / "started").exists)
        pool.write(f"{gate.command}; true")
        gate.wait_until_reached()
        kill(pool.supervisor(), *pool.workers())
        [task] = [each.pid for each in pool.processes() if "PTASKD_TOKEN" in each.environ()]
        pool.run("stop")
        assert (is_alive(task), pool.state(1), container.poll()) == (False, "queued", None)
        container.communicate(b"\n", WAIT_LIMIT)


@pytest.mark.parametrize("command", ["start", "stop", "restart", "reload", "scale 2"])
def test_another_machine_is_refused_while_the_pool_runs(pool, shell, command):
    done = on_machine(pool, "elsewhere", f"ptaskd {command}")
    assert (done.returncode, f"runs on the machine {os.uname().nodename}" in done.stderr) == (1, True)
    assert (is_alive(shell), [each.state for each in pool.client.list()]) == (True, ["running"])


def test_a_renamed_host_still_stops_its_pool(pool, shell):
    assert run(pool, ["unshare", "--uts"], "echo renamed > /proc/sys/kernel/hostname && ptaskd stop").returncode == 0
    assert not is_alive(shell)


@pytest.mark.parametrize("name", [os.uname().nodename, "renamed"])
def test_a_pool_on_a_local_disk_starts_after_a_crash_and_a_reboot(pool, shell, gate, name):
    kill(pool.supervisor(), *pool.workers(), shell)
    gate.open()
    assert on_machine(pool, name, "ptaskd start -n 1 && ptaskd wait 1 && ptaskd stop").returncode == 0
    assert not (pool / ".ptaskd/machine.json").exists()


def test_where_locks_may_not_reach_another_machine_its_record_decides(pool, monkeypatch):
    """No file server is at hand, so this directory's own filesystem is made to count as a network's."""
    monkeypatch.setattr(mounts, "_NETWORK_FILESYSTEMS", {mounts.filesystem_type(str(pool.directory))})
    crash = "ptaskd start -n 1 && kill -9 $(cat .ptaskd/pids/*)"
    slots, record = Slots(Paths(pool.directory)), pool / ".ptaskd/machine.json"
    for name, script in ((os.uname().nodename, crash), ("elsewhere", "ptaskd start -n 1 && ptaskd stop")):
        assert on_machine(pool, name, script).returncode == 0
        until(lambda: not pool.processes() and not slots.in_use())
        slots.refuse_other_machine()
    assert on_machine(pool, "elsewhere", crash).returncode == 0
    until(lambda: not pool.processes() and not slots.in_use())
    assert json.loads(record.read_text())["name"] == "elsewhere"
    with pytest.raises(PtaskdError, match=f"machine elsewhere; .* if that machine is down, delete {record}"):
        slots.refuse_other_machine()


def test_status_from_a_container_shows_no_pid(pool, shell):
    status = json.loads(run(pool, CONTAINER, "ptaskd status --json").stdout)
    assert (status["running"], status["supervisor_pid"]) == (True, None)
    assert status["workers"] == [{"index": 1, "pid": None, "task_id": 1}]
    assert "PID unknown" in run(pool, CONTAINER, "ptaskd status").stdout


@pytest.mark.parametrize("command", ["submit true", "cancel 1", "pause", "status"])
def test_another_machine_does_not_open_the_store_while_the_pool_runs(pool, shell, command):
    done = on_machine(pool, "elsewhere", f"ptaskd {command}")
    assert (done.returncode, "runs on the machine" in done.stderr) == (1, True)
    assert [each.state for each in pool.client.list()] == ["running"]
