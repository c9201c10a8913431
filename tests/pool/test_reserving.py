"""Reserving changes nothing that a user can count on: what starts next, and what a change holds back."""

import os
import signal

import pytest
from harness import until
from pool_processes import freeze, supervisor_of, until_idle
from short_tasks import CALL, ShortTasks


@pytest.fixture
def short(pool):
    return ShortTasks(pool)


def until_none_runs(short):
    until(lambda: not short.reserved() and not short.sql("SELECT 1 FROM tasks WHERE state = 'running'"))


def test_short_tasks_are_reserved_and_each_runs_once(short):
    short.start(workers=3)
    tasks = short.submit(["quick"] * 2000)
    short.finish()
    assert sorted(short.started()) == tasks
    assert short.charged() == {}
    assert len(short.ever_reserved()) > 1000
    assert short.sql("SELECT count(*) FROM tasks WHERE unmet <> 0") == [(0,)]


def test_nothing_starts_once_pause_has_returned(short, pool):
    short.start(workers=2)
    for _ in range(5):
        short.until_reserved()
        pool.client.pause()
        so_far = len(short.started())
        assert not short.reserved()
        until_none_runs(short)
        assert len(short.started()) <= so_far + 2  # each worker may have begun one that had not yet said so
        pool.client.resume()


def test_a_cancelled_task_does_not_start_though_it_was_reserved(short, pool):
    short.start(workers=2)
    spared = set()
    while len(spared) < 50:
        short.until_reserved()
        pool.client.cancel(state="queued")  # those that were reserved a moment ago may all have started by now
        unstarted = short.sql("SELECT id FROM tasks WHERE state = 'cancelled' AND attempts = 0")
        spared = short.ever_reserved().intersection(task for (task,) in unstarted)
    short.submit(["quick"])
    until(lambda: max(short.started()) > max(spared))
    assert not spared & set(short.started())


def test_an_edit_reaches_a_task_that_was_reserved(short, pool):
    short.start(workers=1)
    edited = []
    while not edited:
        edited = pool.client.edit(*short.until_reserved(), where={"state": "queued"}, command="fail")
    assert {task.state for task in pool.client.wait(*edited)} == {"failed"}


def test_a_task_of_higher_priority_is_next_once_submit_has_returned(short, pool):
    short.start(workers=1)
    short.submit(["nap"] * 5000)
    with short.caught():
        freeze(supervisor := supervisor_of(pool))  # or else it would close the list too, a moment later
    try:
        for _ in range(5):
            short.until_reserved()
            urgent = pool.client.submit("quick", priority=1).id
            so_far = len(short.started())
            pool.reach(urgent, "succeeded")
            assert short.started().index(urgent) <= so_far + 1
    finally:
        os.kill(supervisor, signal.SIGCONT)


def test_a_task_in_a_resumed_queue_goes_ahead_of_the_list(short, pool):
    short.start(workers=1, settings=f"[queues.other]\n{CALL}")
    pool.client.pause("other")
    urgent = pool.client.submit("quick", priority=1, queue="other").id
    short.submit(["nap"] * 3000)
    short.until_reserved()
    pool.client.resume("other")
    so_far = len(short.started())
    pool.reach(urgent, "succeeded")
    assert short.started().index(urgent) <= so_far + 1


def test_a_line_of_higher_priority_goes_ahead_of_the_list(short, pool):
    short.start(workers=1, settings=f"[queues.urgent]\n{CALL}priority = 1")
    short.submit(["nap"] * 3000)
    short.until_reserved()
    urgent = short.ids()[-1] + 1
    pool.write("quick", fifo="urgent.fifo")
    until(lambda: short.sql(f"SELECT 1 FROM tasks WHERE id = {urgent}"))
    so_far = len(short.started())
    pool.reach(urgent, "succeeded")
    assert short.started().index(urgent) <= so_far + 1


def test_no_task_waits_behind_a_slow_one_that_follows_a_thousand_quick_ones(short, gate):
    short.start(workers=2)
    tasks = short.submit([*["quick"] * 1000, f"sh {gate.command}", *["quick"] * 500])
    until(lambda: short.charged() == {tasks[1000]: (1, 0)}, "all but the slow task to succeed")
    assert len(short.ever_reserved()) > 500
    gate.open()


def test_slow_tasks_that_follow_quick_ones_fill_every_worker_and_the_list_goes_back(short, pool, gate):
    short.start(workers=4)
    short.submit([*["quick"] * 1000, *[f"sh {gate.command}"] * 20])
    gate.wait_until_reached(4)
    until(lambda: not short.reserved(), "the list to go back")
    assert len(short.ever_reserved()) > 500
    pool.client.scale(6)
    gate.wait_until_reached(6)
    until(lambda: sorted(short.charged().values()) == [(0, 0)] * 14 + [(1, 0)] * 6)
    gate.open()


def test_a_task_that_must_not_repeat_is_never_reserved(short):
    short.start(workers=2)
    tasks = short.submit([*["quick"] * 199, {"command": "quick", "on_interrupt": "fail"}] * 10)
    short.finish()
    assert len(short.ever_reserved()) > 500
    assert not short.ever_reserved() & set(tasks[199::200])


@pytest.mark.parametrize("command", [("stop", "--drain"), ("reload",), ("scale", 1)])
def test_workers_that_leave_give_the_list_back(short, pool, command):
    short.start(workers=3)
    short.submit(["nap"] * 1500)
    short.until_reserved()
    tasks = short.ids()
    pool.run(*command)
    if command[0] == "stop":
        assert short.sql("SELECT count(*) FROM tasks WHERE unmet <> 0 OR state = 'running'") == [(0,)]
        assert sorted(short.started()) == [task.id for task in pool.client.list(state="succeeded")]
        pool.start()
    short.finish()
    assert (sorted(short.started()), short.charged()) == (tasks, {})


def test_a_pool_that_has_reserved_stops_waking_when_it_is_idle(short, pool):
    short.start(workers=2)
    short.submit(["quick"] * 1000)
    short.finish()
    assert short.ever_reserved()
    until_idle(pool)
