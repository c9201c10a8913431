"""Requests to attempts that a worker of the release runs."""


def test_a_worker_of_the_release_takes_only_a_cancel(installed, gate):
    pool = installed
    pool.start()
    pool.run("submit", gate.command)
    gate.wait_until_reached()
    pool.install_today()
    assert "too old for 'ptaskd suspend'; run 'ptaskd reload'" in pool.run("suspend", 1, code=2).stderr
    assert "too old" in pool.run("edit", "--all", "--timeout", "1h").stderr
    pool.run("reload")
    assert "from an earlier release" in pool.run("edit", "1-9", "--timeout", "1h").stderr
    assert "stored for later attempts" in pool.run("edit", 1, "--timeout", "1h", code=1).stderr
    assert "its worker is from an earlier release" in pool.run("suspend", 1, code=1).stderr

    pool.run("submit", gate.command)
    gate.wait_until_reached(2)
    pool.run("suspend", 2)
    pool.run("cancel", 1, 2)
    assert [task["state"] for task in pool.listed()] == ["cancelled"] * 2
