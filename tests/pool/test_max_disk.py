"""`keep_failed` and `max_disk`."""

import os
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from harness import until
from pool_processes import until_asleep, workers_of
from stores import FAILURE, SUCCESS, add, draft, only, run_next

from ptaskd.config.paths import Paths
from ptaskd.config.settings import parse_settings
from ptaskd.errors import UsageError
from ptaskd.ipc.log import Log
from ptaskd.ipc.slots import SUPERVISOR, Slots
from ptaskd.pool.gates import is_pruning_behind
from ptaskd.pool.output_usage import OutputUsage
from ptaskd.pool.supervisor.disk_limit import DiskLimit

MEGABYTE = 1 << 20
NOISY = f"head -c {MEGABYTE} /dev/zero"


def configure(pool, settings):
    file = pool / "ptaskd.toml"
    pool.configure(f"{settings}\n{file.read_text() if file.exists() else ''}")


def ids(pool):
    return [task.id for task in pool.client.list()]


def size(pool, *patterns):
    try:
        return sum(path.stat().st_size for pattern in patterns for path in (pool / ".ptaskd").glob(pattern))
    except FileNotFoundError:
        return size(pool, *patterns)


def measured(store):
    list(store.disk_usage.refresh())
    return store.disk_usage.size().used


def test_keep_failed_is_for_failed_and_cancelled_tasks(store):
    _, failed, cancelled, parent = (add(store) for _ in range(4))
    store.changes.cancel(only(cancelled))
    for outcome in (SUCCESS, FAILURE, FAILURE):
        run_next(store, outcome)
    add(store, after_any=parent)
    assert store.pruning.expired(None, 0) == ([cancelled, failed], 0)
    due, wait = store.pruning.expired(0, 3600)
    assert (due, round(wait, -3)) == ([1], 4000)


def test_keep_failed_holds_after_a_reload(any_pool):
    pool = any_pool
    pool.start(workers=1)
    pool.write("true", "false", "true")
    pool.reach(3, "succeeded")
    configure(pool, 'keep_failed = "300ms"')
    pool.run("reload")
    until(lambda: ids(pool) == [1, 3])
    assert "pruned before any wait had reported it" in pool.run("wait", code=1).stderr
    pool.run("wait")


@pytest.mark.parametrize("settings", [{"max_disk": 20}, {"max_disk": "lots"}, {"log_format": "xml"}])
def test_bad_values_are_refused(tmp_path, settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        parse_settings(Paths(tmp_path), settings, {})


def test_the_oldest_go_first_but_no_parent_and_no_hook(any_pool):
    pool = any_pool
    configure(pool, 'max_disk = "12M"\non_finish = "echo $PTASKD_TASK_ID >> hooked"')
    (pool / "hooked").touch()
    pool.start(workers=1)
    with_child = pool.client.submit(NOISY)
    pool.client.submit("true", after=with_child.id, delay="1h")
    pool.client.submit_many([f"{NOISY}; false", NOISY] * 10)
    pool.reach(22, "succeeded")
    until(lambda: size(pool, "tasks.db*", "output/**/*") < 12 * MEGABYTE)
    kept = ids(pool)
    assert kept == [1, 2, *range(kept[2], 23)] and len(kept) >= 5
    until(lambda: set((pool / "hooked").read_text().split()) == {str(task) for task in (1, *range(3, 23))})


def test_an_idle_host_prunes_what_other_hosts_have_added(host):
    host("strict", 'max_disk = "1M"', lease=1)
    other = host("other", workers=0)
    for _ in range(2):  # the first lot may be seen by the measurement at the start
        other.client.cancel(other.client.submit_many([f": {'x' * 8000}"] * 200, delay="1h"))
        until(lambda: len(ids(other)) < 130, "the strict host to prune")


def test_a_warning_that_has_to_wait_does_not_put_off_pruning(store):
    paths = store._paths
    disk_limit = DiskLimit(SimpleNamespace(paths=paths, log=Log(paths.log)), store, MEGABYTE)

    def is_over_the_limit():
        disk_limit.enforce(active_at=time.monotonic())
        return disk_limit.problem

    for _ in range(2):  # the second warning is held back for a minute
        ids = store.enqueue.submit([draft(b"x" * 10_000)] * 150, durable=False)
        until(is_over_the_limit)
        store.changes.cancel(only(*ids))
        until(lambda: not is_over_the_limit(), "the pool to get under its limit")


def test_the_gate_is_closed_while_the_pool_outgrows_its_pruning(store):
    paths, limit = store._paths, 2 * MEGABYTE
    settings = parse_settings(paths, {"max_disk": limit}, {})
    disk_limit = DiskLimit(SimpleNamespace(paths=paths), store, limit)

    def is_open_after_a_step():
        disk_limit.enforce(active_at=time.monotonic())
        return not is_pruning_behind(paths, settings)

    until(lambda: disk_limit.enforce(active_at=0) is None)  # the first measurement may take several steps
    assert not is_pruning_behind(paths, settings)
    store.enqueue.submit([draft(b"x" * 10_000)] * 300, durable=False)
    store.changes.cancel(only(*range(1, 301)))
    until(lambda: not is_open_after_a_step())
    until(is_open_after_a_step)
    assert limit / 2 < measured(store) < limit


def test_open_tasks_do_not_keep_the_gate_closed_while_others_keep_ending(store):
    paths = store._paths
    disk_limit = DiskLimit(SimpleNamespace(paths=paths), store, 2 * MEGABYTE)
    until(lambda: disk_limit.enforce(active_at=0) is None)
    store.enqueue.submit([draft(b"x" * 10_000)] * 300, durable=False)

    def has_pruned(task):
        disk_limit.enforce(active_at=time.monotonic())
        return store.pruning.deleted([task])

    for task in (1, 2, 3):
        store.changes.cancel(only(task))
        until(partial(has_pruned, task))
        assert not os.path.exists(paths.pruning_mark)


def test_no_task_starts_behind_the_gate_and_a_new_supervisor_opens_it(pool):
    pool.configure('max_disk = "1G"')
    (paths := Paths(pool.directory)).create()
    (mark := Path(paths.pruning_mark)).touch()  # so the first task runs only after the supervisor's first look
    pool.start(workers=1)
    pool.reach(pool.client.submit("true").id, "succeeded")
    mark.touch()
    until_asleep(workers_of(pool))
    task = pool.client.submit("true")
    assert "being pruned" in pool.run("show", task.id).stdout
    assert " pruning " in pool.run("list").stdout
    pool.run("reload")
    pool.reach(task.id, "succeeded")


def test_a_stopped_pool_has_no_closed_gate(pool):
    pool.configure('max_disk = "1G"')
    pool.start(workers=1)
    mark = Path(Paths(pool.directory).pruning_mark)
    mark.touch()
    pool.run("stop")
    assert not mark.exists()
    mark.touch()  # as after a kill
    task = pool.client.submit("true")
    assert " pool down " in pool.run("list").stdout
    pool.start(workers=1)
    pool.reach(task.id, "succeeded")


def test_the_store_itself_shrinks(pool):
    pool.start(workers=1)
    pool.client.pause()
    pool.client.submit_many([f": {'x' * 8000}"] * 800)
    pool.client.cancel(all=True)
    pool.configure('max_disk = "3M"')
    pool.run("reload")
    until(lambda: size(pool, "tasks.db", "tasks.db-wal") < 3 * MEGABYTE)
    assert len(ids(pool)) > 200


def test_it_says_why_it_stays_over_and_then_sleeps(pool, gate):
    pool.configure('max_disk = "2M"')
    pool.start(workers=1)
    slots = Slots(Paths(pool.directory))
    pool.write(f"{gate.command}; {NOISY}; {NOISY}; {NOISY}; {gate.command}")
    gate.wait_until_reached()
    gate.let_through()
    [problem] = until(lambda: pool.client.health()["problems"])
    assert problem["check"] == "disk" and "open tasks" in problem["message"]
    assert pool.log().count("cannot get under max_disk") == 1
    gate.open()
    until(lambda: "under max_disk again" in pool.log() and pool.client.health()["ok"])
    assert ids(pool) == []
    supervisor = psutil.Process(slots.holder(SUPERVISOR))

    def sleeps():
        before = supervisor.num_ctx_switches()
        with pytest.raises(psutil.TimeoutExpired):
            supervisor.wait(1.2)
        return supervisor.num_ctx_switches() == before

    until(sleeps)


def test_results_outlast_the_limit_until_their_caller_has_had_time(any_pool):
    pool = any_pool
    configure(pool, 'max_disk = "1M"')
    pool.start(workers=1)
    with pool.client.executor() as executor:
        task = executor.submit(bytes, 3 * MEGABYTE).task_id
    until(lambda: "results of Python calls" in pool.log())
    assert len(pool.client.future(task).result()) == 3 * MEGABYTE


def test_the_size_follows_tasks_as_they_come_end_and_go(store):
    empty = measured(store)
    store.enqueue.submit([draft(b"x" * 1000)] * 2500, durable=False)
    queued = measured(store)
    assert 2_500_000 < queued - empty < 6_000_000
    run_next(store, SUCCESS._replace(stdout=b"x" * MEGABYTE))
    assert measured(store) - queued >= MEGABYTE
    assert MEGABYTE < store.disk_usage.of_tasks([1])[1] < MEGABYTE + 2000
    store.changes.cancel(only(*range(2, 2501)))
    before = measured(store)
    store.again().pruning.delete(range(1200, 2400))
    assert before - measured(store) > 1_100_000
    store.again().pruning.delete(range(1, 2501))
    assert measured(store) < empty + 50_000


def test_ended_output_is_measured_once(open_store, monkeypatch):
    store = open_store()
    paths, running = store._paths, add(store)
    for task in (running, 1001, 1002, 2001):
        os.makedirs(directory := paths.attempt_output(task, "token"))
        os.utime(os.path.dirname(directory), (0, 0))
    usage, listed, scandir = OutputUsage(paths, store.disk_usage), [], os.scandir
    list(usage.refresh())
    before = usage.size()
    with open(f"{paths.attempt_output(running, 'token')}/stdout.0", "wb") as file:
        file.write(bytes(MEGABYTE))
    os.mkdir(paths.attempt_output(1003, "token"))
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(os.path.basename(path)) or scandir(path))
    list(usage.refresh())
    assert sorted(listed) == ["1-token", "1003-token"]
    assert MEGABYTE <= usage.size() - before < MEGABYTE + 50_000
