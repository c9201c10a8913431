"""`last` and names need nothing that the release's store lacks."""


def test_last_and_names_work_beside_a_running_pool_of_the_release(installed):
    pool = installed
    pool.start()
    pool.install_today()
    pool.run("submit", "--name", "first", "echo one")
    pool.run("submit", "--after", "last", "echo two")
    pool.run("wait", "last")
    assert pool.run("logs", "first", "last").stdout == "one\ntwo\n"
    pool.run("reload")
    assert pool.run("logs", "last").stdout == "two\n"
