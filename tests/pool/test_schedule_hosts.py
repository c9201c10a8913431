"""Three hosts have one schedule, and each of its times gives one task."""

import time

import pytest
from harness import kill, until

from ptaskd.client.session import Session
from ptaskd.config.paths import Paths


def table(command, cron="* * * * * *"):
    return f"[schedules.job]\ncron = '{cron}'\ncommand = '{command}'\noverlap = true\n"


def let_a_day_pass(pool):
    """The clock is the server's, so this moves the schedules back instead."""
    with Session(Paths(pool.directory)) as session, session.store.transaction() as transaction:
        transaction.run("UPDATE schedules SET handled_until = handled_until - 86400")
        transaction.wake_supervisor = True


def test_each_time_gives_one_task(host):
    """The hosts disagree on the command. The lease is so long that only their alarms wake them."""
    pools = [host(name, table(f"echo {name}"), lease=3600) for name in "abc"]
    desk = host("desk", workers=0)
    [shown] = desk.client.schedules()
    assert (shown["defined_by"], shown["differing_hosts"], shown["active"]) == ("c", ["a", "b"], True)
    assert "job follows host c" in desk.run("schedules").stderr
    before = len(desk.client.list())
    until(lambda: len(desk.client.list()) >= before + 2)
    pools[2].run("stop")
    kill(*(process.pid for process in pools[1].processes()))
    count = len(desk.client.list())
    until(lambda: len(desk.client.list()) > count)
    pools[0].run("stop")

    tasks = desk.client.list()
    assert {task.command for task in tasks[before:]} == {"echo c"}
    assert len({int(task.submitted_at.timestamp()) for task in tasks}) == len(tasks)


def test_hosts_in_different_zones_follow_the_first(host):
    pools = [host(name, table("true", "30 2 * * *"), workers=0) for name in "abc"]
    for pool, zone in zip(pools, ["Asia/Tokyo", "Asia/Kolkata", "UTC"], strict=True):
        pool.env["TZ"] = zone
        pool.start(workers=1)
    assert ["follows host a" in pool.log() for pool in pools] == [False, True, True]
    pools[0].run("stop")
    let_a_day_pass(pools[1])
    until(lambda: pools[1].client.list())
    for pool in pools[1:]:
        pool.run("stop")
    [shown] = pools[2].client.schedules()
    assert (shown["timezone"], shown["last_at"][11:16], shown["next_at"][11:16]) == ("Asia/Tokyo", "17:30", "17:30")
    assert (len(pools[2].client.list()), shown["active"]) == (1, False)


def test_outage_of_the_store_gives_one_task_for_its_times(host, relay):
    pool, desk = host("a", table("true"), lease=3600, relayed=True), host("desk", workers=0)
    relay.cut()
    until(lambda: "keeps trying" in pool.log())
    cut_at = time.time()
    until(lambda: time.time() > cut_at + 2.1, "two times to pass")
    before, healed_at = len(desk.client.list()), time.time()
    relay.heal()
    until(lambda: len(desk.client.list()) > before)
    pool.run("stop")
    seconds = [int(task.submitted_at.timestamp()) for task in desk.client.list()[before:]]
    assert len(set(seconds)) == len(seconds) and seconds[0] >= int(healed_at)


@pytest.mark.parametrize("fault", ["lose request", "lose reply"])
def test_commit_that_is_cut_off_gives_one_task(host, relay, fault):
    pool, desk = host("a", table("true", "@daily"), lease=3600, relayed=True), host("desk", workers=0)
    relay.trap(b"INSERT INTO schedules", fault)
    let_a_day_pass(desk)
    desk.reach(1, "succeeded")
    pool.run("stop")
    assert (relay.triggered.is_set(), len(desk.client.list())) == (True, 1)
