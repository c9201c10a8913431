"""Stopping drops no write, ends every process of a running task, and touches nothing else."""

import os
import shutil
import signal
import subprocess
import threading
from contextlib import closing
from itertools import count

import psutil
import pytest
from crash_injection import CrashInjector
from harness import WAIT_LIMIT, kill, until
from pool_processes import freeze, slots_of, supervisor_of, until_asleep, workers_of


def outline(pool):
    return [(task.state, task.attempts) for task in pool.client.list()]


def test_stop_requeues_a_task_without_using_a_retry(pool, gate):
    for attempt in range(1, 5):
        pool.start(workers=1)
        if attempt == 1:
            pool.write(f"trap 'exit 0' TERM; {gate.command}", "touch second")
        gate.wait_until_reached(attempt)
        pool.run("stop")
        assert not pool.processes()
        assert outline(pool) == [("queued", attempt), ("queued", 0)]


def test_stop_kills_only_processes_of_running_tasks(pool, gate):
    pool.start(workers=1)
    pool.finish("sleep 600 & echo $! > left")
    (pool / "stubborn").write_text(f"trap 'touch termed' TERM; while :; do {gate.command}; done")
    pool.write("setsid bash stubborn & wait")
    gate.wait_until_reached()
    with pool.stopping("--grace", "1h"):
        until((pool / "termed").exists)
        assert pool.state(2) == "running"
        pool.run("stop", "--grace", "0")
    left = int((pool / "left").read_text())
    assert [process.pid for process in pool.processes()] == [left]
    kill(left)


def test_drain_lets_running_tasks_finish_and_takes_lines_but_starts_none(pool, gate):
    pool.start(workers=2)
    pool.write(gate.command)
    gate.wait_until_reached()
    with pool.stopping("--drain"):
        pool.write("touch late")
        assert "still stopping" in pool.start(code=1).stderr
        gate.open()
    assert not pool.processes()
    assert outline(pool) == [("succeeded", 1), ("queued", 0)]


def test_plain_stop_overrules_a_drain(pool, gate):
    pool.start(workers=1)
    pool.write(gate.command)
    gate.wait_until_reached()
    with pool.stopping("--drain"):
        pool.run("stop")
    assert outline(pool) == [("queued", 1)]


def test_attached_writer_keeps_its_last_write_and_then_gets_epipe(pool):
    pool.start()
    with open(pool.fifo, "wb", buffering=0) as writer:
        until_asleep(members := [supervisor_of(pool), *workers_of(pool)])
        freeze(*members)
        writer.write(b"touch last\n")
        pool.run("stop")
        with pytest.raises(BrokenPipeError):
            writer.write(b"touch refused\n")
    assert [task.command for task in pool.client.list()] == ["touch last"]


@pytest.mark.parametrize("writer_goes_on", [False, True])
def test_half_a_line_at_a_stop_is_rejected(pool, writer_goes_on):
    pool.start()
    with open(pool.fifo, "wb", buffering=0) as writer:
        writer.write(b"touch half")
        pool.run("stop")
        assert [(task.command, task.reason) for task in pool.client.list()] == [("touch half", "rejected")]
        if writer_goes_on:
            pool.start()
            writer.write(b"; touch rest\n")
    if not writer_goes_on:
        pool.start()
    assert [task.reason for task in pool.finish("touch next")] == [*["rejected"] * (1 + writer_goes_on), None]
    assert [name for name in ("half", "rest", "next") if (pool / name).exists()] == ["next"]


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_writers_wait_in_open_and_get_through_at_the_next_start(pool, ending):
    pool.start()
    pool.run("stop") if ending == "stop" else kill(supervisor_of(pool), *workers_of(pool))
    command = ["bash", "-c", "echo touch $0 >> queue.fifo"]
    writers = [subprocess.Popen([*command, name], env=pool.env) for name in "abc"]
    until_asleep([writer.pid for writer in writers])
    pool.run("stop")
    assert [writer.poll() for writer in writers] == [None] * 3
    pool.start()
    assert [writer.wait(WAIT_LIMIT) for writer in writers] == [0] * 3
    assert sorted(task.command for task in pool.finish()) == ["touch a", "touch b", "touch c"]


def test_writers_racing_with_stops_lose_nothing(pool, tmp_path):
    accepted, enough, numbers = [], threading.Event(), count()

    def write(lines_per_open):
        while not enough.wait(0.0005):
            with open(pool.fifo, "wb", buffering=0) as fifo:
                try:
                    for _ in range(lines_per_open):
                        fifo.write((line := f"true {next(numbers)}").encode() + b"\n")
                        accepted.append(line)
                        enough.wait(0.0005 * (lines_per_open > 1))
                except BrokenPipeError:
                    pass

    writers = [threading.Thread(target=write, args=[lines], daemon=True) for lines in (1, 1, 1, 20, 200)]
    with closing(CrashInjector(pool, tmp_path / "commands")) as commands:
        commands.run("start", "-n", "2")
        pool.client.pause()
        for writer in writers:
            writer.start()
        for _ in range(15):
            commands.run("restart")
    enough.set()
    until(lambda: not any(writer.is_alive() for writer in writers), "the writers to get through")
    pool.run("stop")
    assert len(accepted) > 15
    assert sorted(task.command for task in pool.client.list()) == sorted(accepted)


@pytest.mark.parametrize("flags", [[], ["--drain"]])
def test_stop_resumes_a_suspended_pool(pool, gate, flags):
    pool.start(workers=2)
    pool.write(gate.command)
    [task] = gate.wait_until_reached()
    freeze(supervisor_of(pool), *workers_of(pool), *[task] * (not flags))
    assert "is suspended" in pool.run("status").stderr
    with pool.stopping(*flags):
        if flags:
            gate.open()
    assert not pool.processes()
    assert outline(pool) == [("succeeded" if flags else "queued", 1)]


def test_stop_kills_a_worker_that_will_not_leave(pool):
    pool.start(workers=1)
    pool.write("trap '' TERM; touch running; while kill -STOP $PPID; do sleep 0.001; done; sleep 600")
    until((pool / "running").exists)
    pool.run("stop", "--grace", "1")
    assert not pool.processes()
    assert outline(pool) == [("queued", 1)]


@pytest.mark.parametrize("workers_too", [False, True])
def test_stop_ends_what_a_killed_supervisor_left(pool, gate, workers_too):
    pool.start(workers=2)
    pool.write(gate.command, gate.command)
    gate.wait_until_reached(2)
    kill(supervisor_of(pool), *workers_of(pool) * workers_too)
    assert "already" not in pool.run("stop").stderr
    assert not pool.processes()
    assert outline(pool) == [("queued", 1)] * 2


@pytest.mark.parametrize("command", ["start", "stop"])
def test_drain_of_orphaned_workers_blocks_no_command(pool, gate, command):
    pool.start(workers=1)
    pool.write(gate.command)
    gate.wait_until_reached()
    kill(supervisor_of(pool))
    with pool.spawn("stop", "--drain") as drain:
        until(lambda: slots_of(pool).order(1))
        pool.run(command)
        assert drain.wait(WAIT_LIMIT) == 0
    assert outline(pool) == [("running" if command == "start" else "queued", 1)]


def test_stop_needs_no_readable_record_of_the_start(pool):
    pool.start()
    (pool / ".ptaskd/launch.json").write_text("{")
    pool.run("stop")
    assert not pool.processes()


def test_term_ends_a_pool_whose_directory_was_deleted(pool, gate):
    pool.configure("grace = 0")
    pool.start(workers=2)
    pool.write(gate.command)
    gate.wait_until_reached()
    until_asleep(members := [supervisor_of(pool), *workers_of(pool)])
    freeze(*members)
    shutil.rmtree(pool / ".ptaskd")
    os.kill(members[0], signal.SIGTERM)
    os.kill(members[0], signal.SIGCONT)
    until(lambda: not pool.processes())


def test_twenty_starts_at_once_make_one_pool(pool):
    starts = [pool.spawn("start", "-n", 2) for _ in range(20)]
    messages = [start.communicate(timeout=2 * WAIT_LIMIT)[1] for start in starts]
    assert [start.returncode for start in starts] == [0] * 20
    assert sum(b"already started" in message for message in messages) == 19
    until(lambda: len(pool.processes()) == 3)
    assert pool.log().count(" started with ") == 1


def test_starts_racing_stops_leave_one_pool_or_none(pool, tmp_path):
    def repeat(command, injector):
        with closing(injector):
            codes.extend(injector.run(*command, code=None) for _ in range(8))

    pool.start()
    patient = f"import ptaskd.daemon.stop as stop\nstop._SECONDS_TO_START = {WAIT_LIMIT}\n"  # or it ends a slow start
    (tmp_path / "sitecustomize.py").write_text(patient)
    pool.env["PYTHONPATH"] = str(tmp_path)
    codes, commands = [], [["start", "-n", "2"], ["stop"]] * 2
    crashers = [CrashInjector(pool, tmp_path / str(number)) for number in range(len(commands))]
    racers = [threading.Thread(target=repeat, args=pair) for pair in zip(commands, crashers, strict=True)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert codes == [0] * 32
    until(lambda: len(pool.processes()) == (3 if supervisor_of(pool) else 0))
    events = [word for word in pool.log().split() if word in ("started", "stopped")]
    assert events == (["started", "stopped"] * len(events))[: len(events)]


def test_start_waits_for_a_stop_that_is_under_way(pool, gate):
    pool.start(workers=1)
    pool.write(f"trap '' TERM; {gate.command}")
    gate.wait_until_reached()
    old = supervisor_of(pool)
    with pool.stopping("--grace", "1h"), pool.spawn("start", "-n", 1) as start:
        until(lambda: psutil.Process(start.pid).children(), "the new supervisor to be forked")
        assert supervisor_of(pool) == old
        gate.open()
        assert start.wait(WAIT_LIMIT) == 0
    assert supervisor_of(pool) not in (None, old)


def test_start_that_is_killed_midway_blocks_no_later_command(pool):
    (pool / "slow.py").write_text(
        "import os, time\nopen('importing', 'w').close()\nwhile not os.path.exists('go'): time.sleep(0.01)\nf = print"
    )
    with pool.spawn("start", "--call", "slow:f") as first:
        until((pool / "importing").exists)
        first.send_signal(signal.SIGKILL)
    with pool.spawn("start") as second:
        until(lambda: psutil.Process(second.pid).children(), "the second supervisor to be forked")
        (pool / "go").touch()
        assert b"already started" in second.communicate(timeout=WAIT_LIMIT)[1]
    pool.run("stop")
