"""Most workers of a large pool leave dispatches to others, and wait for a wake-up."""


def test_every_worker_of_a_large_pool_gets_a_task_after_a_burst(pool, gate):
    workers, quick = 24, 600
    pool.start(workers=workers)
    pool.write(*["/bin/true"] * quick, *[gate.command] * workers)
    gate.wait_until_reached(workers)
    gate.open()
    pool.run("wait")
    assert pool.status()["counts"]["succeeded"] == quick + workers
