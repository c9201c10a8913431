"""The options `max_memory`, `max_cpus`, `nice` and `idle_timeout`, in a pool that has no cgroup."""

import ctypes
import json
import os
import re
import resource
import shlex
import signal
import sys
import time
from functools import partial

import pytest
from harness import until

import ptaskd
from ptaskd.system.attempt_processes import MEMORY_INTERVAL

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
STOPPABLE = """
import signal, time
asked = []
signal.signal(signal.SIGUSR1, lambda *_: asked.append(1))
def run(item):
    open("began", "w").close()
    while item == "wait" and not asked:
        time.sleep(0.01)
    print(bool(asked))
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


def test_an_executor_has_an_idle_timeout_and_no_terminal(batch):
    with pytest.raises(ptaskd.UsageError, match="does not take tty="):
        ptaskd.Executor(tty=True)
    with ptaskd.Executor(max_workers=1, idle_timeout=0.1) as executor:
        with pytest.raises(ptaskd.TaskFailed, match="printed nothing for its idle timeout") as raised:
            executor.submit(signal.pause).result()
        assert raised.value.task.reason == "timeout"


def test_an_executor_on_a_running_pool_has_limits_and_a_hook(pool):
    pool.start(workers=1)
    hook, nice = "echo $PTASKD_TASK_STATE >> ended", min(19, os.nice(0) + 3)
    with pool.client.executor(max_memory="100M", nice=nice, on_finish=hook) as executor:
        assert executor.submit(os.nice, 0).result() == nice
        too_large = executor.submit(lambda: (b"x" * (150 << 20), signal.pause()))
        assert too_large.exception().task.reason == "memory"
    with pool.client.executor(idle_timeout=0.1, on_finish=hook) as executor:
        assert "idle timeout" in executor.submit(signal.pause).exception().task.error
    ended = pool / "ended"
    until(lambda: ended.exists() and ended.read_text().split() == ["succeeded", "failed", "failed"])


def test_a_cpu_limit_is_refused_at_once_by_a_pool_without_a_cgroup(pool):
    pool.configure("")
    early = pool.client.submit("touch ran", max_cpus=1)
    pool.start(workers=1)
    failed = pool.reach(early.id, "failed")
    assert (failed.reason, "needs a delegated cgroup" in failed.error) == ("spawn", True)
    assert "systemd unit" in pool.run("map", "--submit", "--max-cpus", 1, "true", ":::", 1, code=2).stderr
    client = pool.client
    for refused in (
        lambda: client.submit("true", max_cpus=1),
        lambda: client.edit(early, max_cpus=2),
        lambda: client.retry(early, max_cpus=2),
        lambda: client.executor(max_cpus=1),
    ):
        with pytest.raises(ptaskd.UsageError, match="needs a delegated cgroup"):
            refused()
    assert ([task.state for task in client.list()], (pool / "ran").exists()) == (["failed"], False)
    client.retry(early, max_cpus=0)
    pool.reach(early.id, "succeeded")


def test_a_cpu_limit_needs_one_live_host_with_a_cgroup(host, server, url):
    sql = partial(server.sql, url=url)
    desk = host("desk", workers=0)
    host("a")
    with pytest.raises(ptaskd.UsageError, match=r"no live host can limit CPUs; host a: .*systemd unit"):
        desk.client.submit("true", max_cpus=1)
    sql("INSERT INTO hosts SELECT 'b', pool, workers, resources, lease, seen_at FROM hosts")
    sql("INSERT INTO host_code SELECT 'b', supervisor, workers, NULL FROM host_code")
    desk.client.submit("true", max_cpus=1, delay="1h")
    sql("UPDATE hosts SET seen_at = 0 WHERE name = 'b'")
    with pytest.raises(ptaskd.UsageError, match="no live host"):
        desk.client.submit("true", max_cpus=1)


def test_a_cpu_limit_in_the_settings_stops_a_start_and_a_reload(pool):
    pool.configure("[schedules.job]\nevery = '1h'\ncommand = 'true'\nmax_cpus = 1")
    assert "[schedules.job] has max_cpus" in pool.run("start", code=2).stderr
    pool.configure("")
    pool.start(workers=1)
    pool.configure("[queues.slow]\nmax_cpus = 1")
    assert "[queues.slow] has max_cpus" in pool.run("reload", code=2).stderr
    assert pool.client.submit("true", wait=True).state == "succeeded"


def test_a_batch_refuses_a_cpu_limit(batch):
    assert "a batch has none" in batch.run("map", "--max-cpus", 1, "touch", ":::", "ran", code=2).stderr
    assert not (batch / "ran").exists()
    with pytest.raises(ptaskd.UsageError, match="own pool has none"):
        ptaskd.Executor(max_cpus=1)


def test_a_task_script_honours_a_niceness_and_refuses_a_terminal(batch):
    (batch / "tasks.sh").write_text("register_tasks() { nice > own; run_task show nice; }\n")
    assert "19" in batch.run("run", "--nice", 19, "tasks.sh").stdout.splitlines()
    assert int((batch / "own").read_text()) == os.nice(0)
    assert "--tty cannot apply to a task script" in batch.run("run", "--tty", "tasks.sh", code=2).stderr


def test_an_empty_value_lifts_the_limit_of_a_running_task(pool, gate):
    pool.start(workers=1)
    task = pool.client.submit(f"{gate.command}; {HOLD}", max_memory="30M")
    gate.wait_until_reached()
    pool.client.edit(task, max_memory="")
    gate.open()
    until(lambda: max(each.memory_info().rss for each in pool.processes()) > 60 << 20)
    pool.client.edit(task, timeout=time.time() - pool.client.show(task).started_at.timestamp() + 2 * MEMORY_INTERVAL)
    assert pool.reach(task.id, "failed").reason == "timeout"


def test_a_signal_to_one_call_does_not_reach_the_next(pool):
    (pool / "calls.py").write_text(STOPPABLE)
    pool.start("--call", "calls:run", workers=1)
    first, second = pool.client.submit_many(["wait", "next"])
    until((pool / "began").exists)
    pool.client.signal("USR1", first)
    pool.finish()
    assert (pool.stdout(first.id), pool.stdout(second.id)) == ("True\n", "False\n")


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
    """A busy machine may silence the task before its last line, so the task prints the time of each."""
    pool.start()
    line = "for n in $(seq 13); do date +%s.%N >&2; sleep 0.1; done; sleep 600"
    task = pool.reach(pool.submit("--idle-timeout", 1, line), "failed")
    assert (task.reason, task.error) == ("timeout", "it printed nothing for its idle timeout of 1s")
    began, ended = task.started_at.timestamp(), task.finished_at.timestamp()
    times = [began, began, *map(float, pool.client.logs(task.id).stderr.split()), ended]
    # A line is printed somewhere between its own time and the next, so a silence lies within two steps.
    assert max(later - earlier for earlier, later in zip(times, times[2:], strict=False)) >= 1
