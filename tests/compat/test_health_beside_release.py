"""Today's `health` judges a running pool of the release, which has no scoreboard and none of the newer tables."""

import json
import os
import signal

from harness import until
from pool_processes import freeze, until_asleep


def test_health_beside_a_running_pool_of_the_release(installed, gate):
    pool = installed
    pool.start()
    pool.run("submit", gate.command)
    gate.wait_until_reached()
    pool.install_today()
    pool.run("submit", "--delay", "1h", "true")
    assert pool.run("health").stdout == "OK\n"
    until_asleep([supervisor := pool.supervisor()])
    freeze(supervisor)
    try:
        found = json.loads(pool.run("health", "--json", code=1).stdout)
    finally:
        os.kill(supervisor, signal.SIGCONT)
    assert "supervisor" in [problem["check"] for problem in found["problems"]]
    until(lambda: pool.run("health", code=None).returncode == 0)
