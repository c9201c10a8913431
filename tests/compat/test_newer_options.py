"""Tasks with options that the release does not know, beside its workers and its commands."""

import json

from harness import until


def test_a_running_pool_of_the_release_refuses_them_until_the_reload(installed):
    pool = installed
    pool.start()
    pool.install_today()
    pool.run("submit", "--wait", "true")
    for command in (["submit", "--ok-exit", "1", "false"], ["submit", "--param", "a=1", "true"]):
        assert f"too old for {command[1]}; run 'ptaskd reload'" in pool.run(*command, code=2).stderr
    assert "ptaskd reload" in pool.run("edit", 1, "--ok-exit", 1, code=2).stderr
    pool.run("reload")
    pool.run("submit", "--wait", "--ok-exit", "1", "false")


def test_the_release_neither_misjudges_nor_drops_them(installed):
    pool = installed
    pool.install_today()
    pool.run("submit", "--ok-exit", "1", "false")
    pool.run("submit", "--param", "a=1", "true")
    pool.run("submit", "true")

    pool.install_release()
    for task in (1, 2):
        assert "edit it with a newer release" in pool.run("edit", task, "--priority", 1, code=1).stderr
    pool.run("edit", 3, "--priority", -1)
    pool.start(workers=1)
    pool.run("wait", 2, 3)
    assert [task["attempts"] for task in pool.listed()] == [0, 1, 1]

    pool.install_today()
    pool.run("reload")
    pool.run("wait", 1)
    assert [(task["exit_code"], task["params"]) for task in pool.listed()] == [(1, {}), (0, {"a": "1"}), (0, {})]


def test_a_host_of_the_release_leaves_a_task_with_ok_exit_to_a_newer_one(make_installed, url):
    old, new = make_installed("old", url), make_installed("new", url)
    new.install_today()
    old.start()
    new.start()
    new.run("submit", "--ok-exit", "1", "--file", "-", input="false\n" * 50)
    old.run("submit", "--file", "-", input="true\n" * 50)
    new.run("wait")
    assert {task["host"] for task in new.listed()[:50]} == {"new"}


def test_the_release_runs_a_task_only_while_it_has_no_limit_terminal_or_hook(make_installed):
    pool = make_installed()
    pool.install_today()
    given = [{"max_memory": "1G"}, {"nice": 19}, {"idle_timeout": 60}, {"tty": True}, {"on_finish": "true"}]
    lines = [json.dumps({"command": "true", **each}) for each in (*given, {}, {}, {"tty": True})]
    pool.run("submit", "--file", "-", input="\n".join(lines))
    pool.run("edit", "1-6", "--priority", 1, "--max-cpus", 0, "--timeout", "1h")
    pool.run("edit", 6, "--tty")
    pool.run("cancel", 1, 7)
    pool.run("retry", 7, "--priority", 1, "--idle-timeout", "1h")
    pool.run("edit", 8, "--no-tty")

    pool.install_release()
    pool.run("retry", 1)
    pool.start(workers=1)
    pool.run("wait", 8)
    assert [task["attempts"] for task in pool.listed()] == [0] * 7 + [1]


def test_a_hook_runs_for_a_task_that_the_release_ended_and_pruned(installed):
    pool = installed
    pool.configure("on_finish = 'echo >> pool'")
    pool.install_today()
    hook = 'echo "$PTASKD_TASK_ID $PTASKD_TASK_STATE" >> own'
    pool.run("submit", "false")
    pool.run("submit", "--after", 1, "--on-finish", hook, "true")
    pool.run("submit", "--on-finish", hook, "true")

    pool.install_release()
    pool.run("cancel", 3)
    pool.start()
    until(lambda: (pool / "pool").exists() and (pool / "pool").read_text() == "\n" * 3, "the release's hook")
    pool.run("prune", "--all")

    pool.install_today()
    pool.run("reload")
    until(lambda: (pool / "own").exists() and (pool / "own").read_text() == "3 cancelled\n2 failed\n", "both hooks")
