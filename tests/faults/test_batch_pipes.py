"""A batch whose FILE is a pipe, and signals at each stage of a batch."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import WAIT_LIMIT, until
from pool_processes import until_asleep

DEFINITION = b"register_tasks() { run_task a echo ran $word; }\n"
SIGNALS = pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])


@contextmanager
def running(batch, *arguments, **options):
    with batch.spawn("run", *arguments, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def fed(batch, *flags):
    os.mkfifo(batch / "pipe")
    with running(batch, "pipe", *flags) as process, open(batch / "pipe", "wb", buffering=0) as pipe:
        yield process, pipe


def ends_quietly(process, number):
    process.send_signal(number)
    assert process.wait(WAIT_LIMIT) in (128 + number, -number)
    assert b"Traceback" not in process.stderr.read()


def is_waiting_in(process, function):
    return function in Path(f"/proc/{process.pid}/wchan").read_text()


def test_tasks_start_as_lines_come(batch):
    with fed(batch) as (process, pipe):
        for sent, printed in ((b"# a comment\nA=1 echo a\nech", b"a\n"), (b"o b\n", b"b\n")):
            pipe.write(sent)
            assert process.stdout.readline() == printed
        pipe.close()
        assert process.wait(WAIT_LIMIT) == 0


def test_no_line_is_lost_between_the_head_and_the_rest(batch):
    done = batch.shell("ptaskd run --dry-run <(seq -f 'echo %.0f' 200000)")
    assert done.splitlines() == [f"echo {number}" for number in range(1, 200001)]


@pytest.mark.parametrize(
    "opening", ["#!/bin/bash\ntrue", "set -eu", "# about\n\nx='a b'", "f() {\n:\n}", "if true; then\n:\nfi"]
)
def test_a_slow_script_is_waited_for(batch, opening):
    with fed(batch) as (process, pipe):
        pipe.write(f"{opening}\nword=whole\n".encode())
        assert b"add --lines" in process.stderr.readline()
        pipe.write(DEFINITION)
        pipe.close()
        assert b"ran whole\n" in process.stdout.read()
        assert process.wait(WAIT_LIMIT) == 0


def test_a_script_that_comes_at_once_may_begin_with_a_command(batch):
    (batch / "tasks.sh").write_bytes(b"true\nword=whole\n" + DEFINITION)
    assert "ran whole\n" in batch.shell("ptaskd run <(cat tasks.sh)")


def test_a_late_definition_ends_the_reading_with_an_error(batch):
    with fed(batch) as (process, pipe):
        pipe.write(b"echo early\n")
        assert process.stdout.readline() == b"early\n"
        pipe.write(b"register_tasks() {\ntouch ran\n}\n")
        assert process.wait(WAIT_LIMIT) == 1
        assert b"line 2 defines register_tasks" in process.stderr.read()
    assert not (batch / "ran").exists()


def test_an_endless_pipe_that_begins_like_a_script_is_refused(batch):
    assert "add --script or --lines" in batch.shell("ptaskd run <(yes 'set -e') 2>&1", code=2)


@SIGNALS
def test_a_signal_ends_the_wait_for_a_writer(batch, number):
    os.mkfifo(batch / "pipe")
    with running(batch, "pipe") as process:
        until(lambda: is_waiting_in(process, "wait_for_partner") or is_waiting_in(process, "fifo_open"))
        ends_quietly(process, number)


@SIGNALS
@pytest.mark.parametrize("sent", [b"", b"set -e\n", b"sleep 1000\n", DEFINITION])
def test_a_signal_ends_the_wait_for_more_input(batch, number, sent):
    with fed(batch) as (process, pipe):
        pipe.write(sent)
        until_asleep([process.pid])  # Python sleeps through a signal that comes just as it enters the wait
        ends_quietly(process, number)


@SIGNALS
def test_a_signal_ends_the_check_of_a_call(batch, number):
    (batch / "slow.py").write_text("import time\nopen('importing', 'w')\ntime.sleep(1000)\n")
    with running(batch, os.devnull, "--call", "slow:work") as process:
        until((batch / "importing").exists)
        ends_quietly(process, number)


@SIGNALS
def test_a_signal_ends_a_dry_run_whose_reader_has_stalled(batch, number):
    (batch / "list").write_text("echo a line\n" * 50_000)
    with running(batch, "list", "--dry-run") as process:
        until(lambda: is_waiting_in(process, "pipe_write"))
        ends_quietly(process, number)
