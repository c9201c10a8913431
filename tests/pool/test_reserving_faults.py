"""Kills, reboots and damage, at a moment when results are only in the journal and tasks wait in the ready list."""

import os
import random
import signal
from collections import Counter
from pathlib import Path

import pytest
from harness import kill, until
from pool_processes import freeze, supervisor_of, workers_of
from short_tasks import ShortTasks

from ptaskd.ipc import scoreboard


@pytest.fixture
def short(pool):
    """Two workers are busy with short tasks."""
    made = ShortTasks(pool)
    made.start(workers=2)
    made.submit(["nap"] * 1000)
    return made


def kill_everything(short):
    with short.caught() as moment:
        kill(*(process.pid for process in short.pool.processes()))
    return moment


def change_scoreboard(short, change):
    path = Path(short.paths.scoreboard)
    content = bytearray(path.read_bytes())
    change(content)
    path.write_bytes(content)


def reboot(short):
    """The scoreboard now names another boot than this one."""

    def change(content):
        content[8 * scoreboard._BOOT] ^= 1

    change_scoreboard(short, change)


def delete_scoreboard(short):
    os.unlink(short.paths.scoreboard)


def repeated(short):
    """Wait until all tasks have succeeded, and return those that started twice."""
    short.finish()
    starts = Counter(short.started())
    assert sorted(starts) == short.ids()
    assert short.sql("SELECT DISTINCT state, unmet FROM tasks") == [("succeeded", 0)]
    assert max(starts.values()) <= 2
    return {task for task, count in starts.items() if count == 2}


def assert_only_these_crashed(short, tasks):
    assert repeated(short) == tasks
    assert short.charged() == dict.fromkeys(tasks, (2, 1))


def test_killed_workers_cost_only_the_attempts_that_they_were_running(short, pool):
    with short.caught() as moment:
        kill(*workers_of(pool))
    assert_only_these_crashed(short, moment.running)


def test_a_killed_supervisor_costs_no_attempt_and_no_entry_is_taken_without_it(short, pool):
    with short.caught() as moment:
        kill(supervisor_of(pool))
    until(lambda: not workers_of(pool))
    assert not moment.untaken & set(short.started())
    assert short.charged().keys() == set(short.ids()) - set(short.started())
    assert not short.reserved()
    pool.start()
    assert_only_these_crashed(short, set())


def test_workers_go_on_reserving_and_recording_beside_a_frozen_supervisor(short, pool):
    with short.caught():
        freeze(supervisor := supervisor_of(pool))
    try:
        assert_only_these_crashed(short, set())
    finally:
        os.kill(supervisor, signal.SIGCONT)


@pytest.mark.parametrize(("rebooted", "stop_first"), [(False, False), (True, False), (True, True)])
def test_the_journal_outlives_the_whole_pool(short, pool, rebooted, stop_first):
    moment = kill_everything(short)
    if rebooted:
        reboot(short)
    if stop_first:
        pool.run("stop", code=None)
    pool.start()
    assert_only_these_crashed(short, moment.running)


def test_a_copy_of_a_killed_pool_has_its_journal(short, pool, make_pool):
    moment = kill_everything(short)
    copy = make_pool("copy")
    pool.shell(f"cp -a . {copy.directory}")
    copy.start()
    assert_only_these_crashed(ShortTasks(copy), moment.running)


def test_a_torn_journal_counts_up_to_the_tear_and_loses_no_task(short, pool):
    moment = kill_everything(short)

    def tear(content):
        words = memoryview(content)[:256].cast("Q")
        [(recorded,)] = short.sql("SELECT position FROM reservations")
        middle = (recorded + (words[scoreboard._CURSOR] >> scoreboard._LIST_BITS)) // 2
        content[scoreboard._JOURNAL_START + middle - words[scoreboard._JOURNAL_BASE]] ^= 0xFF

    change_scoreboard(short, tear)
    reboot(short)
    unrecorded = short.charged().keys() & set(short.started())
    pool.start()
    assert moment.running <= repeated(short) <= unrecorded


@pytest.mark.parametrize("damage", ["deleted", "emptied", "zeroed", "noise"])
def test_a_lost_scoreboard_costs_only_what_was_not_recorded(short, pool, damage):
    moment = kill_everything(short)
    path = Path(short.paths.scoreboard)
    size = path.stat().st_size
    if damage == "deleted":
        path.unlink()
    else:
        noise = path.read_bytes()[:8] + random.Random(1).randbytes(size - 8)
        path.write_bytes({"emptied": b"", "zeroed": bytes(size), "noise": noise}[damage])
    unrecorded = short.charged().keys() & set(short.started())
    pool.start()
    assert repeated(short) == unrecorded
    assert not moment.untaken & short.charged().keys()


def test_a_scoreboard_that_is_deleted_under_a_running_pool_costs_nothing(short):
    with short.caught():
        delete_scoreboard(short)
    until(lambda: os.path.exists(short.paths.scoreboard))
    assert_only_these_crashed(short, set())


@pytest.mark.long
def test_cancel_holds_tasks_back_while_the_scoreboard_is_deleted(short, pool):
    short.submit(["nap"] * 40_000)  # cancel takes about 10 s here, and they must outlast that
    with short.caught():
        freeze(supervisor := supervisor_of(pool))  # so that it cannot put the file back
        delete_scoreboard(short)
    try:
        until(short.reserved)
        pool.client.cancel(state="queued")
        until(lambda: not short.reserved())
    finally:
        os.kill(supervisor, signal.SIGCONT)
    short.finish()
    cancelled = {task.id for task in pool.client.list(state="cancelled")}
    assert cancelled
    assert not cancelled & set(short.started())


@pytest.mark.parametrize("fault", [reboot, delete_scoreboard])
def test_a_dependency_that_is_added_to_a_reserved_task_of_a_dead_pool_holds(short, pool, fault):
    child = max(kill_everything(short).untaken)
    [parent] = short.submit(["quick"])  # the last of the others may be in the list, and so be the child
    fault(short)
    pool.client.edit(child, after=parent)
    pool.start()
    short.finish()
    assert short.started().index(child) > short.started().index(parent)


def test_a_task_that_must_not_repeat_fails_after_a_kill_even_if_the_journal_is_lost(pool, gate):
    short = ShortTasks(pool)
    short.start(workers=1)
    once = {"command": f"sh {gate.command}", "on_interrupt": "fail"}
    task = short.submit([*["quick"] * 1000, once, *["quick"] * 10])[1000]
    gate.wait_until_reached()
    kill(*(process.pid for process in pool.processes()))
    delete_scoreboard(short)
    pool.start()
    short.finish()
    assert len(short.ever_reserved()) > 500
    assert (pool.client.show(task).reason, short.started().count(task)) == ("interrupted", 1)
