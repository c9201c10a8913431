"""Several hosts with tasks so short that they reserve. Each test first sees, in the store, that they do."""

import json
import os
import select
import signal
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import psycopg
import pytest
from harness import WAIT_LIMIT, is_alive, kill, until
from pool_processes import freeze, holding, supervisor_of, until_asleep, workers_of
from stores import STOPPED

from ptaskd.config.paths import Paths
from ptaskd.ipc import journal
from ptaskd.ipc.scoreboard import Scoreboard

LEASE = 6
MANY = 6000
"""More tasks than any test lets run."""
NOTE = "echo $PTASKD_TASK_ID >> ../ran"


@pytest.fixture
def sql(url):
    with psycopg.connect(url, autocommit=True) as connection:
        yield lambda statement, *parameters: connection.execute(statement, parameters or None).fetchall()


@pytest.fixture
def reserved(sql):
    """The ids that the store has reserved for a pool's host."""

    def of(pool):
        rows = sql("SELECT tasks FROM reservations WHERE host = %s", pool.directory.name)
        return set(json.loads(rows[0][0])) if rows else set()

    return of


def ran(pool):
    """The id of each attempt that has run `NOTE` on any host, in order."""
    path = pool / "../ran"
    return [int(line) for line in path.read_text().split()] if path.exists() else []


def fill(pool, reserved, *hosts):
    pool.client.submit_many([NOTE] * MANY, cwd=pool.directory)
    for each in hosts or [pool]:
        until(lambda each=each: reserved(each), f"host {each.directory.name} to reserve")


def thaw(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGCONT)


def freeze_when(pool, pids, condition):
    """Freeze `pids` at a moment when none is changing the scoreboard and `condition` holds. Returns its value."""

    def try_once():
        with holding(Paths(pool.directory).scoreboard_lock):
            freeze(*pids)
        return condition() or thaw(*pids)

    return until(try_once, "the moment to freeze")


@contextmanager
def frozen_when(pool, pids, condition):
    try:
        yield freeze_when(pool, pids, condition)
    finally:
        thaw(*pids)


def processes_of(pool):
    return [supervisor_of(pool), *workers_of(pool)]


def look_at_scoreboard(pool):
    """The records of a frozen host's journal, and the ids in its ready list."""
    scoreboard = Scoreboard(Paths(pool.directory))
    scoreboard.require()
    try:
        contents = scoreboard.read(0, close=False)
    finally:
        scoreboard.close()
    return contents.records, {entry.id for entry in contents.listed}


def started(sql):
    return {task for (task,) in sql("SELECT id FROM tasks WHERE attempts > 0")}


def is_unlocked(sql):
    """Whether no session has the store's lock."""
    return not sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'")


def is_between_transactions(sql):
    """Whether the frozen clients have no transaction open. The server first has to read all that they have sent."""
    others = "FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
    with suppress(psutil.NoSuchProcess):
        if backends := [pid for (pid,) in sql(f"SELECT pid {others}")]:
            until_asleep(backends)
            return sql(f"SELECT DISTINCT state {others}") == [("idle",)]
    return False


def let_each_host_run_a_task(*pools):
    """A host that has run a task of a new queue has made several dispatches."""
    for pool in pools:
        task = pool.client.submit("true", queue="probe", needs={f"on_{pool.directory.name}": 1})
        pool.reach(task.id, "succeeded")


@pytest.mark.parametrize("change", [["pause", "default"], ["cancel", "--state", "queued"]], ids=["pause", "cancel"])
def test_no_task_starts_on_any_host_once_a_change_has_returned(host, reserved, sql, change):
    a, b = (host(name, "[queues.probe]", workers=2) for name in "ab")
    desk = host("desk", "[queues.probe]", workers=0)
    fill(desk, reserved, a, b)
    desk.run(*change)
    before = started(sql)
    assert not reserved(a) | reserved(b)
    let_each_host_run_a_task(a, b)
    until(lambda: not desk.client.list(state="running"))
    assert set(ran(a)) == {task for task in started(sql) if task <= MANY} <= before  # a claim may have been taken back
    assert len(before) < MANY


@pytest.mark.parametrize("change", [["pause", "default"], ["cancel", "--state", "queued"]], ids=["pause", "cancel"])
def test_change_waits_for_a_silent_host_whose_old_reservations_never_start(host, reserved, sql, change):
    a, desk = host("a", "[queues.probe]", workers=2, lease=LEASE), host("desk", "[queues.probe]", workers=0)
    fill(desk, reserved, a)
    with frozen_when(a, processes_of(a), lambda: is_between_transactions(sql) and look_at_scoreboard(a)[1]) as listed:
        assert listed <= reserved(a)
        assert "waiting for host a to give back" in desk.run(*change).stderr
        assert sql("SELECT seen_at + lease < extract(epoch FROM clock_timestamp()) FROM hosts") == [(True,)]
    let_each_host_run_a_task(a)
    assert not listed & (set(ran(a)) | started(sql))


def test_pause_holds_on_other_hosts_while_it_waits_and_resume_does_not_wait(host, reserved, sql):
    a, desk = host("a", workers=4, lease=3600), host("desk", workers=0)
    fill(desk, reserved, a)
    with frozen_when(a, processes_of(a), lambda: is_between_transactions(sql) and reserved(a)):
        with desk.spawn("pause") as pause:
            assert b"waiting for host a" in pause.stderr.readline()
            assert sql("SELECT paused FROM queues") == [(1,)]
            pause.kill()
        desk.run("resume")


def test_thawed_host_starts_none_of_its_old_reservations(host, reserved, sql):
    a = host("a", "[queues.probe]", workers=2, lease=LEASE)
    fill(a, reserved)
    with frozen_when(a, processes_of(a), lambda: look_at_scoreboard(a)[1]) as listed:
        b = host("b", "[queues.probe]", workers=1, lease=LEASE)
        until(lambda: listed <= set(ran(b)), "host b to run what host a had reserved")
        b.client.pause("default")
    let_each_host_run_a_task(a)
    until(lambda: not b.client.list(state="running"))
    assert sorted(task for task in ran(a) if task in listed) == sorted(listed)
    assert sql("SELECT host, number FROM attempts WHERE task = ANY(%s)", list(listed)) == [("b", 1)] * len(listed)


def test_task_of_higher_priority_is_next_on_the_host_that_submits_it(host, reserved, sql):
    """The host stands still during the submit, so its next start is the first after the submit has returned."""
    a = host("a")
    fill(a, reserved)
    with frozen_when(a, processes_of(a), lambda: is_unlocked(sql) and look_at_scoreboard(a)[1]):
        urgent = a.client.submit(NOTE, priority=1, cwd=a.directory).id
        begun = started(sql)
    until(lambda: urgent in ran(a))
    assert next(task for task in ran(a) if task not in begun) == urgent


def test_task_of_higher_priority_from_another_host_does_not_wait_for_the_backlog(host, reserved):
    a, desk = host("a", workers=4), host("desk", workers=0)
    fill(desk, reserved, a)
    desk.reach(desk.client.submit("true", priority=1).id, "succeeded")
    assert desk.state(MANY) == "queued"


def test_host_whose_tasks_turn_slow_gives_back_what_it_has_reserved(host, reserved, gate):
    a = host("a", lease=3600)
    a.client.submit_many([f"[ -e ../slow ] && mkdir ../first && {gate.command}; {NOTE}"] * MANY, cwd=a.directory)
    with frozen_when(a, processes_of(a), lambda: len(listed := look_at_scoreboard(a)[1]) > 1 and listed) as listed:
        (a / "../slow").touch()
    gate.wait_until_reached()
    b = host("b", workers=2, lease=3600)
    until(lambda: len(listed - set(ran(b))) <= 1, "host b to run all that host a had reserved but the slow one")
    assert not reserved(a)
    assert "b" in {b.client.show(task).host for task in listed}
    gate.open()


def test_journalled_end_never_runs_again_if_its_host_is_back_within_the_lease(host, reserved, sql):
    a, b = host("a", workers=4), host("b", workers=2)
    fill(a, reserved)

    def unrecorded_ends():
        if not is_unlocked(sql):  # this comes first, since a commit that is on its way would record them
            return None
        records, listed = look_at_scoreboard(a)
        ended = {record.task for record in records if type(record) is journal.End} - started(sql)
        return ended and listed and (ended, listed)

    pids = processes_of(a)
    ended, listed = freeze_when(a, pids, unrecorded_ends)
    kill(*pids)
    b.reach(max(listed | reserved(a)) + 50, "succeeded")  # it may have reserved more than it has listed
    assert ended | listed <= reserved(a)
    a.start(workers=2)
    until(lambda: listed <= set(ran(a)))
    a.client.pause()
    until(lambda: not a.client.list(state="running"))
    assert sorted(task for task in ran(a) if task in ended | listed) == sorted(ended | listed)
    states = sql("SELECT DISTINCT state, attempts, crashes FROM tasks WHERE id = ANY(%s)", list(ended | listed))
    assert states == [("succeeded", 1, 0)]


def test_frozen_supervisor_costs_no_running_task_and_new_tasks_run(host, reserved, gate, sql):
    """The worker that stands in for the short tasks is so busy at it that it has to renew the lease too."""
    a = host("a", workers=3, lease=LEASE)
    long = a.client.submit(gate.command).id
    [pid] = gate.wait_until_reached()
    fill(a, reserved)
    b = host("b", "[queues.probe]", lease=LEASE)
    with frozen_when(a, [supervisor_of(a)], lambda: reserved(a)):
        b.client.submit("true", queue="probe", priority=1, delay=1.4 * LEASE, needs={"on_b": 1}, wait=True)
        assert is_alive(pid)
        b.client.cancel(state="queued")
        a.reach(a.client.submit("true", needs={"on_a": 1}).id, "succeeded")
        gate.open()
        task = a.reach(long, "succeeded")
    assert (task.attempts, task.host) == (1, "a")
    assert len(ran(a)) == len(set(ran(a)))


def test_steady_submits_do_not_put_off_standing_in(host, sql):
    a = host("a")
    with frozen_when(a, [supervisor_of(a)], lambda: is_unlocked(sql)):
        until(lambda: a.client.submit("true") and a.state(1) == "succeeded", seconds=WAIT_LIMIT / 2)


def test_attempt_that_another_host_took_under_a_fresh_lease_is_ended(host, gate, open_store, url):
    """A step of the server's clock makes a host look silent that has renewed in time."""
    a = host("a", lease=LEASE)
    a.write(gate.command)
    [first] = gate.wait_until_reached()
    other = open_store("other", store=url, host="other")
    other.attempts.finish(*other.attempts.running("a"), STOPPED)
    until(lambda: not is_alive(first))
    gate.open()
    assert [(task.state, task.attempts) for task in a.finish()] == [("succeeded", 2)]


def test_pool_that_has_lost_its_name_starts_nothing(host, make_pool, reserved, sql):
    first, second = host("a", lease=LEASE), make_pool("second")
    second.configure((first / "ptaskd.toml").read_text())
    with frozen_when(first, processes_of(first), lambda: is_between_transactions(sql)):
        until(lambda: sql("SELECT 1 FROM hosts WHERE seen_at + lease < extract(epoch FROM now())"))
        second.start(workers=4)
    until(lambda: "another pool uses this store" in first.log())
    written = 0

    def have_all_succeeded():
        return sql("SELECT count(*) FROM tasks WHERE state = 'succeeded'") == [(written,)]

    def is_reserving():
        """The lines may all have run between two looks, so this writes more."""
        nonlocal written
        if have_all_succeeded():
            first.write(*["echo $PTASKD_DIR >> ../ran"] * 300)
            written += 300
        return reserved(first)

    until(is_reserving)
    until(have_all_succeeded)
    assert (first / "../ran").read_text().split() == [str(second.directory)] * written


def test_no_host_reserves_while_a_host_of_the_release_is_live(host, reserved, sql):
    """The store knows such a host by its having no row in `host_code`. tests/compat runs the release itself."""
    a = host("a", workers=2)
    fill(a, reserved)
    sql("INSERT INTO hosts VALUES ('old', 'old', 1, '{}', 3600, extract(epoch FROM now())) RETURNING name")
    until(lambda: is_unlocked(sql) and not reserved(a))
    enough = len(ran(a)) + 200
    until(lambda: reserved(a) or len(ran(a)) >= enough)
    assert len(ran(a)) >= enough and not reserved(a)
    sql("UPDATE hosts SET seen_at = NULL WHERE name = 'old' RETURNING name")
    until(lambda: reserved(a))


def test_idle_hosts_do_not_wake_each_other(host, reserved, relay):
    a, b = (host(name, workers=2, lease=3600, relayed=True) for name in "ab")
    fill(a, reserved, a, b)
    a.client.cancel(all=True)

    def is_quiet():
        before = relay.round_trips
        time.sleep(1.5)
        return relay.round_trips == before

    until(is_quiet, "both hosts to leave the server alone")


@pytest.mark.parametrize("event", ["stop", "reload", "supervisor dies", "supervisor freezes", "silence"])
def test_host_with_64_workers_holds_at_most_4_connections(host, reserved, relay, gate, sql, event):
    a, desk = host("a", workers=64, lease=2 * LEASE, relayed=True), host("desk", workers=0)
    desk.client.submit_many([gate.command] * 32)
    pids, supervisor = gate.wait_until_reached(32), supervisor_of(a)
    fill(desk, reserved, a)
    with counting_connections(relay) as counts:
        if event == "stop":
            a.run("stop")
        elif event == "reload":
            a.run("reload")
        elif event == "supervisor dies":
            kill(supervisor)
            until(lambda: len(workers_of(a)) == 32)
        elif event == "supervisor freezes":
            with frozen_when(a, [supervisor], lambda: is_unlocked(sql)):
                [(seen_at,)] = sql("SELECT seen_at FROM hosts")
                until(lambda: sql("SELECT 1 FROM hosts WHERE seen_at > %s + 1", seen_at), "a worker to renew")
        else:
            relay.freeze()
            until(lambda: not any(map(is_alive, pids)), "the lease to be given up")
            relay.heal()
        gate.open()
        if event != "stop":
            until(lambda: not sql("SELECT 1 FROM tasks WHERE id <= 32 AND state <> 'succeeded'"))
    assert 1 <= max(counts) <= 4


@contextmanager
def counting_connections(relay):
    """Gives a list that gets the number of the relay's clients, every few milliseconds."""
    counts, done = [], threading.Event()

    def watch():
        while not done.wait(0.005):
            counts.append(count_clients(relay))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield counts
    finally:
        done.set()
        watcher.join()


def count_clients(relay):
    """A frozen relay does not notice a client that has hung up, so the kernel is asked about each of its sockets."""
    poller, accepted = select.poll(), 0
    for each in list(relay._sockets):
        with suppress(OSError, ValueError):
            if each.getsockname() == relay._listener.getsockname():
                poller.register(each, select.POLLRDHUP)
                accepted += 1
    return accepted - len(poller.poll(0))
