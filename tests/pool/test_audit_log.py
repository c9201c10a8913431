"""The log in JSON, who changed which tasks, and `prune --host`."""

import json
import os
import pwd
import re
import shutil
import tempfile
from contextlib import closing
from types import SimpleNamespace

import pytest
from harness import Pool, kill, until
from stores import SUCCESS, add, claim_next, value

from ptaskd.client import audit
from ptaskd.config.paths import Paths
from ptaskd.config.settings import parse_settings
from ptaskd.errors import PtaskdError, StoreBusy, UsageError
from ptaskd.ipc.log import Log
from ptaskd.pool.supervisor.audit_relay import AuditRelay
from ptaskd.store import Store, retired_hosts
from ptaskd.store.audit import Change, directory_identity
from ptaskd.system import flock

USER = pwd.getpwuid(os.getuid()).pw_name


@pytest.fixture(autouse=True)
def no_sudo(monkeypatch):
    monkeypatch.delenv("SUDO_USER", raising=False)


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_every_line_is_json_in_the_file_and_the_journal(pool, gate):
    pool.configure('log_format = "json"\non_finish = "echo out; echo err >&2; exit 3"')
    with open(pool / "journal", "ab") as journal:
        stream = "{0.st_dev}:{0.st_ino}".format(os.fstat(journal.fileno()))
        with pool.spawn(
            "start", "-n", 1, "--foreground", stdout=journal, stderr=journal, env={"JOURNAL_STREAM": stream}
        ):
            try:
                until(lambda: "started with" in (pool / "journal").read_text())
                pool.client.submit(['no\n{"level": "forged"}'])
                pool.client.cancel(pool.client.submit(gate.command))
                pool.reach(1, "failed")
                until(lambda: "cancelled task 2" in (pool / "journal").read_text() and "next try" in pool.log())
            finally:
                pool.run("stop", "--grace", "0")
    logged = records(pool.log())
    assert {"debug", "info", "warning"} <= {each["level"] for each in logged} <= {"debug", "info", "warning", "error"}
    [change] = [each for each in logged if "action" in each]
    assert (change["action"], change["user"], change["tasks"]) == ("cancelled", USER, "2")
    echoed = records(re.sub(r"(?m)^<[3467]>", "", (pool / "journal").read_text()))
    assert {each["message"] for each in logged} - {change["message"]} <= {each["message"] for each in echoed}


@pytest.mark.parametrize(
    "text", ['"\\', "a\nb\r\u2028\x85", "\0\x1b[2J", "\udcff", "\U0001f600" * 50_000], ids=range(5)
)
def test_any_text_makes_one_line_of_json_that_the_journal_keeps_whole(tmp_path, text):
    with closing(Log(str(tmp_path / "log"), log_format="json")) as log:
        log.write(f"from {text} to")
    [record] = records((tmp_path / "log").read_text("ascii"))
    assert re.fullmatch("from .+ to", record["message"]) and record["message"].isprintable()
    assert (tmp_path / "log").stat().st_size < 48 << 10


def test_a_busy_worker_follows_a_reload_to_json(pool, gate):
    pool.start(workers=1)
    pool.write(f"{gate.command}; false")
    until(lambda: "starts on worker" in pool.log())
    pool.configure('log_format = "json"')
    pool.run("reload")
    gate.open()
    until(lambda: "did not succeed" in pool.log())
    assert len(records("\n".join(pool.log().splitlines()[2:]))) >= 2


def test_changes_to_a_stopped_pool_name_their_user(pool, monkeypatch):
    pool.configure("")
    client = pool.client
    client.submit_many(["true"] * 5)
    client.cancel(all=True, dry_run=True)
    client.edit(1, priority=2)
    client.cancel(1, 2, 3, 5)
    with audit.via("the dashboard"):
        client.retry(2)
    monkeypatch.setenv("SUDO_USER", "eve\nforged")
    client.prune(1)
    assert [line[20:] for line in pool.log().splitlines()] == [
        f"user {USER} edited task 1",
        f"user {USER} cancelled 4 tasks: 1-3 5",
        f"user {USER} through the dashboard retried task 2",
        f"user eve\\nforged (as {USER}) pruned task 1",
    ]


def test_an_edit_is_logged_though_it_misses_the_running_attempt(pool, gate):
    pool.start(workers=1)
    pool.write(gate.command)
    gate.wait_until_reached()
    pool.reach(1, "running")
    kill(*(process.pid for process in pool.processes()))
    with pytest.raises(PtaskdError, match="the edit is stored"):
        pool.client.edit(1, timeout="1h")
    assert f"user {USER} edited task 1" in pool.log()


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as another user")
def test_root_is_named_when_it_becomes_the_owner():
    with tempfile.TemporaryDirectory() as directory, closing(Pool(directory)) as pool:
        pool.configure("")
        pool.client.submit("true")
        for path in (pool.directory, *pool.directory.rglob("*")):
            shutil.chown(path, "nobody")
        pool.run("-C", directory, "cancel", 1)
        assert pool.log().endswith(" user root (as nobody) cancelled task 1\n")


def test_a_change_is_relayed_once_though_the_store_is_busy(tmp_path, capfd):
    (paths := Paths(str(tmp_path))).create()
    with Store(paths, parse_settings(paths, {}, {}), timeout=0.01) as store:
        store.audit.mark_logged(0)
        store.audit.add(Change("user ann cancelled task 1", {}, directory_identity(paths)))
        relay = AuditRelay(SimpleNamespace(paths=paths, log=Log(paths.log, echo=True)), store)
        with flock.acquire(paths.store_lock, 0):
            for _ in range(3):
                with pytest.raises(StoreBusy):
                    relay.advance()
        relay.advance()
        assert store.audit.unlogged() == ([], None)
    assert capfd.readouterr().err.count("cancelled task 1") == 1


def test_hosts_log_each_others_changes_and_forget_a_stopped_one(host):
    a, b = host("a"), host("b", '[schedules.nightly]\nevery = "1d"\ncommand = "true"')
    assert "ptaskd stop" in a.run("prune", "--host", "b", code=1).stderr
    b.run("stop")
    b.client.cancel(b.client.submit("true", delay="1h"))
    until(lambda: f"user {USER} on host b cancelled task 1" in a.log())
    assert a.client.prune(host="b", dry_run=True) == []
    assert "forgot host b" in a.run("prune", "--host", "b").stderr
    assert ([each["name"] for each in a.status()["hosts"]], a.client.schedules()) == (["a"], [])
    with pytest.raises(UsageError, match="no host 'b'"):
        a.client.prune(host="b")
    b.start(workers=1)
    b.reach(b.client.submit("true", needs={"on_b": 1}).id, "succeeded")
    assert (a.log().count("pruned host b"), b.log().count("cancelled task 1")) == (1, 1)


def test_a_host_with_tasks_stays_and_a_forgotten_one_leaves_no_row(open_store, url):
    a, b = (open_store(name, store=url, host=name) for name in "ab")
    a.join(), b.join()
    for store in (a, b):
        store.enqueue.submit([], as_last=True)
        store.hosts.count_respawns(2)
    add(b)
    claim = claim_next(b, 1)
    b.hosts.leave()
    with pytest.raises(PtaskdError, match="still has tasks"):
        retired_hosts.forget(a, "b")
    b.attempts.finish(claim, SUCCESS)
    of_host = "SELECT count(*) FROM meta WHERE name ~ '@{0}$|^pool {0} '".format
    assert value(a, of_host("b")) == 2
    retired_hosts.forget(a, "b")
    for table in ("host_code", "reservations"):
        assert not value(a, f"SELECT count(*) FROM {table} WHERE host = 'b'")
    assert (value(a, of_host("a")), value(a, of_host("b"))) == (2, 0)
    assert (a.stats.respawns(), b.stats.respawns()) == (2, 0)
    with pytest.raises(UsageError, match="forgotten"):
        b.hosts.renew()
