"""A disk that fills and later has room: a small tmpfs, and a file-size limit, which needs no privilege."""

import errno
import os
import resource
import subprocess
from contextlib import closing

import pytest
from harness import WAIT_LIMIT, Pool, until

import ptaskd
from ptaskd.config.paths import Paths
from ptaskd.execution.capture import Capture
from ptaskd.execution.output import Reader, gap_note
from ptaskd.ipc import control
from ptaskd.ipc.scoreboard import Scoreboard
from ptaskd.ipc.slots import SUPERVISOR, Slots

RETRYING, OVER = "keeps trying", "the trouble is over"


class SmallDisk:
    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()
        if subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", directory], capture_output=True
        ).returncode:
            pytest.skip("mounting a tmpfs is not allowed here")

    def fill(self):
        with open(self.directory / "filler", "ab", buffering=0) as filler, pytest.raises(OSError) as full:
            while True:
                filler.write(bytes(1 << 20))
        assert full.value.errno == errno.ENOSPC

    def make_room(self):
        (self.directory / "filler").unlink(missing_ok=True)

    def close(self):
        subprocess.run(["umount", "--lazy", self.directory], check=True)


class SizeLimit:
    pids = ()

    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()

    def fill(self):
        self._limit(4096)

    def make_room(self):
        self._limit(resource.RLIM_INFINITY)

    def close(self):
        pass

    def _limit(self, size):
        for pid in self.pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


on_tmpfs = pytest.mark.parametrize("disk", [SmallDisk], indirect=True)


@pytest.fixture(params=[SmallDisk, SizeLimit])
def disk(request, tmp_path):
    with closing(request.param(tmp_path / "disk")) as made:
        yield made


@pytest.fixture
def pool(disk):
    """A started pool on the disk."""
    with closing(Pool(disk.directory / "pool")) as made:
        made.start()
        disk.pids = [made.supervisor(), *made.workers()]
        yield made
        disk.make_room()


def at_rest(pool):
    """From now on a commit needs room."""
    until(lambda: not (pool / ".ptaskd/tasks.db-wal").stat().st_size, "the WAL to be given back")
    control.ask(Paths(pool.directory), {"do": "sync"})  # the same step may go on to write a spool anew


def wait_for_reported_error(pool):
    slots = Slots(Paths(pool.directory))
    until(lambda: slots.note(SUPERVISOR).get("trouble"), "the supervisor to report the error")


def marks(tmp_path, count):
    """Lines that each add their number to a file on another disk."""
    (tmp_path / "marks").touch()
    return [f"ulimit -f unlimited; echo {number} >> {tmp_path}/marks # {'x' * 200}" for number in range(count)]


def marked(tmp_path):
    return sorted(map(int, (tmp_path / "marks").read_text().split()))


def test_pool_recovers_from_a_full_disk(pool, disk, gate, tmp_path):
    first, *lines = marks(tmp_path, 60)
    pool.write(f"{gate.command}; echo spoke; {first}")
    gate.wait_until_reached()
    at_rest(pool)
    disk.fill()
    gate.open()
    until(lambda: marked(tmp_path))
    pool.write(*lines)
    wait_for_reported_error(pool)
    disk.make_room()
    until(lambda: len(marked(tmp_path)) >= 60)
    assert {(task.state, task.attempts) for task in pool.finish()} == {("succeeded", 1)}
    assert marked(tmp_path) == [*range(60)]
    assert pool.stdout(1) == "spoke\n"
    until(lambda: OVER in pool.log())
    [why] = [line for line in pool.log().splitlines() if RETRYING in line]
    assert any(cause in why for cause in ("disk is full", "No space left", "File too large"))
    assert [pool.supervisor(), *pool.workers()] == disk.pids


def test_writer_is_held_once_the_pipe_is_full_too(pool, disk):
    pool.client.pause()
    pool.client.submit(": 0 " + "0" * 4000)
    at_rest(pool)
    disk.fill()
    flood = "for n in {1..300}; do printf ': %s %04000d\\n' $n 0; done >> queue.fifo"
    with subprocess.Popen(["bash", "-c", flood], cwd=pool.directory) as writer:
        wait_for_reported_error(pool)
        assert writer.poll() is None
        disk.make_room()
        assert writer.wait(WAIT_LIMIT) == 0
    until(lambda: pool.state(301))
    assert [task.command for task in pool.client.list()] == [f": {n} {0:04000}" for n in range(301)]


@on_tmpfs
def test_output_that_finds_no_room_is_noted_and_does_not_break_its_task(pool, disk, gate):
    pool.write(f"{gate.command}; echo short >&2; sleep 0.3; seq 200000")
    gate.wait_until_reached()
    at_rest(pool)
    disk.fill()
    gate.open()
    wait_for_reported_error(pool)
    disk.make_room()
    [task] = pool.finish()
    stdout, stderr = pool.client.logs(task)
    assert (task.state, stderr) == ("succeeded", b"short\n")
    assert stdout.startswith(b"1\n2\n") and stdout.endswith(b"bytes of output were not kept here]\n")


@on_tmpfs
def test_gap_in_output_is_one_note_and_costs_no_files(disk):
    capture = Capture(directory := str(disk.directory / "output"), "stdout", 1 << 20)
    capture.write(b"a" * 32768)
    disk.fill()
    for _ in range(100):
        capture.write(b"b")
    assert len(os.listdir(directory)) == 1
    disk.make_room()
    capture.write(b"c")
    assert capture.finish() is None
    assert b"".join(Reader(directory, "stdout").read()) == b"a" * 32768 + gap_note(100) + b"c"


@on_tmpfs
def test_commands_say_why_they_fail_and_stop_keeps_what_was_accepted(pool, disk, gate, tmp_path):
    first, *lines = marks(tmp_path, 40)
    pool.write(f"{gate.command}; {first}")
    gate.wait_until_reached()
    at_rest(pool)
    disk.fill()
    gate.open()
    until(lambda: marked(tmp_path))
    pool.write(*lines)
    with pytest.raises(ptaskd.PtaskdError, match="disk is full"):
        pool.client.submit("true")
    pool.run("list")
    pool.run("stop")
    disk.fill()
    [message] = pool.start(code=1).stderr.splitlines()
    assert "disk is full" in message or "No space left" in message
    disk.make_room()
    pool.start()
    assert {(task.state, task.attempts) for task in pool.finish()} == {("succeeded", 1)}
    assert marked(tmp_path) == [*range(40)]


@on_tmpfs
def test_first_start_on_a_full_disk_leaves_nothing_in_the_way(disk):
    with closing(Pool(disk.directory / "pool")) as pool:
        disk.fill()
        assert "No space left" in pool.start(code=1).stderr
        disk.make_room()
        pool.start()
        assert pool.finish("true")[0].state == "succeeded"


@on_tmpfs
def test_reload_is_refused_and_prune_makes_room(pool, disk):
    pool.finish("head -c 1000000 /dev/zero", "true")
    pool.configure("[queues.extra]")
    supervisor = pool.supervisor()
    at_rest(pool)
    disk.fill()
    pool.run("reload", code=1)
    assert (pool.supervisor(), (pool / "extra.fifo").exists()) == (supervisor, False)
    assert pool.client.prune(all=True) == [1, 2]
    pool.run("reload")
    pool.write("true", fifo="extra.fifo")
    pool.reach(3, "succeeded")


def test_full_disk_loses_nothing_while_tasks_are_reserved(pool, disk, tmp_path):
    """The disk fills while the ready list has entries, so tasks go on ending that the store cannot record."""
    count = 1500
    (tmp_path / "marks").touch()
    pool.client.pause()
    pool.client.submit_many([f"ulimit -f unlimited; echo {n} >> {tmp_path}/marks; echo {n}" for n in range(count)])
    at_rest(pool)
    with closing(Scoreboard(Paths(pool.directory))) as scoreboard:
        pool.client.resume()
        until(scoreboard.has_entries, "tasks to be reserved")
        disk.fill()
        wait_for_reported_error(pool)
        until(scoreboard.has_unrecorded, "results that only the journal has")
    disk.make_room()
    tasks = pool.finish()
    assert {(task.state, task.attempts) for task in tasks} == {("succeeded", 1)}
    assert marked(tmp_path) == [*range(count)]
    assert pool.run("logs", "--all").stdout.split() == [str(n) for n in range(count)]
