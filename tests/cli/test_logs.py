"""ptaskd logs"""

import subprocess

from harness import WAIT_LIMIT


def test_logs_keeps_streams_bytes_and_order(pool):
    pool.start()
    pool.finish("sleep 0.1; printf 'a\\351'; echo e1 >&2", "seq 100000", "true", "echo z; echo e2 > /dev/stderr")
    done = pool.run("logs", "--all", text=False)
    assert done.stdout == b"a\xe9" + subprocess.check_output(["seq", "100000"]) + b"z\n"
    assert done.stderr == b"e1\ne2\n"
    assert pool.run("logs", 2, 4, "--tail", 2).stdout == "99999\n100000\nz\n"
    assert "no attempt 2" in pool.run("logs", 1, "--attempt", 2, code=2).stderr
    assert "task 4 attempt 1 starts on worker" in pool.run("logs", "--pool").stdout
    assert pool.shell("ptaskd logs 2 2>&1 | head -1") == "1\n"


def test_follow_covers_every_attempt(pool, gate):
    pool.start()
    pool.client.pause()
    pool.client.submit(f"echo try $PTASKD_ATTEMPT; {gate.command}; false", retries=1, retry_delay=0)
    with pool.spawn("logs", "-f", 1) as follow:
        pool.client.resume()
        assert follow.stdout.readline() == b"try 1\n"
        gate.open()
        assert (follow.stdout.read(), follow.wait(WAIT_LIMIT)) == (b"try 2\n", 0)
