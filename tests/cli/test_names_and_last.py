"""Names and `last` in selections, and the latest task as the default of `logs` and `show`."""

import json
import pickle

import pytest

from ptaskd import NoSuchTask, UsageError


def ids(tasks):
    return [task.id for task in tasks]


def listed(pool, *selection):
    return [json.loads(line)["id"] for line in pool.run("list", "--json", *selection).stdout.splitlines()]


@pytest.fixture
def stopped(pool):
    """A stopped pool with the queued tasks 1 `build`, 2 and 3 `sweep`, and 4."""
    pool.configure("")
    pool.client.submit_many({"command": "true", "name": name} for name in ("build", "sweep", "sweep", None))
    return pool


def test_names_add_to_ids_and_filters_narrow_them(stopped):
    assert listed(stopped, "sweep", 4) == [2, 3, 4]
    assert ids(stopped.client.list("build", "sweep", "2-3")) == [1, 2, 3]
    stopped.client.cancel(2)
    assert ids(stopped.client.list(["build", "sweep"], state="queued")) == [1, 3]
    assert ids(stopped.client.cancel("sweep", 4, name="s*")) == [3]


def test_unknown_name_changes_nothing_and_shows_the_command_meant(stopped):
    error = stopped.run("cancel", 4, "biuld", "sweep", code=2).stderr
    assert "no task is named 'biuld'; did you mean: ptaskd cancel 4 build sweep" in error
    assert ids(stopped.client.list(state="queued")) == [1, 2, 3, 4]
    assert "did you mean: ptaskd edit 1 --command 'echo x'" in stopped.run("edit", 1, "echo x", code=2).stderr


def test_unknown_name_suggests_what_was_meant(stopped):
    for word, meant in {
        "failed": "--state failed",
        "faild": "--state failed",
        "timeout": "--reason timeout",
        "default": "--queue default",
        "all": "--all",
        "sw*": "--name 'sw*'",
        "1,3..4": "1 3-4",
        "BUILD": "build",
        "latest": "last",
    }.items():
        with pytest.raises(NoSuchTask) as raised:
            stopped.client.list(word)
        assert str(raised.value) == f"no task is named {word!r}; did you mean {meant}?"
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


@pytest.mark.parametrize("word", ["", "a\0b", "x" * 100_000, "\udcff", "it's", "9-3", ",", None, -1, 1.5], ids=type)
def test_odd_word_is_a_usage_error(stopped, word):
    with pytest.raises(UsageError):
        stopped.client.cancel(word)


def test_last_is_the_latest_submit_or_map(any_pool):
    pool = any_pool
    assert "you have submitted nothing" in pool.run("list", "last", code=2).stderr
    pool.run("submit", "--file", "-", input="true\ntrue\n")
    assert listed(pool, "last") == [1, 2]
    pool.run("map", "--submit", "--after", "last", "echo", ":::", "a", "b")
    assert [(task.id, task.after) for task in pool.client.list("last")] == [(3, [1, 2]), (4, [1, 2])]
    pool.start()
    pool.finish("true")
    with pool.client.executor() as executor:
        executor.submit(int).result()
    assert ids(pool.client.wait("last")) == [3, 4]


def test_edit_takes_last_as_a_dependency(stopped):
    stopped.client.submit("true")
    assert stopped.client.edit("build", after="last")[0].after == [5]


def test_retry_of_several_leaves_their_successes_alone(pool):
    pool.start()
    client = pool.client
    client.submit("true", name="alone")
    client.submit_many(["true", "false"], name="sweep")
    client.wait()
    pool.run("pause")
    assert ids(client.retry("last", dry_run=True)) == [3]
    assert ids(client.retry("alone", "sweep", dry_run=True)) == [1, 3]
    client.prune(3)
    client.submit("true", name="sweep")
    assert client.retry("sweep") == []


def test_logs_and_show_default_to_the_latest_task(pool):
    pool.start()
    assert "the pool has no tasks" in pool.run("logs", code=2).stderr
    pool.finish("echo one", "echo two")
    logs, shown = pool.run("logs"), pool.run("show", "--json")
    assert (logs.stdout, logs.stderr) == ("two\n", "ptaskd: the latest task is 2 (succeeded): echo two\n")
    assert (json.loads(shown.stdout)["id"], shown.stderr) == (2, "ptaskd: the latest task is 2\n")
    pool.client.prune(2)
    assert (pool.client.logs().stdout, pool.client.show().id) == (b"one\n", 1)
    assert pool.client.logs([]).stdout == b""


def test_show_of_a_name_is_its_latest_task(stopped):
    shown = stopped.run("show", "sweep", "--json")
    assert json.loads(shown.stdout)["id"] == 3
    assert "'sweep' stands for 2 tasks" in shown.stderr
    assert stopped.client.show("build").id == 1


def test_task_name_in_place_of_a_queue_is_explained(stopped):
    with pytest.raises(UsageError, match="use 'ptaskd suspend build'"):
        stopped.client.pause("build")


def test_show_suggests_a_list_for_a_filter(stopped):
    assert "did you mean: ptaskd list --state failed" in stopped.run("show", "failed", code=2).stderr


def test_list_since(stopped):
    stopped.client.cancel("sweep")
    assert listed(stopped, "--since", "1h") == [1, 2, 3, 4]
    assert ids(stopped.client.list(since=0)) == [1, 4]


def test_misspelt_dependency_gets_a_suggestion(stopped):
    assert "named 'biuld'; did you mean 'build'?" in stopped.run("submit", "--after", "biuld", "true", code=2).stderr
    with pytest.raises(NoSuchTask, match=r"after_any: .* did you mean 'last'"):
        stopped.client.edit(4, after_any="lats")
    with pytest.raises(NoSuchTask, match="can only follow"):
        stopped.client.submit("true", after="unheard-of")
