"""`retry` with the options of `edit`, dropping dependencies, and giving and taking the newer options."""

import json

import pytest
from stores import FAILURE, add, counts, draft, only, run_next, show, value

from ptaskd.errors import UsageError
from ptaskd.model.task import Selection
from ptaskd.store.changes import Edit
from ptaskd.store.lanes import FENCE

GIVEN = {"max_memory": "1G", "nice": 0, "idle_timeout": "1m", "tty": True, "on_finish": "true"}
STORED = {"max_memory": 1 << 30, "nice": 0, "idle_timeout": 60, "tty": True, "on_finish": "true"}
FLAGS = ["--max-memory", "1G", "--nice", 0, "--idle-timeout", "1m", "--tty", "--on-finish", "true"]
TAKEN_AWAY = ["--max-memory", 0, "--nice", "", "--idle-timeout", 0, "--no-tty", "--on-finish", "", "--max-cpus", 0]


def edit(**given):
    return Edit(draft(**given).options, lambda old: old)


def newer_options(store, task):
    """Those of `STORED` that the task has, and whether the first release's workers leave it alone."""
    options = json.loads(value(store, f"SELECT options FROM tasks WHERE id = {task}"))
    needs = value(store, f"SELECT needs FROM tasks WHERE id = {task}")
    return {key: options[key] for key in STORED if key in options}, FENCE in (needs or "")


def test_retry_gives_a_longer_timeout_to_those_that_ran_out_of_time(pool, gate):
    pool.start()
    slow = pool.client.submit(gate.command, timeout=0.01)
    pool.client.submit("true", after=slow)
    pool.client.submit("false")
    pool.finish()
    gate.open()
    assert "retried 2 tasks" in pool.run("retry", "--reason", "timeout", "--timeout", "2h").stderr
    assert "2h" in pool.run("show", slow.id).stdout
    assert [task.state for task in pool.finish()] == ["succeeded", "succeeded", "failed"]


def test_retry_edits_neither_dependents_nor_tasks_that_it_passes_over(store):
    store.enqueue.submit([draft(name="a"), draft(after=1), draft(name="a", unique="key")])
    assert (run_next(store, FAILURE), run_next(store, FAILURE), add(store, unique="key")) == (1, 3, 4)
    assert store.changes.retry(Selection(name="a"), edit=edit(priority=7, queue="other")) == [1, 2]
    assert [show(store, task).priority for task in (1, 2, 3)] == [7, 0, 0]
    assert counts(store) == {"queued": 3, "failed": 1}


def test_a_retry_that_is_refused_or_only_tried_edits_nothing(store):
    store.enqueue.submit([draft(), draft(after=1)])
    run_next(store, FAILURE)
    with pytest.raises(UsageError, match="cannot retry task 2"):
        store.changes.retry(only(2), edit=edit(priority=7))
    assert store.changes.retry(only(2), True, edit(priority=7, after=[])) == [2]
    assert (show(store, 2).priority, show(store, 2).after, counts(store)) == (0, [1], {"failed": 2})


def test_no_after_drops_both_kinds_of_dependency(pool):
    pool.start()
    client = pool.client
    held, other, failed = client.submit("true", delay="1h"), client.submit("true", delay="1h"), client.submit("false")
    waiting = client.submit("true", after=held, after_any=other)
    pool.run("edit", waiting.id, "--no-after")
    doomed = client.submit("true", after=failed)
    client.wait(doomed)
    client.retry(doomed, no_after=True, set_name="free")
    ended = client.wait(waiting, doomed)
    assert [(task.state, task.after, task.name) for task in ended] == [
        ("succeeded", [], None),
        ("succeeded", [], "free"),
    ]


def test_retry_repairs_a_rejected_line_in_one_step(pool):
    pool.start()
    pool.finish('{"command": ')
    pool.client.retry(state="failed", command="echo repaired")
    pool.client.wait(1)
    assert pool.stdout(1) == "repaired\n"


def test_fresh_env_replaces_the_stored_environment_and_keeps_given_variables(pool, open_store, monkeypatch):
    pool.start()
    monkeypatch.setenv("OLD", "old")
    pool.client.submit('echo "$OLD $NEW $GIVEN"', env={"GIVEN": "given"}, wait=True)
    assert "give one of them" in pool.run("retry", 1, "--fresh-env", "--clean-env", code=2).stderr
    pool.run("retry", 1, "--fresh-env", env={"OLD": "", "NEW": "new"})
    pool.client.wait(1)
    assert pool.stdout(1) == " new given\n"
    assert value(open_store(), "SELECT count(*) FROM environments") == 1


def test_fresh_env_is_refused_where_no_environment_is_stored(pool, url):
    pool.configure(f"store = '{url}'")
    pool.client.cancel(pool.client.submit("true"))
    with pytest.raises(UsageError, match="--env K=V"):
        pool.client.retry(1, fresh_env=True)


def test_only_the_limits_of_a_running_task_can_change(pool, gate):
    pool.start()
    task = pool.client.submit(gate.command, timeout="1h")
    gate.wait_until_reached()
    refused = pool.run("edit", task.id, "--timeout", 1, "--priority", 1, code=2)
    assert "only its timeout and max-memory can change" in refused.stderr
    assert "left out 1 running task" in pool.run("edit", "--all", "--priority", 1).stderr
    pool.client.edit(where={"all": True}, timeout=0.01)
    assert [(each.reason, each.priority) for each in pool.client.wait(task)] == [("timeout", 0)]


def test_an_edit_reaches_a_task_that_runs_on_another_host(host, gate):
    """The lease is so long that only a notification can wake that host in time."""
    desk, _ = host("desk", workers=0), host("far", lease=3600)
    task = desk.client.submit(gate.command, timeout="1h")
    gate.wait_until_reached()
    desk.client.edit(task, timeout=0.01)
    assert [(each.reason, each.host) for each in desk.client.wait(task)] == [("timeout", "far")]


def test_each_way_in_gives_the_newer_options_and_edit_takes_them_away(pool, open_store):
    pool.configure("[queues.strict]\n" + "".join(f"{key} = {json.dumps(each)}\n" for key, each in GIVEN.items()))
    pool.run("submit", *FLAGS, "true")
    pool.run("map", "--submit", *FLAGS, "echo", ":::", "item")
    pool.run("submit", "--file", "-", input=json.dumps({"command": "true", **GIVEN}, separators=(",", ":")))
    pool.client.submit("true", queue="strict")
    pool.client.submit("true", **GIVEN)
    pool.run("edit", pool.client.submit("true").id, *FLAGS)
    pool.run("retry", pool.client.cancel(pool.client.submit("true"))[0].id, *FLAGS)
    store = open_store()
    assert [newer_options(store, task) for task in range(1, 8)] == [(STORED, True)] * 7

    pool.run("edit", "--all", *TAKEN_AWAY)
    pool.client.submit("true", queue="strict", max_memory=0, nice="", idle_timeout=0, tty=False, on_finish="")
    assert [newer_options(store, task) for task in range(1, 9)] == [({}, False)] * 8
