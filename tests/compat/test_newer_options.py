"""Tasks with options that the release does not know, beside its workers and its commands."""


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
