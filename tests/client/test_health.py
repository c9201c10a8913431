"""Each problem that `health` knows is provoked in a real pool, and what only looks like one raises no alarm."""

import fcntl
import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psycopg
import pytest
from harness import WAIT_LIMIT, kill, until
from pool_processes import descriptors_of, freeze, holder, supervisor_of, until_asleep, until_idle, workers_of

from ptaskd.config.paths import REPAIR_TIMEOUT, Paths
from ptaskd.ipc.wakeup import WakeupPipe
from ptaskd.model.health import Activity, Facts, Startable, StoreFacts, WorkerFacts
from ptaskd.report import health
from ptaskd.store.postgres.session import lock_key


def problems(pool):
    """The messages of each check that fails."""
    found = {}
    for problem in pool.client.health()["problems"]:
        found[problem["check"]] = found.get(problem["check"], "") + problem["message"]
    return found


def until_fails(pool, check):
    return until(lambda: problems(pool).get(check), f"the check {check} to fail")


def until_well(pool):
    until(lambda: pool.client.health()["ok"], "the pool to be well")


def sql(pool, statement):
    """Change the store behind the pool's back, so that nothing wakes."""
    with closing(sqlite3.connect(pool / ".ptaskd/tasks.db", isolation_level=None)) as connection:
        connection.execute(statement)


@contextmanager
def frozen(*pids):
    until_asleep(pids)
    freeze(*pids)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


@contextmanager
def program(pool, source):
    """Another program, which has run `source` and then sleeps."""
    command = [sys.executable, "-S", "-c", f"import fcntl, sqlite3\n{source}\nprint(flush=True)\ninput()"]
    with subprocess.Popen(command, cwd=pool.directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process.pid
        finally:
            process.kill()


@pytest.fixture
def impatient(monkeypatch):
    """Any wait is too long, so that a test need not let seconds pass."""
    monkeypatch.setattr(health, "LONGEST_WAIT", 0)


@pytest.fixture
def unhurried(monkeypatch):
    """A pool or a server that gets no CPU for a moment is not at fault. The watch still ends as soon as all moves."""
    monkeypatch.setattr("ptaskd.client.health._SECONDS_FOR_STORE", WAIT_LIMIT)
    monkeypatch.setattr("ptaskd.client.health._SECONDS_TO_WATCH", 5)


@pytest.fixture
def impatient_with_work(monkeypatch, unhurried):
    """Like `impatient`, but a session keeps its usual time, since each is idle between two of its statements."""
    usual, idle_session = health.LONGEST_WAIT, health._idle_session
    monkeypatch.setattr(health, "LONGEST_WAIT", 0)
    monkeypatch.setattr(health, "_idle_session", lambda store: idle_session(store._replace(now=store.now - usual)))


# The command


def test_a_pool_that_is_missing_stopped_or_well(pool):
    assert "there is no pool" in pool.run("health", code=3).stdout
    assert pool.client.status() == json.loads(pool.run("-C", pool.directory, "status", "--json", code=3).stdout)
    pool.start()
    assert pool.run("health").stdout == "OK\n"
    assert pool.client.health() == {"ok": True, "state": "ok", "problems": []}
    assert pool.client.status() == pool.status()
    pool.run("stop")
    assert json.loads(pool.run("health", "--json", code=3).stdout) == {
        "ok": False,
        "state": "down",
        "problems": [{"check": "supervisor", "message": "the pool is not running; run 'ptaskd start'"}],
    }


def test_every_view_has_the_same_finding_for_a_frozen_busy_worker(pool, gate):
    pool.start(workers=1)
    pool.write(gate.command)
    gate.wait_until_reached()
    with frozen(worker := holder(pool, 1)):
        message = f"a worker, process {worker}, is suspended; run 'kill -CONT {worker}'"
        assert pool.run("health", code=1).stdout == f"workers: {message}\n"
        status = pool.run("status")
        assert (status.stdout.splitlines()[-1], status.stderr) == ("FAILING: 1/1", f"ptaskd: {message}\n")
        frame = pool.run("top").stdout
        assert "FAILING: 1/1" in frame and message in frame
        metrics = pool.run("metrics").stdout.splitlines()
    assert {"ptaskd_up 1", "ptaskd_healthy 0", 'ptaskd_problem{health_check="workers"} 1'} <= set(metrics)
    assert 'ptaskd_problem{health_check="disk"} 0' in metrics
    until_well(pool)


# Problems


def test_a_ready_task_beside_idle_workers(pool):
    pool.start()
    pool.client.pause()
    pool.client.submit("echo secret")
    until_idle(pool)
    sql(pool, "UPDATE tasks SET submitted_at = submitted_at - 600")
    assert problems(pool) == {}
    sql(pool, "UPDATE queues SET paused = 0")
    found = problems(pool)
    assert list(found) == ["dispatch"]
    assert found["dispatch"].startswith("task 1 has been ready for 10m") and "2 idle workers" in found["dispatch"]
    pool.run("reload")
    pool.reach(1, "succeeded")


def test_a_frozen_supervisor_and_the_lines_that_wait_for_it(pool, gate, impatient):
    pool.start(workers=1)
    pool.write(gate.command)
    gate.wait_until_reached()
    until_idle(pool)
    with frozen(supervisor := supervisor_of(pool)):
        assert problems(pool) == {
            "supervisor": f"the supervisor, process {supervisor}, is suspended; run 'kill -CONT {supervisor}'"
        }
        with open(pool / ".ptaskd/spool/default.a", "ab") as spool:
            spool.write(b"half a line")
            spool.flush()
            assert "intake" not in problems(pool)
            spool.write(b"\n")
        assert "lines for the queue default have waited" in problems(pool)["intake"]
    pool.client.scale(1)
    until_well(pool)


def test_it_does_not_wait_for_a_frozen_supervisor_to_restore_a_file(pool, monkeypatch):
    pool.start(workers=1)
    waits, wait_for_repair = [], Paths.wait_for_repair

    def noted_wait(paths, timeout=REPAIR_TIMEOUT):
        waits.append(timeout)
        wait_for_repair(paths, timeout)

    with frozen(supervisor_of(pool)):
        (pool / ".ptaskd/control.sock").unlink()
        monkeypatch.setattr(Paths, "wait_for_repair", noted_wait)
        assert "is suspended" in problems(pool)["supervisor"]
        assert 0 < sum(waits) < REPAIR_TIMEOUT, "it waited as long as other commands do"
    until_well(pool)


def test_a_supervisor_that_is_blocked_on_its_stderr(pool, impatient):
    ours, theirs = os.pipe()
    with pool.spawn("start", "--foreground", "-n", 1, stderr=theirs, stdout=subprocess.DEVNULL) as supervisor:
        try:
            until_well(pool)
            fcntl.fcntl(theirs, fcntl.F_SETPIPE_SZ, 4096)
            os.read(ours, 4096)
            os.write(theirs, bytes(4096))
            supervisor.send_signal(signal.SIGHUP)  # it logs the reload
            pool.client.pause()
            until(lambda: pool.client.resume() or "does not respond" in problems(pool).get("supervisor", ""))
        finally:
            os.close(ours)
            os.close(theirs)
            supervisor.terminate()


def test_a_worker_that_cannot_be_replaced(pool):
    pool.start()
    until_idle(pool)
    with frozen(supervisor_of(pool)):
        kill(holder(pool, 2))
        assert "the pool has 1 of its 2 workers" in problems(pool)["workers"]
    until_well(pool)


@pytest.mark.parametrize("lock", ["store.lock", "queue.lock", "scoreboard.lock"])
def test_a_frozen_holder_of_a_lock(pool, lock):
    pool.start(workers=1)
    with program(pool, f"fcntl.flock(file := open('.ptaskd/{lock}'), fcntl.LOCK_EX)") as pid:
        if lock == "store.lock":
            assert f"holds {pool / '.ptaskd' / lock} and does nothing" in until_fails(pool, "store")
        with frozen(pid):
            assert f"is suspended while it holds {pool / '.ptaskd' / lock}" in problems(pool)["store"]


def test_another_program_in_a_write_transaction(pool):
    pool.start(workers=1)
    with program(pool, "(db := sqlite3.connect('.ptaskd/tasks.db')).execute('BEGIN IMMEDIATE')") as pid:
        message = until_fails(pool, "store")
        assert f"process {pid} " in message and "tasks.db and does nothing" in message
    until_well(pool)


def test_it_answers_while_another_thread_waits_for_the_store(pool):
    pool.start(workers=1)
    with ThreadPoolExecutor() as threads, open(lock_path := pool / ".ptaskd/store.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        submitted = threads.submit(pool.client.submit, "true")
        until(lambda: [*descriptors_of(os.getpid()).values()].count(lock_path) > 1, "the submit to wait")
        pool.client.health()
        assert not submitted.done()
    assert submitted.result().id == 1


def test_the_cause_that_lasts_replaces_one_that_has_passed(pool):
    pool.start(workers=1)
    with closing(WakeupPipe(Paths(pool.directory).supervisor_wakeup)) as wakeup:
        wakeup.wake("a passing cause")
        until(lambda: wakeup.wake("a lasting cause") or "lasting" in problems(pool).get("supervisor", ""))
    assert [pool.log().count(f"a {kind} cause") for kind in ("passing", "lasting")] == [1, 1]
    until_well(pool)


def test_a_lost_fifo_and_a_damaged_store(pool):
    pool.start(workers=1)
    until_idle(pool)
    with frozen(supervisor_of(pool)):
        pool.fifo.rename(pool / "moved")
        assert "was deleted or replaced" in problems(pool)["intake"]
        (pool / "moved").rename(pool.fifo)
    pool.run("stop")
    (pool / ".ptaskd/tasks.db").write_bytes(b"")
    assert "is damaged" in problems(pool)["store"]


def test_a_full_disk_shows_before_the_pool_runs_into_it(make_pool, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not allowed here")
    try:
        with closing(pool := make_pool("disk")):
            pool.start(workers=1)
            until_idle(pool)
            assert problems(pool) == {}
            subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler"], capture_output=True)
            assert f"the disk of {disk} is full" in problems(pool)["disk"]
            (disk / "filler").unlink()
            until_well(pool)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("table", ["outbox", "task_outbox"])
def test_hooks_that_fall_behind(pool, gate, table):
    pool.configure(f"on_finish = {json.dumps(gate.command)}" if table == "outbox" else "")
    pool.start(workers=1)
    pool.client.submit_many(["true", "true"], **({} if table == "outbox" else {"on_finish": gate.command}))
    pool.finish()
    gate.wait_until_reached()
    assert problems(pool) == {}
    sql(pool, f"UPDATE {table} SET due_at = due_at - 600 WHERE task = 2")
    assert ("on_finish is 10m" if table == "outbox" else "--on-finish hooks are 10m") in problems(pool)["hooks"]
    gate.open()
    until_well(pool)


def test_a_hook_that_keeps_failing(pool):
    pool.configure('on_finish = "false"')
    pool.start(workers=1)
    pool.finish("true")
    until(lambda: "the next try is in 1s" in pool.log())
    assert problems(pool) == {}
    sql(pool, "UPDATE outbox SET tries = 3")
    assert "on_finish has failed" in until_fails(pool, "hooks")


# PostgreSQL


def test_a_server_that_is_frozen(host, relay):
    pool = host("a", relayed=True)
    until_well(pool)
    relay.freeze()
    began = time.monotonic()
    assert "cannot reach the PostgreSQL store" in problems(pool)["store"]
    assert time.monotonic() - began < 4, "it waited as long as other commands do"
    relay.heal()
    until_well(pool)


def test_every_view_has_the_same_finding_for_a_server_that_is_away(host, relay):
    pool = host("a", relayed=True)
    relay.cut()
    message = "cannot reach the PostgreSQL store"
    assert message in pool.run("health", code=1).stdout
    assert "FAILING" in pool.run("status").stdout
    frame = pool.run("top", code=1).stdout
    assert "FAILING" in frame and message in frame
    metrics = pool.run("metrics", code=1)
    assert {"ptaskd_healthy 0", 'ptaskd_problem{health_check="store"} 1'} <= set(metrics.stdout.splitlines())
    assert "ptaskd_worker_respawns_total" not in metrics.stdout and message in metrics.stderr
    relay.heal()


def test_a_directory_with_no_pool_speaks_for_the_hosts_of_its_store(host, relay, unhurried):
    observer = host("observer", workers=0, relayed=True)
    until(lambda: observer.client.health()["state"] == "down")
    assert "no host of this store is running" in problems(observer)["supervisor"]
    first, _ = host("a"), host("b")
    until_well(observer)
    first.run("stop")
    assert first.client.health()["state"] == "down"
    until_well(observer)
    relay.cut()
    assert (observer.client.health()["state"], list(problems(observer))) == ("failing", ["store"])


def test_a_session_that_keeps_the_lock_of_the_store(host, url, impatient, unhurried):
    pool = host("a")
    with psycopg.connect(url, autocommit=True) as session:
        [(schema,)] = session.execute("SELECT current_schema()")
        session.execute("SELECT pg_advisory_lock(%s)", [lock_key(schema)])
        assert f"pg_terminate_backend({session.info.backend_pid})" in until_fails(pool, "store")
    until_well(pool)


# No false alarm


def test_tasks_that_wait_for_a_reason(any_pool, gate, impatient_with_work):
    pool = any_pool
    with open(pool / "ptaskd.toml", "a") as settings:
        settings.write('[queues.paused]\n[queues.one]\nlimit = 1\n[queues.slow]\nrate = "1/h"\n')
    pool.start(workers=4)
    client = pool.client
    client.pause("paused")
    client.submit("true", queue="paused")
    long_task, _ = client.submit_many([gate.command] * 2, queue="one")
    client.submit(gate.command, needs={"gpu": 1})
    client.submit("true", needs={"gpu": 2})
    client.submit("true", needs={"gpu": 1})  # it fits, but the task before it goes first
    client.submit("true", after=long_task.id)
    client.submit("true", delay="1h")
    pool.reach(client.submit_many(["true"] * 2, queue="slow")[0].id, "succeeded")
    gate.wait_until_reached(2)
    client.suspend(long_task)
    assert client.status()["counts"]["queued"] == 7
    assert problems(pool) == {}


def test_a_closed_load_gate(pool, impatient):
    pool.configure('min_free_memory = "1000T"')
    pool.start()
    pool.client.submit("true")
    assert problems(pool) == {}
    assert pool.state(1) == "queued"


def test_a_reload_and_a_drain(pool, gate, unhurried):
    pool.start(workers=3)
    pool.write(gate.command)
    gate.wait_until_reached()
    with pool.spawn("reload") as reload:
        while reload.poll() is None:
            assert problems(pool) == {}
    assert (reload.returncode, problems(pool)) == (0, {})
    with pool.stopping("--drain"):
        pool.client.submit("true")
        sql(pool, "UPDATE tasks SET submitted_at = submitted_at - 600")
        until(lambda: len(workers_of(pool)) == 1)
        assert problems(pool) == {}
        gate.open()


def test_a_burst_of_a_million_lines(pool):
    pool.start()
    pool.fifo.write_bytes(b"true\n" * 1_000_000)
    spools = list((pool / ".ptaskd/spool").iterdir())
    for _ in range(5):
        for spool in spools:
            os.utime(spool, (0, 0))
        assert problems(pool) == {}
    assert sum(pool.client.status()["counts"].values()) < 1_000_000, "the burst was over too soon to show anything"
    kill(supervisor_of(pool), *workers_of(pool))  # a stop would take in all the rest


def test_a_busy_pool_of_short_tasks(any_pool, impatient_with_work):
    pool = any_pool
    pool.start()
    pool.client.submit_many(["true"] * 20_000)
    for _ in range(10):
        assert problems(pool) == {}
    assert pool.client.status()["counts"]["queued"], "the tasks ended too soon to show anything"


def test_a_long_transaction_is_work_and_not_a_stall():
    def look(now, state, cpu_ticks):
        return Facts(
            "/pool",
            StoreFacts(now, startable=Startable(task=7, since=0)),
            has_supervisor=True,
            workers=(WorkerFacts(1, None, is_idle=True),),
            workers_wanted=1,
            lock_holders=(("store.lock", Activity(9, "submit", state, cpu_ticks, 0)),),
        )

    def checks(first, last):
        return [str(problem.check) for problem in health.judge(first, last).problems]

    assert checks(look(60, "R", 10), look(61, "S", 90)) == []
    assert checks(look(60, "D", 10), look(61, "D", 10)) == []
    assert checks(look(60, "S", 10), look(61, "S", 10)) == ["store", "dispatch"]
    assert checks(look(3, "S", 10), look(4, "S", 10)) == ["store"]
