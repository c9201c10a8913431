"""An idle pool sleeps, and a step of the wall clock upsets nothing."""

import time

import pytest
from harness import is_alive, kill, until
from pool_processes import holder, until_idle, workers_of

LONGER_THAN_ANY_POLL = 2.5


@pytest.mark.parametrize("seconds", [3600, -3600])
def test_wall_clock_steps(pool, gate, set_clock, seconds):
    pool.start("--timeout", "10m", workers=3)
    pool.write(f"{gate.command}; echo awake; {gate.command}")
    [first] = gate.wait_until_reached()
    set_clock(seconds)

    gate.let_through()
    gate.wait_until_reached(2)
    until(lambda: pool.stdout(1) == "awake\n")
    pool.write('{"command": "sleep 600", "timeout": 0.1}')
    timed_out = pool.reach(2, "failed")
    assert timed_out.reason == "timeout"
    assert round((timed_out.started_at.timestamp() - time.time()) / 3600) == seconds / 3600
    assert pool.run("status").stdout.splitlines()[-1] == "OK: 3/3"
    assert is_alive(first)

    kill(holder(pool, pool.client.show(1).worker))
    gate.wait_until_reached(3)
    assert not is_alive(first)
    set_clock(0)
    pool.run("stop")
    assert not pool.processes()
    assert [attempt.reason for attempt in pool.client.attempts(1)] == ["interrupted"] * 2


def test_pool_with_nothing_to_do_does_not_wake(pool, gate):
    """It has a past, a silent task, a paused queue, a schedule, a writer in mid-line, and one who has left."""
    pool.configure("on_finish = 'true'\n[queues.held]\n[schedules.daily]\nevery = '1d'\ncommand = 'true'")
    pool.start(workers=3)
    kill(holder(pool, 1))
    pool.shell("printf 'echo no newline' >> queue.fifo")
    pool.finish()
    pool.client.pause("held")
    pool.client.submit("true", queue="held")
    pool.write(gate.command)
    gate.wait_until_reached()
    with open(pool / "held.fifo", "wb", buffering=0) as writer:
        writer.write(b"half a line")
        until(lambda: len(workers_of(pool)) == 3)
        until_idle(pool, LONGER_THAN_ANY_POLL)
