"""Small output is in a pending file while its attempt runs, and in the store afterwards. Readers see no seam."""

import os

import pytest
from harness import WAIT_LIMIT, kill, until

from ptaskd.client.logs import read_output
from ptaskd.client.session import Session
from ptaskd.config.paths import Paths

LARGE = 40_000


def files(pool):
    return os.listdir(pool / ".ptaskd/output")


def start_task_that_has_printed(pool, gate, rest="echo three"):
    pool.start(workers=1)
    pool.write(f"echo one; echo two; echo warning >&2; {gate.command}; {rest}")
    until(lambda: pool.state(1) and pool.client.logs(1) == (b"one\ntwo\n", b"warning\n"))


def test_small_output_leaves_no_file_once_its_task_has_ended(pool, gate):
    start_task_that_has_printed(pool, gate)
    assert files(pool)
    gate.open()
    pool.finish()
    until(lambda: not files(pool))
    assert pool.client.logs(1) == (b"one\ntwo\nthree\n", b"warning\n")


def test_only_the_large_stream_stays_in_a_file(pool, gate):
    start_task_that_has_printed(pool, gate, f"head -c {LARGE} /dev/zero")
    gate.open()
    pool.finish()
    until(lambda: [path.name for path in (pool / ".ptaskd/output").glob("*/*/*")] == ["stdout.0"])
    assert pool.client.logs(1) == (b"one\ntwo\n" + bytes(LARGE), b"warning\n")


@pytest.mark.parametrize("size", [0, 5, LARGE])
@pytest.mark.parametrize(("flags", "first"), [([], b"one\ntwo\n"), (["--tail", "1"], b"two\n")])
def test_follower_prints_each_byte_once(pool, gate, flags, first, size):
    start_task_that_has_printed(pool, gate, f"head -c {size} /dev/zero")
    with pool.spawn("logs", "-f", *flags, 1, bufsize=0) as follower:
        assert follower.stdout.read(len(first)) == first
        gate.open()
        assert follower.communicate(timeout=WAIT_LIMIT) == (bytes(size), b"warning\n")


def test_streaming_batch_prints_each_byte_once(pool, gate):
    (pool / "lines").write_text(f"echo one; printf tw; {gate.command}; echo o\n")
    with pool.spawn("run", "--stream", "lines", bufsize=0) as batch:
        assert batch.stdout.readline() == b"one\n"
        gate.open()
        assert batch.communicate(timeout=WAIT_LIMIT)[0] == b"two\n"
    assert batch.returncode == 0


def test_reader_that_saw_a_task_running_finds_its_output_after_the_files_have_gone(pool, gate):
    pool.start(workers=1)
    pool.finish("echo first")
    pool.write(f"echo one; echo two; {gate.command}")
    until(lambda: pool.state(2) and pool.stdout(2) == "one\ntwo\n")
    with Session(Paths(pool.directory)) as session:
        chunks = read_output(session, [1, 2], tail=1)
        assert next(chunks) == ("stdout", b"first\n")
        gate.open()
        until(lambda: not files(pool))
        assert list(chunks) == [("stdout", b"two\n")]


def test_output_of_an_attempt_whose_worker_was_killed_moves_to_the_store(pool, gate):
    start_task_that_has_printed(pool, gate)
    pool.client.pause()
    kill(*pool.workers())
    pool.reach(1, "queued")
    until(lambda: not files(pool))
    assert pool.client.logs(1, attempt=1) == (b"one\ntwo\n", b"warning\n")


def test_output_survives_a_kill_of_the_whole_pool(pool, gate):
    start_task_that_has_printed(pool, gate)
    kill(*(process.pid for process in pool.processes()))
    assert pool.client.logs(1) == (b"one\ntwo\n", b"warning\n")
