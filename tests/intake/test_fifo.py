"""The FIFO on disk: its writers across starts and stops, and what else may be in its place."""

import os
import subprocess
from pathlib import Path

import pytest
from harness import WAIT_LIMIT, kill, until


def blocked_writer(pool, line):
    writer = subprocess.Popen(["bash", "-c", 'echo "$1" >> queue.fifo', "_", line], cwd=pool.directory, env=pool.env)
    until(lambda: Path(f"/proc/{writer.pid}/stat").read_text().split()[1:3] == ["(bash)", "S"])
    return writer


def test_second_start_leaves_an_open_fifo_alone(pool):
    pool.start()
    with open(pool.fifo, "ab", buffering=0) as writer:
        pool.start()
        assert os.path.samestat(os.fstat(writer.fileno()), pool.fifo.stat())
        writer.write(b"true\n")
        pool.reach(1, "succeeded")


def test_writer_to_a_stopped_pool_gets_through_at_the_next_start(pool):
    pool.start()
    pool.run("stop")
    with blocked_writer(pool, "touch a") as writer:
        pool.start()
        assert writer.wait(WAIT_LIMIT) == 0
    assert [task.state for task in pool.finish()] == ["succeeded"]


def test_fifo_that_the_user_made_is_taken_over_with_its_writer(pool):
    pool.shell("mkfifo -m 664 queue.fifo")
    with blocked_writer(pool, "touch a") as writer:
        pool.start()
        assert writer.wait(WAIT_LIMIT) == 0
    assert [task.state for task in pool.finish()] == ["succeeded"]
    assert pool.fifo.stat().st_mode & 0o777 == 0o600


def test_lines_written_before_the_first_start_are_neither_run_nor_deleted(pool):
    pool.shell("echo 'touch a' >> queue.fifo")
    [message] = pool.start(code=2).stderr.splitlines()
    assert f"{pool.fifo} is a regular file" in message
    assert "submit --file" in message
    assert pool.fifo.read_text() == "touch a\n"
    assert not (pool / "a").exists()
    pool.shell("mv queue.fifo early.txt && ptaskd start -n 1 && ptaskd submit --wait --file early.txt && test -e a")


@pytest.mark.parametrize("making", ["mkdir queue.fifo", "mkfifo real; ln -s real queue.fifo", "ln -s no queue.fifo"])
def test_start_refuses_a_path_that_is_not_a_fifo(pool, making):
    pool.shell(making)
    before = pool.fifo.lstat()
    assert "not a FIFO; move it away" in pool.start(code=2).stderr
    assert os.path.samestat(pool.fifo.lstat(), before)


def test_reload_puts_a_deleted_fifo_back(pool):
    pool.start()
    with open(pool.fifo, "ab", buffering=0) as writer:
        pool.fifo.unlink()
        pool.run("reload")
        writer.write(b"echo attached\n")
    assert [task.state for task in pool.finish("echo new")] == ["succeeded"] * 2


def test_two_pools_cannot_read_one_fifo(pool, make_pool):
    pool.start()
    assert "another pool reads" in make_pool("other").start("--fifo", pool.fifo, code=2).stderr
    assert pool.finish("true")[0].state == "succeeded"


def test_path_that_passes_to_another_queue_feeds_that_queue_only(pool):
    pool.start()
    pool.run("stop")
    pool.configure('fifo = "commands.fifo"\n[queues.data]\nfifo = "queue.fifo"\nhandler = "echo"')
    pool.start()
    pool.write("touch a")
    pool.write("touch b", fifo="commands.fifo")
    assert {task.command: task.queue for task in pool.finish()} == {"touch a": "data", "touch b": "default"}


def test_writer_of_a_former_data_queue_cannot_run_commands(pool):
    pool.configure('fifo_mode = "0620"')
    pool.start("--handler", "echo")
    pool.run("stop")
    pool.configure("")
    with blocked_writer(pool, "touch ran") as writer:
        pool.start("--no-handler")
        writer.wait(WAIT_LIMIT)
    assert [task.command for task in pool.finish("true")] == ["true"]


def test_lines_reach_a_worker_that_does_not_watch_the_fifo(pool, gate):
    pool.start(workers=5)
    pool.write(*[gate.command] * 4)
    gate.wait_until_reached(4)
    pool.write(gate.command)
    gate.wait_until_reached(5)
    *watching, _ = pool.workers()
    kill(pool.supervisor(), *watching)
    pool.write(*["#" * 1000] * 3000, "echo through")  # three times what the pipe holds
    gate.open()
    pool.start()
    assert pool.stdout(pool.finish()[-1].id) == "through\n"
