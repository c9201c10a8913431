"""Files of a live pool move or vanish. The pool mends that, or says what is missing."""

import os
import shutil
import subprocess

import pytest
from harness import WAIT_LIMIT, is_alive, require, until
from pool_processes import holder, supervisor_of, workers_of

import ptaskd


def move(pool, name="moved"):
    old, pool.directory = pool.directory, pool.directory.rename(pool.directory.with_name(name))
    pool.fifo = pool / "queue.fifo"
    return old


def delete(pool, pattern):
    found = list(pool.directory.glob(pattern))
    assert found
    until(lambda: subprocess.run(["rm", "-rf", *found]).returncode == 0)  # the pool may just be writing a file there


def test_lines_and_output_survive_a_move(pool, gate):
    pool.start(workers=1)
    pool.write(f"{gate.command}; seq 100000")
    gate.wait_until_reached()
    old = move(pool)
    pool.write("pwd; echo $PTASKD_DIR")
    with pool.stopping("--drain"):
        gate.open()
    pool.start(workers=1)
    assert [(task.state, task.attempts) for task in pool.finish()] == [("succeeded", 1)] * 2
    assert pool.stdout(1).split() == [str(number) for number in range(1, 100001)]
    assert pool.stdout(2).split() == [str(pool.directory)] * 2
    assert not old.exists()


def test_a_busy_pool_fails_no_task_in_a_move(pool):
    (pool / "sub").mkdir()
    pool.start()
    pool.client.pause()
    pool.client.submit_many(["true", {"command": "/bin/true", "cwd": "sub"}] * 150)
    pool.write(*["/bin/true"] * 300)
    pool.client.resume()
    pool.reach(5, "succeeded")
    move(pool)
    tasks = pool.finish()
    assert [task.state for task in tasks] == ["succeeded"] * 600
    assert [task.cwd for task in tasks[:2]] == [str(pool.directory), str(pool / "sub")]


def test_a_new_pool_at_the_old_path_is_another_pool(pool, make_pool):
    pool.start()
    other = make_pool(move(pool).name)
    other.start()
    pool.run("reload")
    assert [task.command for task in other.finish("echo new")] == ["echo new"]
    assert [task.command for task in pool.finish("echo old")] == ["echo old"]
    pool.run("stop")
    assert len(other.finish("true")) == 2


def test_wait_follows_a_move(pool, gate):
    pool.start()
    pool.write(f"echo begun; {gate.command}; echo ended")
    with pool.spawn("logs", "-f", "1") as follower:
        assert follower.stdout.readline() == b"begun\n"
        move(pool)
        until(lambda: "has moved" in pool.log())
        gate.open()
        assert (follower.stdout.read(), follower.wait(WAIT_LIMIT)) == (b"ended\n", 0)


def test_tmpfiles_spares_an_idle_pool(pool, tmp_path):
    cleaner = require(shutil.which("systemd-tmpfiles"), "systemd-tmpfiles")
    pool.start()
    pool.finish("true")
    (stale := tmp_path / "stale").touch()
    subprocess.run([cleaner, "--clean", "-"], input=f"e {tmp_path} - - - 0\n", text=True, check=True)
    assert not stale.exists()
    assert "deleted" not in pool.log() and len(pool.finish("true")) == 2
    assert "already" not in pool.run("stop").stderr


@pytest.mark.parametrize(
    "pattern",
    [
        ".ptaskd/*.bell",
        ".ptaskd/*.lock",
        ".ptaskd/control.sock",
        ".ptaskd/launch.json",
        ".ptaskd/slots",
        ".ptaskd/spool",
        ".ptaskd/fifos",
        ".ptaskd/tasks.db-wal",
        ".ptaskd/tasks.db-shm",
        ".ptaskd/[!t]*",
        "queue.fifo",
    ],
)
def test_the_pool_goes_on_without(pool, gate, pattern):
    pool.start(workers=2)
    supervisor = supervisor_of(pool)
    pool.write(gate.command)
    gate.wait_until_reached()
    delete(pool, pattern)
    if pattern == "queue.fifo":
        until(pool.fifo.exists)
    assert pool.run("submit", "--wait", "echo submitted").stdout == "submitted\n"
    pool.write("echo written")
    pool.reach(3, "succeeded")
    assert "already started" in pool.start().stderr
    until(lambda: len(workers_of(pool)) == 2)
    gate.open()
    pool.run("wait")
    assert supervisor_of(pool) == supervisor
    pool.run("scale", 1)
    assert "already" not in pool.run("stop").stderr
    assert [(task.state, task.attempts) for task in pool.client.list()] == [("succeeded", 1)] * 3


def test_a_command_right_after_the_log_is_deleted_loses_no_task(pool):
    pool.start()
    pool.finish("true")
    for count in (2, 3, 4):
        (pool / ".ptaskd/tasks.db-wal").unlink()
        pool.client.submit("true")
        assert [task.state for task in pool.finish()] == ["succeeded"] * count


def test_a_deleted_state_directory_is_named_and_the_pool_can_be_stopped(pool):
    pool.start()
    supervisor = supervisor_of(pool)
    delete(pool, ".ptaskd")
    until(lambda: holder(pool, 0) == supervisor and (pool / ".ptaskd/launch.json").exists())
    until(lambda: (pool / ".ptaskd/ptaskd.log").exists() and "tasks.db is missing" in pool.log())
    assert f"{pool.directory}/.ptaskd/tasks.db is gone" in pool.run("list", code=1).stderr
    pool.run("restart")
    assert not is_alive(supervisor) and len(pool.finish("true")) == 1


def test_a_pool_whose_directory_is_deleted_ends_itself(pool, gate):
    pool.start()
    pool.write(gate.command)
    gate.wait_until_reached()
    os.chdir("/")
    move(pool)
    until(lambda: subprocess.run(["rm", "-rf", pool.directory]).returncode == 0)
    until(lambda: not pool.processes(), "the pool to end")


def test_logs_says_which_output_is_gone(pool):
    pool.start()
    pool.finish("seq 100000", "true")
    delete(pool, ".ptaskd/output")
    assert pool.run("logs", "--all").stderr == "[ptaskd: the file with the stdout of task 1 is gone]\n"


def test_a_deleted_working_directory_is_named(pool, monkeypatch):
    pool.start(workers=1)
    client = pool.client
    (gone := pool / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    for use in (ptaskd.Client, ptaskd.Executor, client.executor, lambda: client.submit("true")):
        with pytest.raises(ptaskd.UsageError, match="working directory has been deleted"):
            use()
    for words in (["list"], ["start"], ["-C", "..", "list"], ["-C", pool.directory, "submit", "true"]):
        assert "working directory has been deleted" in pool.run(*words, code=2, cwd=None).stderr
    assert pool.run("-C", pool.directory, "list", "--json", cwd=None).stdout == ""
