"""The process tree's way to suspend and measure. Cgroups are checked in a virtual machine, by check-systemd.sh."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from harness import WAIT_LIMIT, until

from ptaskd.system import attempt_processes
from ptaskd.system.attempt_processes import AttemptProcesses
from ptaskd.system.delegation import is_delegated
from ptaskd.system.mounts import filesystem_type
from ptaskd.system.process import TOKEN_VARIABLE, is_at_rest

MIB = 1 << 20


@pytest.fixture
def start():
    """Starts a Python program as an attempt, and returns its processes once it has printed a line."""
    with ExitStack() as cleanup:

        def start(program):
            token = os.urandom(8).hex()
            child = cleanup.enter_context(
                subprocess.Popen(
                    [sys.executable, "-c", f"import mmap, os, signal, time\n{program}"],
                    env={**os.environ, TOKEN_VARIABLE: token},
                    stdout=subprocess.PIPE,
                    start_new_session=True,
                )
            )
            processes = AttemptProcesses(token, None)
            cleanup.callback(processes.kill, 10)
            assert child.stdout.readline()
            return processes

        yield start


def test_suspend_catches_children_that_are_being_forked(start, monkeypatch):
    monkeypatch.setattr(attempt_processes, "_SECONDS_TO_STOP", WAIT_LIMIT)  # a busy machine can hold up a fork
    processes = start(
        "kept = b'x' * (30 << 20)\n"  # so that a fork takes a while
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True)\n"
        "while os.fork(): time.sleep(0.002)\n"
        "os.setsid(); time.sleep(0.05); os._exit(0)"
    )
    for _ in range(5):
        processes.suspend()
        stopped = processes.members()
        until(lambda: all(is_at_rest(member.pid) for member in stopped), "every member to stop")  # noqa: B023
        assert processes.members() == stopped
        processes.unsuspend()
        until(lambda: set(processes.members()) - set(stopped), "a new fork")  # noqa: B023


def test_memory_of_all_processes_is_added_up(start):
    processes = start(
        "if os.fork() == 0 and os.fork() == 0: os.setsid(); print(flush=True)\n"
        "kept = b'x' * (30 << 20); time.sleep(1000)"
    )
    assert processes.memory_past_limit() is None
    processes.limit(90 * MIB, None)
    assert 90 * MIB < until(processes.memory_past_limit, "three times 30 MiB") < 120 * MIB
    processes.limit(120 * MIB, None)
    assert processes.memory_past_limit() is None


def test_shared_pages_count_once(start):
    processes = start(
        "kept = b'x' * (40 << 20)\nif all(os.fork() for _ in range(4)): print(flush=True)\ntime.sleep(1000)"
    )
    processes.limit(70 * MIB, None)
    assert processes.memory_past_limit() is None
    processes.limit(30 * MIB, None)
    assert 40 * MIB < processes.memory_past_limit() < 70 * MIB


def test_mapped_file_does_not_count(start, tmp_path):
    if filesystem_type(str(tmp_path)) == "tmpfs":  # its files are memory, and do count
        tmp_path = Path("/var/tmp")
    processes = start(
        f"import tempfile; file = tempfile.TemporaryFile(dir={str(tmp_path)!r}); file.truncate(60 << 20)\n"
        "pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ); pages.find(b'x')\n"
        "print(flush=True); time.sleep(1000)"
    )
    processes.limit(30 * MIB, None)
    assert processes.memory_past_limit() is None
    processes.limit(MIB, None)
    assert processes.memory_past_limit() > MIB


UNIT = {"Delegate": "yes", "ControlGroup": "/system.slice/a.service", "MainPID": "70", "KillMode": "mixed"}


def test_unit_that_delegates_to_this_process_is_used():
    assert is_delegated(UNIT, "/system.slice/a.service", 70)


@pytest.mark.parametrize(
    "difference",
    [{"Delegate": "no"}, {"MainPID": "69"}, {"ControlGroup": "/system.slice/b.service"}, {"KillMode": "process"}],
)
def test_any_other_unit_is_left_alone(difference):
    assert not is_delegated(UNIT | difference, "/system.slice/a.service", 70)
