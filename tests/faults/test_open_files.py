"""More workers, or more connections, than the limit on open files allows."""

import resource
import socket
from contextlib import ExitStack

import psutil
from harness import until


def test_a_scale_beyond_the_limit_is_refused_and_the_pool_goes_on(pool):
    pool.shell("ulimit -n 64; ptaskd start -n 1")
    refusal = pool.run("scale", 100, code=2).stderr
    assert "64" in refusal and "ulimit -n" in refusal
    assert pool.status()["workers_wanted"] == 1
    pool.run("reload")
    pool.run("scale", 2)
    assert len(pool.workers()) == 2


def test_a_start_beyond_the_limit_is_refused(pool):
    assert "ulimit -n" in pool.shell("ulimit -n 64; ptaskd start -n 100 2>&1", code=2)
    assert not pool.fifo.exists()


def test_a_reload_beyond_the_limit_is_refused_by_its_trial(pool):
    pool.configure("workers = 1")
    pool.shell("ulimit -n 64; ptaskd start")
    workers = pool.workers()
    pool.configure("workers = 100")
    assert "ulimit -n" in pool.run("reload", code=2).stderr
    assert pool.workers() == workers


def test_a_supervisor_with_no_descriptor_left_sleeps_and_says_so(pool):
    pool.start(workers=1)
    supervisor = psutil.Process(pool.supervisor())
    limit = supervisor.num_fds() + 8
    resource.prlimit(supervisor.pid, resource.RLIMIT_NOFILE, (limit, limit))
    with ExitStack() as connections:
        for _ in range(20):
            connections.enter_context(socket.socket(socket.AF_UNIX)).connect(".ptaskd/control.sock")
        until(lambda: "open files" in str(pool.status()["warnings"]))
        slept = supervisor.num_ctx_switches().voluntary
        until(lambda: supervisor.num_ctx_switches().voluntary > slept + 3 and supervisor.status() == "sleeping")
    assert pool.finish("true")[0].state == "succeeded"
