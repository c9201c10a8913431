"""suspend, unsuspend, signal, send and edit reach an attempt that runs."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
from crash_injection import CrashInjector
from harness import WAIT_LIMIT, kill, until
from pool_processes import freeze, supervisor_of, workers_of
from short_tasks import ShortTasks

import ptaskd
from ptaskd.client import editing, requests
from ptaskd.client.session import Session
from ptaskd.config.paths import Paths
from ptaskd.pool.delivery import deliver

COUNT_SIGNALS = """
import signal
wanted = {signal.SIGRTMIN, signal.SIGRTMIN + 1}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while signal.sigwait(wanted) == signal.SIGRTMIN:
    print("got", flush=True)
"""
"""Real-time signals queue, so none that comes twice can hide behind the first."""


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def at_gate(pool, gate, command="", **options):
    """Submit a task that blocks, and return the PID of its shell."""
    before = len(gate.pids())
    pool.client.submit(command + gate.command, **options)
    return gate.wait_until_reached(before + 1)[-1]


def count_signals(pool, **options):
    task = pool.client.submit([sys.executable, "-c", COUNT_SIGNALS], **options)
    until(lambda: pool.stdout(task.id) == "ready\n")


def test_suspend_stops_every_process_and_keeps_the_worker(any_pool, gate):
    pool = any_pool
    pool.start(workers=1)
    at_gate(pool, gate, f"setsid bash -c '{gate.command}' & ")
    pids = gate.wait_until_reached(2)
    pool.client.submit("true")
    assert "would suspend 1 task" in pool.run("suspend", "--all", "--dry-run").stderr
    assert not pool.client.show(1).suspended

    assert "suspended 1 task" in pool.run("suspend", "--all").stderr
    until(lambda: all(map(is_stopped, pids)))
    shown = json.loads(pool.run("show", 1, "--json").stdout)
    assert (shown["state"], shown["suspended"], pool.state(2)) == ("running", True, "queued")

    assert [task.suspended for task in pool.client.unsuspend(1)] == [False]
    gate.open()
    assert [(task.state, task.attempts) for task in pool.finish()] == [("succeeded", 1)] * 2


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_call_that_is_suspended_as_its_import_ends_does_not_begin(pool, gate, is_killed):
    pool.start(workers=1)
    setup = ["bash", "-c", f"({gate.command}); mkdir {pool / 'imported'}"]
    executor = pool.client.executor(initializer=subprocess.run, initargs=[setup])
    assert executor.submit(os.mkdir, pool / "called").task_id == 1
    gate.wait_until_reached()
    [callee] = psutil.Process(workers_of(pool)[0]).children()
    pool.client.suspend(1)
    for process in (callee, *callee.children(recursive=True)):  # as if the import had ended just ahead of the signal
        process.resume()
    gate.open()
    until(lambda: (pool / "imported").exists() and not callee.children() and callee.status() != psutil.STATUS_RUNNING)
    assert pool.client.suspend(1)[0].suspended
    assert not (pool / "called").exists()
    if is_killed:
        callee.kill()
    else:
        pool.client.unsuspend(1)
    assert [task.state for task in pool.finish()] == ["failed" if is_killed else "succeeded"]
    assert (pool / "called").exists() != is_killed
    executor.shutdown()


def test_a_request_that_cannot_take_effect_says_why(pool, gate):
    pool.start(workers=1)
    at_gate(pool, gate)
    pool.client.submit("true")
    assert "task 2 is not running (its state is queued)" in pool.run("suspend", 1, 2, code=2).stderr
    assert not pool.client.show(1).suspended
    assert "submit it with --tty" in pool.run("send", 1, "yes", code=1).stderr
    assert "ptaskd signal USR1 1" in pool.run("signal", 1, "USR1", code=2).stderr
    assert "ptaskd signal TERM 1" in pool.run("signal", 1, code=2).stderr
    for call, complaint in (
        (lambda: pool.client.signal("USR3", 1), "did you mean 'USR"),
        (lambda: pool.client.signal(0, 1), "there is no signal 0"),
        (lambda: pool.client.send(1, "x" * 5000), "at most 4095"),
        (lambda: pool.client.suspend(state="queued"), "none of the selected tasks is running"),
        (lambda: pool.client.edit(1, timeout=5, priority=1), "is running"),
    ):
        with pytest.raises(ptaskd.UsageError, match=complaint):
            call()
    pool.client.suspend(1)
    with pytest.raises(ptaskd.PtaskdError, match="ptaskd unsuspend 1"):
        pool.client.signal("CONT", 1)


def test_a_timeout_stands_still_and_can_be_edited(pool, gate):
    pool.start(workers=3)
    for _ in range(3):
        at_gate(pool, gate, timeout=3600)
    pool.client.suspend(1, 3)
    ran_for = time.time() - pool.client.show(1).started_at.timestamp()
    pool.client.edit(1, timeout=ran_for + 1.5)
    pool.client.edit(2, 3, timeout=0.001)
    assert pool.reach(2, "failed").reason == "timeout"

    pool.client.submit(gate.command, timeout=2)  # when this has passed, so would the first task's
    pool.run("edit", 3, "--timeout", "1h")  # being suspended, it has outlived the short one
    pool.client.unsuspend(3)
    pool.reach(4, "failed")
    gate.open()
    pool.client.unsuspend(1)
    assert [task.state for task in pool.finish()] == ["succeeded", "failed", "succeeded", "failed"]


def test_of_two_edits_at_once_the_attempt_gets_the_one_that_was_stored_last(any_pool, gate, monkeypatch):
    pool = any_pool
    pool.start(workers=1)
    at_gate(pool, gate)

    def overtaken(*arguments):
        monkeypatch.setattr(editing, "change_limits", requests.change_limits)
        pool.client.edit(1, timeout="1h")
        return requests.change_limits(*arguments)

    monkeypatch.setattr(editing, "change_limits", overtaken)
    pool.client.edit(1, timeout=0.001)
    gate.open()
    assert [task.state for task in pool.finish()] == ["succeeded"]


def test_a_request_that_fails_for_several_tasks_names_each_on_one_line(pool, gate):
    pool.start(workers=3)
    for _ in range(3):
        at_gate(pool, gate)
    pool.client.suspend(1, 3)
    assert pool.run("signal", "CONT", "--all", code=1).stderr == (
        "ptaskd: it took effect for 1 of 3 tasks; "
        "task 1: it is suspended; to let it go on, use 'ptaskd unsuspend 1'; "
        "task 3: it is suspended; to let it go on, use 'ptaskd unsuspend 3'\n"
    )


def test_a_lowered_memory_limit_ends_the_attempt(pool):
    pool.start()
    pool.client.submit([sys.executable, "-uc", "import signal; data = b'x' * 50_000_000; print(); signal.pause()"])
    until(lambda: pool.stdout(1))
    pool.client.edit(1, max_memory="20M")
    assert pool.reach(1, "failed").reason == "memory"


def test_a_suspended_task_outlives_a_reload_and_its_supervisor(any_pool, gate):
    pool = any_pool
    pool.start()
    shell = at_gate(pool, gate)
    pool.client.suspend(1)
    pool.run("reload")
    kill(supervisor_of(pool))
    assert pool.client.show(1).suspended
    assert is_stopped(shell)
    pool.client.unsuspend(1)
    assert not is_stopped(shell)
    gate.open()
    assert pool.reach(1, "succeeded").attempts == 1


def test_cancel_and_stop_end_a_suspended_task_without_waiting_out_the_grace(pool, gate):
    pool.configure("grace = 3600")
    pool.start()
    for _ in range(2):
        at_gate(pool, gate)
    pool.client.suspend(all=True)
    assert [(task.state, task.suspended) for task in pool.client.cancel(1)] == [("cancelled", False)]
    with pool.spawn("stop", "--drain") as drain:
        assert b"ptaskd unsuspend 2" in drain.stderr.readline()
        pool.run("stop")
        assert drain.wait(WAIT_LIMIT) == 0
    pool.start()
    assert not is_stopped(gate.wait_until_reached(3)[-1])
    assert not pool.client.show(2).suspended


def test_requests_reach_another_host_once_and_in_order(host, gate):
    """The lease is so long that only a notification can wake the other host in time."""
    near, far = host("near", lease=3600), host("far", workers=2, lease=3600)
    count_signals(far, needs={"on_far": 1})
    far.client.submit("head -3 > typed", tty=True, needs={"on_far": 1}, cwd=far.directory)
    far.reach(2, "running")
    assert [task.suspended for task in near.client.suspend(all=True)] == [True, True]
    near.run("send", 2, "one", "-n", "$HOME")
    for line in ("", b"\xff three"):
        near.client.send(2, line)
        near.client.signal(signal.SIGRTMIN, 1)
    near.client.unsuspend(all=True)
    near.client.signal(signal.SIGRTMIN + 1, 1)
    assert [task.state for task in near.finish()] == ["succeeded"] * 2
    assert near.stdout(1) == "ready\ngot\ngot\n"
    assert (far / "typed").read_bytes() == b"one -n $HOME\n\n\xff three\n"


def test_a_request_that_is_repeated_for_a_frozen_worker_takes_effect_once(pool, monkeypatch):
    monkeypatch.setattr(requests, "_ANSWER_TIMEOUT", 0.1)
    pool.start(workers=1)
    count_signals(pool)
    freeze(worker := workers_of(pool)[0])
    try:
        for _ in range(2):
            with pytest.raises(ptaskd.PtaskdError, match="has not answered"):
                pool.client.signal(signal.SIGRTMIN, 1)
        with Session(Paths(pool.directory)) as session:
            unanswered = session.store.requests.pending()
    finally:
        os.kill(worker, signal.SIGCONT)
    monkeypatch.setattr(requests, "_ANSWER_TIMEOUT", WAIT_LIMIT)
    with Session(Paths(pool.directory)) as session:
        until(lambda: not session.store.requests.pending())
        assert len(unanswered) == 2
        deliver(session.store, session.slots, unanswered)  # as a dispatch does that has not seen the answers
    until(lambda: not (pool / ".ptaskd/slots/1.requests").exists())
    pool.client.signal(signal.SIGRTMIN + 1, 1)
    pool.reach(1, "succeeded")
    assert pool.stdout(1) == "ready\ngot\ngot\n"


def test_a_task_is_not_suspended_while_it_holds_the_lock_of_the_store(pool, gate):
    pool.start(workers=1)
    holder = "import fcntl, sys; file = open('.ptaskd/store.lock'); fcntl.flock(file, fcntl.LOCK_EX)"
    loop = "\nwhile True: time.sleep(0.05); fcntl.flock(file, fcntl.LOCK_UN); time.sleep(0.01); fcntl.flock(file, 2)"
    pool.client.submit([sys.executable, "-uc", f"import time; {holder}; print(){loop}"])
    until(lambda: pool.stdout(1))
    for _ in range(3):
        assert pool.client.suspend(1)[0].suspended
        assert not pool.client.unsuspend(1)[0].suspended


def test_a_task_that_runs_only_in_the_journal_is_reached(pool, gate, tmp_path):
    with closing(CrashInjector(pool, tmp_path / "injector", reserves=True)) as reserving_at_any_pace:
        reserving_at_any_pace.run("start", "-n", "1")
    short = ShortTasks(pool)
    short.watch()
    short.submit(["true", gate.command])
    [shell] = gate.wait_until_reached()
    assert [task.suspended for task in pool.client.suspend(2)] == [True]
    until(lambda: is_stopped(shell))
    pool.client.unsuspend(2)
    gate.open()
    short.finish()
    assert 2 in short.ever_reserved()
