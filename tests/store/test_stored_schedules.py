"""Which host's definition of a schedule is in force, and what becomes of a time."""

import time

import pytest
from harness import until
from stores import add, everything, run_next

from ptaskd.config.paths import Paths
from ptaskd.config.settings import parse_settings
from ptaskd.pool.schedules import define_schedules
from ptaskd.store.schedules import Schedules


def declare(store, host="a", is_start=False, **table):
    """With no keys, the host has no schedule."""
    settings = parse_settings(Paths("."), {"schedules": {"job": {"command": "true"} | table} if table else {}}, {})
    (schedules := Schedules(store, host)).declare(define_schedules(settings), is_start)
    return schedules


def next_handled(schedules):
    [handled] = until(lambda: schedules.handle(schedules.entries().values()))
    return handled


@pytest.fixture
def in_force(open_store, url):
    """Has a host declare a schedule, and returns the host and the timing that are then in force."""
    store = open_store(store=url)

    def after(host, **table):
        entry = declare(store, host, **table).entries().get("job")
        return entry and (entry.host, entry.timing.every or entry.timing.timezone)

    return after


def test_last_edit_is_in_force(in_force):
    assert [in_force(host, every=10) for host in "abc"] == [("a", 10)] * 3
    assert in_force("b", every=20) == ("b", 20)
    assert in_force("a", every=10) == ("b", 20), "a restart"
    assert in_force("d", every=10) == ("b", 20), "a new host with the old file"
    assert in_force("c", every=20) == ("b", 20)
    assert in_force("b") == ("c", 20)
    assert in_force("c", every=10) == ("c", 10), "the edit is undone"
    assert [in_force(host) for host in "cad"] == [("a", 10), ("d", 10), None]


def test_first_host_gives_the_zone(in_force, monkeypatch):
    for host, zone in [("b", "Asia/Tokyo"), ("a", "Europe/Berlin"), ("a", "UTC")]:
        monkeypatch.setenv("TZ", zone)
        assert in_force(host, cron="@daily") == ("b", "Asia/Tokyo")


def test_time_is_skipped_while_the_last_task_is_open(store):
    schedules = declare(store, every=0.1)
    assert [next_handled(schedules)[2:] for _ in range(2)] == [(1, None, None), (None, None, 1)]
    run_next(store)
    assert next_handled(schedules).task == 2
    assert next_handled(declare(store, every=0.1, overlap=True)).task == 3


def test_time_that_another_host_has_handled_gives_no_task(store):
    schedules = declare(store, every=0.1, overlap=True)
    seen = list(schedules.entries().values())
    next_handled(schedules)
    assert schedules.handle(seen) == []


def test_task_has_its_options(store):
    parent = add(store)
    next_handled(declare(store, every=0.1, command=["echo", "é"], queue="default", priority=3, after=parent))
    task = everything(store)[-1]
    assert (task.name, task.command, task.priority, task.after) == ("job", ["echo", "é"], 3, [parent])


@pytest.mark.parametrize("is_start", [True, False])
def test_without_catch_up_a_start_forgoes_a_time_and_a_reload_does_not(store, is_start):
    before = declare(store, every=0.1, catch_up=False).entries()["job"].progress
    until(lambda: time.time() > before.since + 0.1)
    after = declare(store, is_start=is_start, every=0.1, catch_up=False).entries()["job"].progress
    assert (after.since, after.handled_until > before.since + 0.1) == (before.since, is_start)
