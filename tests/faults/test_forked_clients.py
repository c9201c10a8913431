"""A program that uses a pool may fork, and its child may outlive it."""

import os
import subprocess
import sys

from ptaskd.system.flock import try_lock

_KILLED_WHILE_HOLDING = """
import os, signal, sys
from ptaskd.system.flock import Flock

lock = Flock(sys.argv[1])
with lock:
    pass
if os.fork() == 0:
    print("forked", flush=True)
    sys.stdin.read()
    os._exit(0)
with lock:
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_child_does_not_keep_the_lock_of_a_killed_parent(tmp_path):
    argv = [sys.executable, "-c", _KILLED_WHILE_HOLDING, tmp_path / "lock"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"forked\n"
        assert parent.wait() == -9
        descriptor = os.open(tmp_path / "lock", os.O_RDWR)
        try:
            assert try_lock(descriptor)
        finally:
            os.close(descriptor)
