"""Today's `backup` beside a running pool of the release, which is how an upgrade should begin."""


def test_a_pool_of_the_release_is_backed_up_unmigrated_and_restored(make_installed, make_pool, gate):
    pool, copy = make_installed(), make_pool("copy")
    pool.start(workers=1)
    pool.write("seq 20000", gate.command)
    gate.wait_until_reached()
    pool.install_today()
    pool.run("backup", "archive")
    assert not pool.is_migrated()

    copy.run("restore", pool / "archive")
    assert copy.stdout(1).split() == [str(number) for number in range(1, 20001)]
    assert copy.state(2) == "queued"
    gate.open()
    copy.start()
    copy.client.resume()
    assert [task.state for task in copy.finish()] == ["succeeded"] * 2
