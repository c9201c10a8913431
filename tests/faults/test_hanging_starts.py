"""Ctrl-C and `stop` end a start, whatever it waits for."""

import fcntl
import resource
import signal
import socket
from contextlib import ExitStack

import pytest
from harness import WAIT_LIMIT, until


@pytest.fixture(params=["an import", "a lock", "a silent server"])
def hanging(request, pool):
    """Makes every start of the pool hang, and returns a function that waits until one does."""
    with ExitStack() as held:
        if request.param == "an import":
            (pool / "slow.py").write_text("import time\nopen('importing', 'w').close()\ntime.sleep(600)\n")
            pool.configure('call = "slow:work"')
            yield lambda: until((pool / "importing").exists)
        elif request.param == "a lock":
            (pool / ".ptaskd").mkdir(mode=0o700)
            fcntl.flock(held.enter_context(open(pool / ".ptaskd/store.lock", "w")), fcntl.LOCK_EX)
            yield lambda: until((pool / ".ptaskd/pids/starting.pid").exists)
        else:
            server = held.enter_context(socket.create_server(("127.0.0.1", 0)))
            server.settimeout(WAIT_LIMIT)
            pool.configure(f'store = "postgresql://127.0.0.1:{server.getsockname()[1]}/tasks?connect_timeout=600"')
            yield lambda: held.enter_context(server.accept()[0])


def with_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize("flags", [[], ["--foreground"]])
def test_ctrl_c_ends_a_start_that_hangs(pool, hanging, flags):
    with pool.spawn("start", *flags, preexec_fn=with_ctrl_c) as start:
        hanging()
        start.send_signal(signal.SIGINT)
        assert (start.wait(WAIT_LIMIT), b"Traceback" in start.stderr.read()) == (130, False)
    until(lambda: not pool.processes())


def test_stop_ends_a_start_that_hangs(pool, hanging):
    with pool.spawn("start") as start:
        hanging()
        assert pool.run("stop").stderr == "ptaskd: stopped\n"
        assert (start.wait(WAIT_LIMIT), b"ended before the pool was ready" in start.stderr.read()) == (1, True)
    until(lambda: not pool.processes())


@pytest.mark.parametrize("hanging", ["an import"], indirect=True)
def test_stop_ends_a_start_in_the_foreground_and_one_that_waits_behind_it(pool, hanging):
    with pool.spawn("start", "--foreground") as first:
        hanging()
        with pool.spawn("start") as second:
            assert b"not ready yet" in second.stderr.readline()
            pool.run("stop")
            assert (first.wait(WAIT_LIMIT), second.wait(WAIT_LIMIT)) == (-signal.SIGTERM, 1)
    until(lambda: not pool.processes())


def test_a_start_with_more_workers_than_descriptors_is_refused(pool):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    assert "the limit on open files is 64" in pool.start(workers=100, preexec_fn=limit, code=2).stderr
    pool.start(workers=32, preexec_fn=limit)
    assert [each.state for each in pool.finish("true")] == ["succeeded"]
    pool.run("reload")
