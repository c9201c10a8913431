import os
import signal
import stat
from collections import Counter

import psutil
import pytest
from harness import WAIT_LIMIT, is_alive, kill, until

from ptaskd.system.cpus import usable_cpus


def test_line_written_to_the_fifo_runs(pool):
    pool.start(workers=3)
    pool.shell("echo 'echo hello' >> queue.fifo")
    pool.run("wait")
    assert pool.run("logs", 1).stdout == "hello\n"
    lines = pool.run("status").stdout.splitlines()
    assert lines[:3] == [f"Worker {index} active, PID {pid}" for index, pid in enumerate(pool.workers(), 1)]
    assert lines[-1] == "OK: 3/3"
    assert f"already started in {pool.directory}; ignored --workers" in pool.start(workers=5).stderr
    pool.run("stop")
    until(lambda: not pool.processes())
    assert pool.run("status", code=3).stdout.splitlines()[-1] == "NOK"
    assert "already stopped" in pool.run("stop").stderr


def test_files_of_a_pool(pool):
    pool.start()
    assert stat.S_ISFIFO(pool.fifo.stat().st_mode)
    assert [stat.S_IMODE((pool / name).stat().st_mode) for name in ("queue.fifo", ".ptaskd")] == [0o600, 0o700]
    assert (pool / ".ptaskd/.gitignore").read_text() == "*\n"
    pids = {path.name: int(path.read_text()) for path in (pool / ".ptaskd/pids").iterdir()}
    first, second = pool.workers()
    assert pids == {"supervisor.pid": pool.supervisor(), "worker-1.pid": first, "worker-2.pid": second}
    assert {psutil.Process(pid).ppid() for pid in (first, second)} == {pool.supervisor()}
    [task] = pool.finish("true")
    assert f"task 1 attempt 1 starts on worker {task.worker}" in pool.run("logs", "--pool").stdout
    pool.run("stop")
    assert sorted(os.listdir(pool.directory)) == [".ptaskd", "queue.fifo"]
    assert not os.listdir(pool / ".ptaskd/pids")


def test_workers_default_to_the_usable_cpus(pool):
    pool.start(workers=None)
    assert len(pool.workers()) == usable_cpus()


def test_each_of_three_workers_handles_three_of_nine(pool, gate):
    (pool / "handle").write_text(f'#!/bin/bash\n{gate.command}\necho "$1"\n')
    (pool / "handle").chmod(0o755)
    pool.start("--handler", "./handle", workers=3)
    pool.write(*(f"tarea{number}" for number in range(1, 10)))
    for reached in (3, 6, 9):
        kill(*gate.wait_until_reached(reached)[-3:])  # the three end together, as they would after 0.3 s
    assert Counter(task.worker for task in pool.finish()) == {1: 3, 2: 3, 3: 3}


def test_dead_worker_is_replaced(pool):
    pool.start()
    victim, other = pool.workers()
    kill(victim)
    until(lambda: len(workers := pool.workers()) == 2 and victim not in workers)
    assert other in pool.workers()
    assert pool.finish("true")[0].state == "succeeded"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_foreground_pool_logs_to_stderr_and_stops_on_a_signal(pool, gate, number):
    with pool.spawn("start", "--foreground", "-n", 1) as supervisor:
        until(lambda: pool.status()["workers"])
        pool.write(gate.command)
        [task] = gate.wait_until_reached()
        supervisor.send_signal(number)
        _, log = supervisor.communicate(timeout=WAIT_LIMIT)
    assert supervisor.returncode == 0
    assert b"task 1 attempt 1 starts on worker 1" in log
    assert not is_alive(task)
    assert pool.state(1) == "queued"


def test_restart_keeps_flags_and_scale_and_takes_the_callers_environment(pool):
    pool.start("--handler", "sh -c 'echo $WHO $0'", env={"WHO": "old"})
    pool.run("scale", 3)
    before = pool.supervisor()
    pool.run("restart", env={"WHO": "new"})
    assert pool.supervisor() != before
    assert len(pool.workers()) == 3
    pool.finish("item")
    assert pool.stdout(1) == "new item\n"


def test_restart_with_bad_settings_leaves_the_pool_running(pool):
    pool.start()
    before = pool.supervisor()
    pool.configure("wrokers = 3")
    pool.run("restart", code=2)
    pool.configure('handler = "./missing"')
    assert "was not found" in pool.run("restart", code=2).stderr
    assert pool.supervisor() == before


def test_commands_find_the_pool_above_or_by_name(pool, tmp_path):
    pool.start()
    (below := pool / "a/b").mkdir(parents=True)
    pool.run("status", cwd=below)
    assert pool.run("status", cwd=tmp_path, code=3).stdout == "NOK\n"
    pool.run("-C", pool.directory, "status", cwd=tmp_path)
    pool.run("status", cwd=tmp_path, env={"PTASKD_DIR": str(pool.directory)})
    assert "ptaskd start" in pool.run("list", cwd=tmp_path, code=3).stderr


def test_deep_directory_with_odd_bytes_works(make_pool):
    pool = make_pool(os.fsdecode(b"a b\xe9" + b"x" * 150))
    pool.start()
    assert pool.finish("true")[0].state == "succeeded"
    pool.run("show", 1)
    pool.run("reload")


def test_fifo_and_the_shell_can_be_chosen(pool, tmp_path):
    pool.start("--fifo", tmp_path / "in", "--shell", "sh")
    pool.write("echo $0", fifo=tmp_path / "in")
    pool.finish()
    assert pool.stdout(1) == "sh\n"
    assert pool.status()["fifo"] == str(tmp_path / "in")
    assert not pool.fifo.exists()


def test_flag_beats_the_settings_file(pool):
    pool.configure("workers = 3")
    pool.start(workers=None)
    assert len(pool.workers()) == 3
    pool.run("stop")
    pool.start(workers=1)
    assert len(pool.workers()) == 1


@pytest.mark.parametrize(
    ("flags", "settings", "words"),
    [
        (["-n", "0"], "", "whole number from 1"),
        ([], "wrokers = 2", "did you mean 'workers'"),
        ([], "workers = [", "not valid TOML"),
        ([], 'grace = "soon"', "not a duration"),
        (["--handler", "no-such-program"], "", "'no-such-program' was not found"),
        (["--handler", "cat {} | wc"], "", """sh -c '... "$1"' _ {}"""),
        (["--handler", "sh -c 'cat {}'"], "", """sh -c '... "$1"' _ {}"""),
        (["--handler", "cat", "--call", "a:b"], "", "both a handler and a call"),
        (["--call", "missing:f"], "", "No module named 'missing'"),
        (["--call", "os:nothing"], "", "no attribute 'nothing'"),
        (["--call", "os"], "", "MODULE:FUNCTION"),
        (["--shell", "no-such-shell"], "", "was not found"),
        (["--fifo", "nowhere/q"], "", "make that directory"),
    ],
)
def test_bad_start_is_refused_cleanly(pool, flags, settings, words):
    pool.configure(settings)
    [message] = pool.start(*flags, workers=None, code=2).stderr.splitlines()
    assert words in message
    until(lambda: not pool.processes())
    assert not pool.fifo.exists()


def test_queue_remembers_that_it_takes_data(pool):
    pool.start("--handler", "echo")
    pool.run("stop")
    pool.submit("touch a")
    assert "keeps its handler 'echo'" in pool.start().stderr
    pool.finish("touch b")
    pool.run("stop")
    pool.submit("touch c")
    pool.start("--no-handler")
    pool.finish("touch d")
    assert [name for name in "abcd" if (pool / name).exists()] == ["d"]


def test_start_works_with_its_standard_streams_closed(pool):
    pool.shell("ptaskd start -n 1 <&- >&- 2>&-")
    pool.finish("echo fine")
    assert pool.stdout(1) == "fine\n"
