"""Hosts that die, freeze or are cut off, and a server that goes away."""

import os
import signal
from contextlib import contextmanager, suppress

import pytest
from harness import WAIT_LIMIT, is_alive, kill, until

from ptaskd.client.session import Session
from ptaskd.client.wait import Waiter
from ptaskd.config.paths import Paths
from ptaskd.errors import StoreAway
from ptaskd.model.task import Selection

LEASE = 6
SKEW = "import time\nreal = time.time\ntime.time = lambda: real() + {}\n"


@contextmanager
def frozen(pids):
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def pids_of(pool):
    return [process.pid for process in pool.processes()]


def history(pool, task):
    return [(attempt.host, attempt.reason) for attempt in pool.client.attempts(task)]


def tallies(server, url):
    return server.sql("SELECT sum(failures)::int, sum(crashes)::int FROM tasks", url)[0]


def test_tasks_of_a_dead_host_run_elsewhere_once_its_lease_ends(host, gate, server, url):
    a = host("a", lease=LEASE)
    a.write(gate.command)
    gate.wait_until_reached()
    b = host("b", lease=LEASE)
    kill(*pids_of(a))
    gate.wait_until_reached(2)
    gate.open()
    assert b.finish()[0].state == "succeeded"
    first, second = b.client.attempts(1)
    assert (first.host, first.reason, second.host) == ("a", "interrupted", "b")
    assert (second.started_at - first.started_at).total_seconds() >= LEASE
    assert tallies(server, url) == (0, 0)
    assert "Host a: down" in b.run("status").stdout


@pytest.mark.parametrize("fault", ["freeze", "cut"])
def test_host_that_is_cut_off_ends_its_task_before_another_starts_it(host, gate, relay, fault):
    a = host("a", lease=LEASE, relayed=True)
    a.write(f"trap '' TERM; exec 9> ../alone; flock -n 9 || exit 99; {gate.command}")
    [first] = gate.wait_until_reached()
    b = host("b", lease=LEASE)
    getattr(relay, fault)()
    a.write("true")
    gate.wait_until_reached(2)
    assert not is_alive(first)
    relay.heal()
    assert b.reach(2, "succeeded").host == "a"
    gate.open()
    b.finish()
    assert history(b, 1) == [("a", "interrupted"), ("b", None)]


def test_resumed_host_gives_up_its_expired_attempts(host, gate):
    a = host("a", workers=2, lease=LEASE)
    a.write(gate.command, gate.command)
    gate.wait_until_reached(2)
    b = host("b", workers=2, lease=LEASE)
    with frozen([a.supervisor(), *a.workers()]):
        gate.let_through()
        until(lambda: sum(map(is_alive, gate.pids()[:2])) == 1)
        gate.wait_until_reached(4)
    until(lambda: not any(map(is_alive, gate.pids()[:2])))
    until(lambda: a.log().count("already had an ending") == 2)
    assert [(task.state, task.host) for task in b.client.list()] == [("running", "b")] * 2
    gate.open()
    b.finish()
    assert history(b, 1) == history(b, 2) == [("a", "interrupted"), ("b", None)]


def test_task_outlives_its_supervisor_and_the_lease(host, gate):
    a = host("a", lease=LEASE)
    a.write(gate.command)
    gate.wait_until_reached()
    b = host("b", lease=LEASE)
    kill(a.supervisor())
    b.client.submit("true", delay=1.4 * LEASE, wait=True)
    gate.open()
    b.finish()
    assert history(b, 1) == [("a", None)]


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_short_outage_disturbs_nothing(host, gate, server, mode):
    a = host("a", workers=2)
    a.write(*[f"{gate.command}; echo kept"] * 2)
    gate.wait_until_reached(2)
    server.stop(mode)
    gate.let_through()
    until(lambda: "cannot reach" in a.log())
    a.write(*["# " + "more than a pipe holds " * 40] * 4000, "echo late")
    with pytest.raises(StoreAway):
        a.client.submit("true")
    server.start()
    a.reach(3, "succeeded")
    gate.open()
    assert [(task.attempts, a.stdout(task)) for task in a.finish()] == [(1, "kept\n"), (1, "kept\n"), (1, "late\n")]
    until(lambda: "the trouble is over" in a.log())


def test_wait_outlasts_an_outage(host, gate, server):
    a, steps = host("a"), [server.stop, lambda: None, server.start, gate.open]
    task = a.client.submit(gate.command)
    with Session(Paths(a.directory)) as session:
        Waiter(session, WAIT_LIMIT, lambda *_: steps and steps.pop(0)()).wait(Selection(ids=(task.id,)))
    assert history(a, task) == [("a", None)]


def test_silent_network_blocks_neither_writers_nor_stop(host, relay):
    a = host("a", lease=LEASE, relayed=True)
    relay.freeze()
    a.write(*["# " + "more than a pipe holds " * 40] * 8000, "echo kept")
    until(lambda: "does not answer" in a.log())
    a.run("stop")
    relay.heal()
    a.start()
    assert [a.stdout(task) for task in a.finish()] == ["kept\n"]


def test_long_outage_costs_no_retry_or_result(host, gate, server, url):
    a, _ = host("a", lease=LEASE), host("b", lease=LEASE)
    a.write(gate.command, gate.command)
    pids = gate.wait_until_reached(2)
    server.stop()
    gate.let_through()
    until(lambda: not any(map(is_alive, pids)))
    gate.open()
    server.start()
    assert sorted((task.state, task.attempts) for task in a.finish()) == [("succeeded", 1), ("succeeded", 2)]
    assert tallies(server, url) == (0, 0)


def test_result_outlives_a_stop_during_an_outage(host, gate, server):
    a = host("a")
    a.write(f"{gate.command}; echo kept")
    [pid] = gate.wait_until_reached()
    server.stop()
    gate.open()
    until(lambda: not is_alive(pid))
    a.run("stop")
    server.start()
    a.start()
    assert [(task.attempts, a.stdout(task)) for task in a.finish()] == [(1, "kept\n")]


@pytest.mark.parametrize("fault", ["lose reply", "lose request"])
def test_broken_commit_makes_no_double_task_and_no_double_attempt(host, relay, fault):
    a = host("a", relayed=True)
    for marker, line in [(b"line-one", "echo line-one >> ran"), (b"line-two", "echo line-'two' | tee -a ran")]:
        relay.trap(marker, fault)
        tasks = a.finish(line)
        assert relay.triggered.wait(WAIT_LIMIT)
    assert [(task.state, task.attempts) for task in tasks] == [("succeeded", 1)] * 2
    assert (a / "ran").read_text() == "line-one\nline-two\n"


def test_host_cut_off_in_a_transaction_stalls_others_briefly(host, relay):
    a, b = host("a", workers=3, lease=LEASE, relayed=True), host("b", lease=LEASE)
    relay.trap(b"from-a", "freeze")
    a.write("echo from-a")
    assert relay.triggered.wait(WAIT_LIMIT)
    assert [task.command for task in b.finish("echo from-b")] == ["echo from-b"]
    relay.heal()
    assert [task.command for task in a.finish()] == ["echo from-b", "echo from-a"]


def test_clocks_of_hosts_may_differ(host, gate):
    pools = [host("behind", workers=0, lease=LEASE), host("ahead", workers=0, lease=LEASE)]
    for pool, hours in zip(pools, (-5, 5), strict=True):
        (pool / "sitecustomize.py").write_text(SKEW.format(hours * 3600))
        pool.env["PYTHONPATH"] = str(pool.directory)
        pool.start(workers=2)
        pool.client.submit(gate.command, needs={f"on_{pool.directory.name}": 1})
    late = pools[0].reach(pools[0].submit("--delay", 1.2 * LEASE, "true"), "succeeded")
    assert 1.2 * LEASE <= (late.started_at - late.submitted_at).total_seconds() < 3600
    gate.open()
    assert [task.attempts for task in pools[1].finish()] == [1, 1, 1]
