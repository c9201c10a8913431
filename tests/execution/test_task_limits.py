"""The options `max_memory`, `max_cpus`, `nice` and `idle_timeout`, in a pool that has no cgroup."""

import ctypes
import json
import os
import re
import resource
import shlex
import signal
import sys

import pytest

import ptaskd

HOLD = f"{shlex.quote(sys.executable)} -c 'import signal; data = b\"x\" * (60 << 20); signal.pause()'"
PR_CAPBSET_DROP, CAP_SYS_NICE = 24, 23
CALLS = """
import os, signal
kept = []
def run(item):
    print(os.getpid(), os.nice(0))
    if item != "small":
        kept.append(b"x" * (100 << 20))
    if item == "hold":
        signal.pause()
"""


def test_memory_counts_for_all_processes_together(pool):
    pool.start()
    task = pool.reach(pool.submit("--max-memory", "100M", f"{HOLD} & setsid {HOLD} & wait"), "failed")
    used = re.fullmatch(r"it used ([\d.]+) MiB of memory, and its limit is 100 MiB", task.error)
    assert task.reason == "memory"
    assert 100 <= float(used[1]) < 200
    assert json.loads(pool.run("results", "--json").stdout)["peak_memory"] > 100 << 20


def test_a_task_below_its_limit_is_left_alone(pool):
    pool.start()
    task = pool.reach(pool.submit("--max-memory", "100M", "--timeout", 1, HOLD), "failed")
    assert task.reason == "timeout"


def test_a_call_past_its_limit_costs_only_that_call(pool):
    (pool / "calls.py").write_text(CALLS)
    pool.start("--call", "calls:run", workers=1)
    pool.submit("keep")
    for item in ("small", "small", "hold", "keep", "small"):
        pool.submit("--max-memory", "80M", item)
    assert [task.reason for task in pool.finish()] == [None, None, None, "memory", "memory", None]
    assert pool.stdout(1) != pool.stdout(2) == pool.stdout(3)


def test_an_executor_has_limits_too(batch):
    def hold():
        data = b"x" * (150 << 20)
        signal.pause()
        return data

    nice = min(19, os.nice(0) + 3)
    with ptaskd.Executor(max_workers=1, max_memory="100M", nice=nice) as executor:
        with pytest.raises(ptaskd.TaskFailed, match="its limit is 100 MiB") as raised:
            executor.submit(hold).result()
        assert raised.value.task.reason == "memory"
        assert executor.submit(os.nice, 0).result() == nice


def test_a_cpu_limit_without_a_cgroup_is_refused(pool):
    pool.start()
    task = pool.reach(pool.submit("--max-cpus", 1, "touch ran"), "failed")
    assert task.reason == "spawn"
    assert "needs a delegated cgroup" in task.error
    assert not (pool / "ran").exists()


def test_niceness_does_not_pass_to_the_next_task(pool):
    (pool / "calls.py").write_text(CALLS)
    pool.configure('[queues.calls]\ncall = "calls:run"\n')
    pool.start(workers=1)
    for arguments in (["nice"], ["--queue", "calls", "small"]):
        pool.submit("--nice", 19, *arguments)
        pool.submit(*arguments)
    assert [int(pool.stdout(task.id).split()[-1]) for task in pool.finish()] == [19, os.nice(0)] * 2


def test_a_forked_task_gets_the_same_signals_and_descriptors(pool):
    pool.start()
    line = "grep '^Sig[BI]' /proc/self/status; ls /proc/self/fd; pwd"
    pool.submit(line)
    pool.submit("--nice", 19, line)
    pool.finish()
    assert pool.stdout(1) == pool.stdout(2) != ""


def test_a_niceness_without_the_right_is_explained(pool):
    def drop_the_right():
        resource.setrlimit(resource.RLIMIT_NICE, (0, 0))
        libc = ctypes.CDLL(None)
        libc.prctl(PR_CAPBSET_DROP, CAP_SYS_NICE, 0, 0, 0)  # an ordinary user may not, and need not

    pool.start(preexec_fn=drop_the_right)
    task = pool.reach(pool.submit("--nice", -20, "touch ran"), "failed")
    assert task.reason == "spawn"
    assert "--nice -20 is below the pool's own niceness" in task.error
    assert not (pool / "ran").exists()


def test_idle_timeout_counts_from_the_last_output(pool):
    pool.start()
    line = "for n in $(seq 12); do echo $n >&2; sleep 0.1; done; echo quiet; sleep 600"
    task = pool.reach(pool.submit("--idle-timeout", 1, line), "failed")
    assert (task.reason, task.error) == ("timeout", "it printed nothing for its idle timeout of 1s")
    assert pool.stdout(task.id) == "quiet\n"
