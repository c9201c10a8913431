"""Today's code is installed over a pool of the release that is at work."""

import json
import os
import signal
import threading
from contextlib import contextmanager

from harness import until

MODULE = """
import asyncio, os, sys

def run(item):
    if item.startswith("sh "):
        os.system(item[3:])
    elif item == "raise":
        raise ValueError("as asked")
    elif item == "exit":
        sys.exit(4)
    elif item == "die":
        os._exit(5)
    elif item == "await":
        return later()
    else:
        print(item, os.environ["PTASKD_TASK_ID"])

async def later():
    await asyncio.sleep(0)
    print("awaited")
"""
CALLS = '[queues.calls]\ncall = "work:run"\n'


@contextmanager
def steady_lines(*pools):
    """Lines flow into each pool during the block. After it, each has run once, in one attempt."""
    done, written = threading.Event(), []
    journal = pools[0] / "journal"

    def write():
        while not done.wait(0.05):
            if len(written) > len(ran()) + 100:  # on a slow machine, other tasks would wait behind ever more lines
                continue
            for pool in pools:
                pool.write(f"echo {len(written)} >> {journal}")
                written.append(len(written))

    def ran():
        return sorted(map(int, journal.read_text().split())) if journal.exists() else []

    (writer := threading.Thread(target=write)).start()
    try:
        until(ran)
        yield
        so_far = len(written)
        until(lambda: len(ran()) > so_far)
    finally:
        done.set()
        writer.join()
    until(lambda: len(ran()) >= len(written))
    assert ran() == written
    assert {task.attempts for task in pools[0].client.list() if str(journal) in task.command} == {1}


def assert_calls_work(pool, first):
    """One worker is free. After `die` it must start a new process for its calls."""
    pool.write("die", "plain", "raise", "exit", "await", fifo="calls.fifo")
    pool.reach(first + 4, "succeeded")
    died, plain, raised, exited = (pool.client.show(first + offset) for offset in range(4))
    assert (died.exit_code, plain.state, raised.error, exited.exit_code) == (5, "succeeded", "ValueError: as asked", 4)
    assert (pool.stdout(first + 1), pool.stdout(first + 4)) == (f"plain {first + 1}\n", "awaited\n")


def test_a_busy_pool_reloads_with_no_task_disturbed(installed, gate):
    pool = installed
    (pool / "work.py").write_text(MODULE)
    pool.configure(f'keep = "1h"\n{CALLS}')
    pool.start(workers=3)
    pool.write(f"echo before; {gate.command}; seq 20000")
    gate.wait_until_reached()
    pool.write(f"sh {gate.command}; echo called", fifo="calls.fifo")
    held = gate.wait_until_reached(2)
    supervisor, old_workers = pool.supervisor(), pool.workers()

    pool.install_today()
    assert_calls_work(pool, first=3)
    assert (pool.workers(), pool.is_migrated()) == (old_workers, False)
    with steady_lines(pool):
        pool.run("reload")
    assert (pool.supervisor(), pool.is_migrated(), pool.hosts_free_of_the_release()) == (supervisor, True, [])
    assert len(set(pool.workers()) & set(old_workers)) == 2

    gate.open()
    assert [pool.reach(task, "succeeded").attempts for task in (1, 2)] == [1, 1]
    assert gate.pids() == held
    assert (pool.stdout(1).split(), pool.stdout(2)) == (["before", *map(str, range(1, 20_001))], "called\n")
    until(pool.hosts_free_of_the_release)
    assert not set(pool.workers()) & set(old_workers)
    pool.sql("UPDATE tasks SET finished_at = finished_at - 7200 WHERE id = 4")
    pool.write("true")
    until(lambda: pool.state(4) is None, "keep to prune the task")
    assert "Traceback" not in pool.log()


def test_new_commands_work_beside_the_release_and_do_not_migrate(installed, gate):
    pool = installed
    pool.start(workers=1)
    schema = pool.schema()
    pool.install_today()
    pool.run("pause")
    pool.submit("--name", "first", "false")
    pool.run("edit", 1, "--command", gate.command)
    pool.submit("--after", "first", "echo second")
    pool.run("resume")
    gate.wait_until_reached()
    pool.run("cancel", 1)
    gate.open()
    pool.run("retry", 1, 2)
    pool.run("wait", 1, 2)
    assert pool.run("logs", 2).stdout == "second\n"
    pool.run("scale", 2)
    assert pool.run("status").stdout.endswith("OK: 2/2\n")
    assert "already started" in pool.start().stderr
    pool.run("prune", "--state", "succeeded")
    assert pool.listed() == []
    pool.run("stop")
    assert (pool.processes(), pool.schema()) == ([], schema)


def test_two_hosts_are_upgraded_one_at_a_time_while_both_work(make_installed, url, gate):
    hosts = one, two = make_installed("one", url), make_installed("two", url)
    for host in hosts:
        host.configure(f"[resources.{host.directory.name}]\namount = 9")
        host.start()
    for host in hosts:
        host.submit("--needs", host.directory.name, gate.command)
    held = gate.wait_until_reached(2)

    def assert_each_runs_a_task_of_the_other():
        for here, there in ((one, "two"), (two, "one")):
            task = here.reach(here.submit("--needs", there, "echo hello"), "succeeded")
            assert (task.host, here.stdout(task.id)) == (there, "hello\n")

    with steady_lines(one, two):
        one.install_today()
        one.run("reload")
        assert one.is_migrated()
        two.run("scale", 3)  # the release's new worker opens the migrated store
        assert_each_runs_a_task_of_the_other()
        two.install_today()
        two.run("reload")
        assert_each_runs_a_task_of_the_other()
    assert one.hosts_free_of_the_release() == []
    gate.open()
    assert [one.reach(task, "succeeded").attempts for task in (1, 2)] == [1, 1]
    assert gate.pids() == held
    until(lambda: one.hosts_free_of_the_release() == ["one", "two"])


def test_a_pool_can_go_back_to_the_release_and_forward_again(installed, gate):
    pool = installed
    pool.install_today()
    pool.start()
    assert pool.hosts_free_of_the_release()
    pool.finish("echo new")
    pool.write(gate.command)
    gate.wait_until_reached()

    pool.install_release()
    pool.run("reload")
    assert pool.hosts_free_of_the_release() == []
    gate.open()
    assert pool.reach(2, "succeeded").attempts == 1
    pool.run("restart")
    pool.run("submit", "--wait", "true")
    assert pool.run("logs", 1).stdout == "new\n"

    pool.install_today()
    pool.run("reload")
    until(pool.hosts_free_of_the_release)
    assert [task.state for task in pool.finish("true")] == ["succeeded"] * 4


def test_a_running_pool_needs_none_of_its_installed_files(installed, gate):
    pool = installed
    (pool / "work.py").write_text(MODULE)
    pool.install_today()
    pool.configure(f'keep = "1h"\nmin_free_memory = "1K"\non_finish = "echo >> finished"\n{CALLS}')
    pool.start(workers=1)
    supervisor = pool.supervisor()
    pool.uninstall()

    assert_calls_work(pool, first=1)
    lines = [
        {"command": "true", "priorty": 1},
        {"command": "true", "needs": {"nothing": 1}},
        {"command": "sleep 60", "timeout": 0.05, "name": "slow"},
        {"command": "true", "after": "slow"},
        {"command": ["no-such-program"]},
        {"command": "seq 50000", "delay": 0.05, "unique": "key"},
    ]
    tasks = pool.finish(*map(json.dumps, lines))[5:]
    assert [task.reason for task in tasks] == ["rejected", "rejected", "timeout", "dependency", "spawn", None]
    pool.client.scale(2)
    pool.write(gate.command)
    gate.wait_until_reached()
    pool.client.cancel(12)
    pool.sql("UPDATE tasks SET finished_at = finished_at - 7200 WHERE id = 2")
    pool.write("true")
    until(lambda: pool.state(2) is None, "keep to prune the task")
    until(lambda: len((pool / "finished").read_text()) == 13)
    os.kill(supervisor, signal.SIGTERM)
    until(lambda: not pool.processes())
    assert "the pool has stopped" in pool.log()
    assert "Traceback" not in pool.log()
