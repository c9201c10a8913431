import json
import os
import resource
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from harness import WAIT_LIMIT, is_alive, until

import ptaskd
from ptaskd.config.paths import Paths
from ptaskd.ipc import control

HELD_IMPORT = """
import os, time
if os.path.exists("hold"):
    with open("held", "a") as held:
        print(os.getpid(), file=held)
    while os.path.exists("hold"):
        time.sleep(0.01)
def run(item): pass
"""


def reload(pool):
    return control.ask(Paths(pool.directory), {"do": "reload"}, WAIT_LIMIT)


def hang_up(pool):
    before = pool.log().count(" reloaded with ")
    os.kill(pool.supervisor(), signal.SIGHUP)
    until(lambda: pool.log().count(" reloaded with ") > before)


@pytest.fixture
def installed(pool, tmp_path):
    """A copy of the package, from which the pool runs."""
    copy = shutil.copytree(Path(ptaskd.__file__).parent, tmp_path / "site/ptaskd")
    pool.start(env={"PYTHONPATH": str(copy.parent)})
    return copy


@pytest.fixture
def held_reload(pool):
    """A `ptaskd reload` whose trial has read the settings, and goes on when the file `hold` is deleted."""
    (pool / "slow.py").write_text(HELD_IMPORT)
    pool.configure("workers = 1")
    pool.start("--call", "slow:run", workers=None)
    (pool / "hold").touch()
    with pool.spawn("reload") as command:
        try:
            until(lambda: (pool / "held").exists() and (pool / "held").read_text())
            yield command
        finally:
            (pool / "hold").unlink(missing_ok=True)


def lasting_descriptors(pid):
    """Bells and the log are opened as they are needed."""
    count = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            count += link.readlink().suffix not in (".bell", ".log")
    return count


def connect(pool):
    """A connection that the supervisor has accepted: it takes them in order, and has answered a later one."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(WAIT_LIMIT)
    connection.connect(".ptaskd/control.sock")
    control.ask(Paths(pool.directory), {"do": "sync"})
    return connection


@pytest.mark.parametrize("how", [lambda pool: pool.run("reload"), hang_up], ids=["command", "SIGHUP"])
def test_reload_applies_new_settings_beside_a_running_task(pool, gate, how):
    pool.configure("workers = 1")
    pool.start(workers=None)
    supervisor = pool.supervisor()
    pool.write(f"echo before; {gate.command}; echo after")
    gate.wait_until_reached()
    pool.configure('workers = 3\n[queues.words]\nhandler = "echo got"')
    how(pool)
    status = pool.status()
    assert (status["supervisor_pid"], len(status["workers"]), status["workers"][0]["task_id"]) == (supervisor, 3, 1)
    pool.write("$x", fifo="words.fifo")
    pool.reach(2, "succeeded")
    gate.open()
    assert pool.reach(1, "succeeded").attempts == 1
    assert (pool.stdout(1), pool.stdout(2)) == ("before\nafter\n", "got $x\n")
    until(lambda: len(workers := pool.workers()) == 3 and status["workers"][0]["pid"] not in workers)
    assert "ptaskd_worker_respawns_total 0" in pool.run("metrics").stdout


def test_newly_installed_code_takes_over(pool, installed):
    worker = installed / "pool/worker/loop.py"
    worker.write_text(worker.read_text().replace(" starts on worker ", " begins anew on worker "))
    pool.finish("true")
    assert "begins anew" not in pool.log()
    reload(pool)
    pool.finish("true")
    assert "task 2 attempt 1 begins anew" in pool.log()


def test_broken_code_is_refused(pool, installed):
    workers = pool.workers()
    (installed / "pool/worker/loop.py").write_text("def broken(:")
    assert "the installed code does not work: SyntaxError" in pool.run("reload", code=1).stderr
    assert pool.finish("true")[0].state == "succeeded"
    assert pool.workers() == workers


def test_called_function_is_imported_afresh(pool):
    (pool / "work.py").write_text("def run(item): print('old', item)")
    pool.start("--call", "work:run", workers=1)
    pool.finish("a")
    (pool / "work.py").write_text("def run(item): print('newer', item)")
    reload(pool)
    pool.finish("b")
    assert (pool.stdout(1), pool.stdout(2)) == ("old a\n", "newer b\n")


def test_bad_settings_are_refused(pool):
    pool.start()
    before = pool.status()
    (pool / "taken.fifo").write_text("echo early\n")
    for settings, reason in {
        "workers = ": "not valid TOML",
        '[queues.a]\nhandler = "no-such-program"': "no-such-program",
        "[queues.taken]": "regular file",
        'fifo = "other.fifo"': "restart",
    }.items():
        pool.configure(settings)
        with pytest.raises(ptaskd.UsageError, match=reason):
            reload(pool)
    pool.configure("wrokers = 3")
    assert "workers" in pool.run("reload", code=2).stderr
    os.kill(before["supervisor_pid"], signal.SIGHUP)
    until(lambda: pool.log().count("wrokers") == 2)
    assert pool.status() == before
    assert pool.finish("true")[0].state == "succeeded"


def test_failure_after_the_trial_rolls_back(pool):
    pool.configure("workers = 1")
    pool.start(workers=None)
    supervisor = pool.supervisor()
    pool.configure(f'workers = 2\n[queues.long]\nfifo = "sub/{"x" * 254}"')
    (pool / "sub").mkdir()
    assert "too long" in pool.run("reload", code=1).stderr
    assert "goes on with 1 workers" in pool.log()
    assert (pool.supervisor(), pool.status()["workers_wanted"]) == (supervisor, 1)
    assert pool.finish("true")[0].state == "succeeded"


def test_no_line_is_lost_or_cut_across_reloads(pool):
    pool.start()
    pool.client.pause()
    script = 'n=0; until [ -e enough ]; do n=$((n+1)); printf "echo $n"; sleep 0.002; echo " end"; done >queue.fifo'
    with subprocess.Popen(["bash", "-c", f"{script}; echo $n"], stdout=subprocess.PIPE) as writer:
        try:
            until(pool.client.list)
            for _ in range(3):
                reload(pool)
        finally:
            (pool / "enough").touch()
        count = int(writer.communicate(timeout=WAIT_LIMIT)[0])
    until(lambda: len(pool.client.list()) >= count)
    assert [task.command for task in pool.client.list()] == [f"echo {n} end" for n in range(1, count + 1)]


def test_reloads_leak_no_descriptor_and_tasks_get_none(pool):
    pool.start(workers=1)
    supervisor = pool.supervisor()
    reload(pool)
    pool.finish("true")
    first = lasting_descriptors(supervisor)
    for _ in range(3):
        reload(pool)
    pool.finish("ls /proc/$$/fd; grep SigBlk /proc/self/status; true")
    until(lambda: lasting_descriptors(supervisor) <= first)
    assert pool.stdout(2).split() == ["0", "1", "2", "SigBlk:", "0" * 16]


def test_scale_stays_until_the_settings_name_another_number(pool):
    pool.configure("workers = 1")
    pool.start(workers=None)
    pool.client.scale(3)
    reload(pool)
    assert len(pool.workers()) == 3
    pool.configure("workers = 2")
    reload(pool)
    assert len(pool.workers()) == 2


def test_naming_the_default_number_of_workers_ends_a_scale(pool):
    pool.start(workers=None)
    default = len(pool.workers())
    pool.client.scale(default + 1)
    pool.configure(f"workers = {default}")
    reload(pool)
    assert len(pool.workers()) == default


def test_more_workers_get_more_descriptors(pool):
    pool.configure("workers = 1")
    pool.shell("ulimit -Sn 64; ptaskd start")
    limits = [resource.prlimit(pool.supervisor(), resource.RLIMIT_NOFILE)[0]]
    pool.configure("workers = 2")
    for grow in (reload, lambda pool: pool.client.scale(3)):
        grow(pool)
        limits.append(resource.prlimit(pool.supervisor(), resource.RLIMIT_NOFILE)[0])
    assert limits[0] < limits[1] < limits[2]


def test_running_on_finish_is_ended_and_runs_again(pool, gate):
    pool.configure(f"on_finish = {json.dumps(gate.command)}")
    pool.start(workers=1)
    pool.finish("true")
    [first] = gate.wait_until_reached()
    reload(pool)
    gate.wait_until_reached(2)
    until(lambda: not is_alive(first))
    gate.open()


def test_queue_that_leaves_the_settings_is_still_read(pool):
    pool.configure('[queues.words]\nhandler = "echo"')
    pool.start()
    pool.configure("")
    assert "queue words is gone" in pool.run("reload").stderr
    pool.write("$x", fifo="words.fifo")
    assert (pool.finish()[0].queue, pool.stdout(1)) == ("words", "$x\n")


def test_requests_that_come_during_a_reload_are_served_after_it(pool, held_reload):
    with connect(pool) as silent, connect(pool) as scale, connect(pool) as second:
        pool.configure('workers = 1\n[queues.late]\nhandler = "echo"')
        scale.sendall(b'{"do": "scale", "workers": 3}\n')
        second.sendall(b'{"do": "reload"}\n')
        connect(pool).close()
        (pool / "hold").unlink()
        assert held_reload.wait(WAIT_LIMIT) == 0
        silent.sendall(b'{"do": "sync"}\n')
        assert [json.loads(each.recv(4096)) for each in (silent, scale, second)] == [{}, {}, {"notices": []}]
    assert len(pool.workers()) == 3
    assert (pool / "late.fifo").is_fifo()


def test_sighup_during_a_reload_reloads_again(pool, held_reload):
    pool.configure("workers = 2")
    os.kill(pool.supervisor(), signal.SIGHUP)
    (pool / "hold").unlink()
    until(lambda: "reloaded with 2 workers" in pool.log())


def test_stop_ends_a_reload_that_hangs(pool, held_reload):
    importer = int((pool / "held").read_text())
    pool.run("stop")
    assert held_reload.wait(WAIT_LIMIT) == 1
    assert b"the pool is stopping" in held_reload.stderr.read()
    until(lambda: not is_alive(importer))


def test_many_reloads_at_once_all_succeed(pool):
    pool.start(workers=1)
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(reload, [pool] * 6)) == [{"notices": []}] * 6


def test_stopped_pool_cannot_reload(pool):
    pool.start(workers=1)
    pool.run("stop")
    assert "not running" in pool.run("reload", code=3).stderr
