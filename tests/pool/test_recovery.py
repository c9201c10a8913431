"""Whatever dies, no task is lost, none runs twice at once, and the pool is back to N."""

import fcntl
import os
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest
from harness import WAIT_LIMIT, is_alive, kill, until
from pool_processes import context_switches, freeze, holder, slots_of, supervisor_of, until_asleep, workers_of

from ptaskd.ipc.slots import ORDER_SIGNAL
from ptaskd.system.process import boot_id

HOPPER = """
import os, time
open("hopping", "w").close()
while os.path.exists("hopping"):
    time.sleep(0.001)
    if os.fork():
        os._exit(0)
"""


def reasons(pool, task):
    return [attempt.reason for attempt in pool.client.attempts(task)]


def pid_in(path):
    return int(until(lambda: path.exists() and path.read_text()))


def kill_pool(pool):
    kill(supervisor_of(pool), *workers_of(pool))


@contextmanager
def stranger():
    with subprocess.Popen(["sleep", "600"], env={}, start_new_session=True) as process:
        try:
            yield process.pid
            assert psutil.Process(process.pid).status() != psutil.STATUS_STOPPED
            assert process.poll() is None
        finally:
            process.kill()


@pytest.mark.parametrize(
    "hiding",
    [
        "sleep 600 & echo $! > pid",
        "setsid sleep 600 & echo $! > pid",
        "(setsid sleep 600 & echo $! > pid)",
        "(env -i sleep 600 & echo $! > pid)",
        "env -i setsid sleep 600 & echo $! > pid",
    ],
)
def test_killed_workers_task_is_gone_before_it_runs_again(pool, gate, hiding):
    pool.start(workers=1)
    pool.write(f"if [ -e pid ]; then ! [ -e /proc/$(< pid)/exe ]; else {hiding}; {gate.command}; fi")
    [first] = gate.wait_until_reached()
    kill(holder(pool, 1))
    assert pool.finish()[0].state == "succeeded"
    assert reasons(pool, 1) == ["interrupted", None]
    assert not is_alive(first)


def test_process_that_keeps_forking_and_exiting_does_not_slip_through(pool):
    (pool / "hop.py").write_text(HOPPER)
    pool.start(workers=1)
    pool.write("exec 9>> lock; flock -n 9 && { [ -e hopping ] || { setsid python3 -S hop.py & sleep 600; }; }")
    try:
        until((pool / "hopping").exists)
        kill(holder(pool, 1))
        assert pool.finish()[0].state == "succeeded"
    finally:
        (pool / "hopping").unlink()


def test_wakeup_goes_to_the_idle_worker(pool, gate):
    pool.start(workers=2)
    pool.write(gate.command)
    gate.wait_until_reached()
    busy = holder(pool, slot := pool.client.show(1).worker)
    until_asleep(others := [supervisor_of(pool), holder(pool, 3 - slot)])
    with open(pool / ".ptaskd/store.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a timer may wake the supervisor at any moment
        freeze(*others)
    pool.client.submit("true")
    before = context_switches([busy])
    os.kill(busy, ORDER_SIGNAL)
    until(lambda: context_switches([busy]) != before)
    until_asleep([busy])
    os.kill(others[1], signal.SIGCONT)
    pool.reach(2, "succeeded")


def test_writers_do_not_wait_while_another_process_keeps_the_store(pool):
    pool.start()
    with open(pool / ".ptaskd/store.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        pool.write(*["# three times what a pipe holds " + "." * 1000] * 3000, "true")
    assert [task.state for task in pool.finish()] == ["succeeded"]


def test_recovery_spares_other_tasks_and_what_earlier_ones_left(pool, gate):
    pool.start(workers=1)
    pool.finish("sleep 600 & echo $! > left")
    pool.write(gate.command, gate.command)
    gate.wait_until_reached()
    pool.client.scale(2)
    _, neighbour = gate.wait_until_reached(2)
    kill(holder(pool, 1))
    gate.wait_until_reached(3)
    assert is_alive(neighbour)
    assert is_alive(pid_in(pool / "left"))
    kill(pid_in(pool / "left"))


def test_task_fails_at_its_third_crash(pool):
    pool.start("--retries", 5, workers=1)
    murderer, after = pool.finish("kill -9 $PPID; exec env -i sleep 600", "true")
    assert (murderer.state, murderer.reason, after.state) == ("failed", "interrupted", "succeeded")
    assert reasons(pool, 1) == ["interrupted"] * 3
    pool.client.retry(1)
    assert pool.finish()[0].attempts == 6
    assert len(pool.processes()) == 2


def test_task_that_terminates_its_worker_cannot_do_so_for_ever(pool):
    pool.start(workers=1)
    [task] = pool.finish("kill $PPID; sleep 600")
    assert (task.state, task.reason, task.attempts) == ("failed", "interrupted", 3)


@pytest.mark.parametrize("fault", ["worker", "pool", "stop"])
def test_on_interrupt_fail_runs_a_task_at_most_once(pool, gate, fault):
    pool.start(workers=1)
    pool.client.submit(gate.command, on_interrupt="fail", retries=3)
    gate.wait_until_reached()
    if fault == "stop":
        pool.run("stop")
    else:
        kill(holder(pool, 1), *[supervisor_of(pool)] * (fault == "pool"))
    if fault != "worker":
        pool.start(workers=1)
    [task] = pool.finish()
    assert (task.state, task.reason, task.attempts) == ("failed", "interrupted", 1)
    assert not any(map(is_alive, gate.pids()))


def test_tasks_outlive_the_supervisor_and_are_recorded_without_it(pool, gate):
    pool.start(workers=3)
    pool.write(f"{gate.command}; echo done", gate.command)
    gate.wait_until_reached(2)
    kill(supervisor_of(pool))
    until(lambda: len(workers_of(pool)) == 2, "the idle worker to leave")
    assert "the supervisor is gone" in pool.run("status", code=3).stderr
    pool.write(*["# more than a pipe holds " + "." * 1000] * 3000, "touch late")
    gate.open()
    until(lambda: not pool.processes())
    assert [(task.state, task.attempts) for task in pool.client.list()] == [("succeeded", 1)] * 2 + [("queued", 0)]
    assert pool.stdout(1) == "done\n"


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_next_start_counts_the_workers_of_a_killed_supervisor(pool, gate, workers):
    pool.start(workers=2)
    pool.write(*[gate.command] * 6)
    gate.wait_until_reached(2)
    kill(supervisor_of(pool))
    pool.start(workers=workers)
    assert len(workers_of(pool)) == max(workers, 2)
    gate.wait_until_reached(reached := max(workers, 2))
    gate.let_through(reached)
    gate.wait_until_reached(reached + workers)
    assert len(workers_of(pool)) == workers
    gate.open()
    assert [(task.state, task.attempts) for task in pool.finish()] == [("succeeded", 1)] * 6


def test_worker_of_a_killed_supervisor_is_recovered_by_the_next(pool, gate):
    pool.start(workers=1)
    pool.write(gate.command)
    [first] = gate.wait_until_reached()
    kill(supervisor_of(pool))
    pool.start(workers=1)
    kill(holder(pool, 1))
    gate.wait_until_reached(2)
    assert not is_alive(first)


@pytest.mark.parametrize("tasks_too", [False, True])
def test_twenty_tasks_all_finish_after_the_whole_pool_is_killed(pool, gate, tasks_too):
    pool.start(workers=4)
    pool.write(*[gate.command] * 20)
    first = gate.wait_until_reached(4)
    kill(supervisor_of(pool), *workers_of(pool), *first * tasks_too)
    pool.start(workers=2)
    assert not any(map(is_alive, first))
    gate.open()
    assert [(task.state, task.attempts) for task in pool.finish()] == [("succeeded", 2)] * 4 + [("succeeded", 1)] * 16


@pytest.mark.parametrize("writer_stays", [False, True])
def test_line_cut_by_the_death_of_the_pool_never_runs(pool, writer_stays):
    pool.start()
    with open(pool.fifo, "wb", buffering=0) as writer:
        writer.write(b"touch whole\ntouch half")
        pool.reach(1, "succeeded")
        kill_pool(pool)
        if writer_stays:
            pool.start()
            writer.write(b"; touch rest\n")
    if not writer_stays:
        pool.start()
    tasks = pool.finish("touch next")
    assert [task.reason for task in tasks] == [None, *["rejected"] * (1 + writer_stays), None]
    assert [name for name in ("whole", "half", "rest", "next") if (pool / name).exists()] == ["whole", "next"]


def test_pids_from_before_a_reboot_are_not_signalled(pool):
    """The task stays alive without its token. So it is a stranger with the same PID, start time, group and session."""
    pool.start(workers=1)
    pool.write("[ -e pid ] || exec env -i sh -c 'echo $$ > pid; exec sleep 600'")
    namesake = pid_in(pool / "pid")
    try:
        until(lambda: slots_of(pool).note(1).get("leader", [0])[0] == namesake)
        kill_pool(pool)
        slot = pool / ".ptaskd/slots/1"
        slot.write_bytes(slot.read_bytes().replace(boot_id().encode(), b"0" * len(boot_id())))
        assert pool.run("status", code=3).stdout.endswith("NOK\n")
        pool.start(workers=1)
        assert pool.finish()[0].state == "succeeded"
        assert reasons(pool, 1) == ["interrupted", None]
        pool.run("stop")
        assert is_alive(namesake)
    finally:
        kill(namesake)


def test_power_cut_may_leave_anything_in_the_slots(pool, gate):
    pool.start(workers=3)
    pool.write(*[gate.command] * 3)
    first = gate.wait_until_reached(3)
    kill_pool(pool)
    (pool / ".ptaskd/slots/1").write_bytes(b"")
    (pool / ".ptaskd/slots/2").write_bytes(bytes(range(256)) * 16)
    (pool / ".ptaskd/slots/3").unlink()
    pool.start(workers=3)
    assert not any(map(is_alive, first))
    gate.open()
    assert [task.state for task in pool.finish()] == ["succeeded"] * 3


def test_no_pid_file_is_believed(pool):
    pool.start()
    kill_pool(pool)
    with stranger() as pid:
        contents = {
            "supervisor": f"{pid}\n",
            "worker-1": f"{pid}\n",
            "worker-2": "",
            "worker-3": "\0-1",
            "worker-9": "x",
        }

        def plant():
            for name, content in contents.items():
                (pool / f".ptaskd/pids/{name}.pid").write_text(content)

        plant()
        assert pool.run("status", code=3).stdout.splitlines()[-1] == "NOK"
        pool.run("reload", code=3)
        assert "already stopped" in pool.run("stop").stderr
        plant()
        pool.start()
        assert {int(path.read_text()) for path in (pool / ".ptaskd/pids").iterdir()} == {
            supervisor_of(pool),
            *workers_of(pool),
        }
        plant()
        assert pool.run("status").stdout.splitlines()[-1] == "OK: 2/2"
        pool.run("stop")
        assert not pool.processes()
        assert not os.listdir(pool / ".ptaskd/pids")


def test_copy_of_a_live_pool_leaves_the_originals_tasks_alone(pool, make_pool, gate):
    pool.start(workers=1)
    pool.write(gate.command)
    [original] = gate.wait_until_reached()
    freeze(*(members := [supervisor_of(pool), holder(pool, 1)]))
    copy = make_pool("copy")
    subprocess.run(["cp", "-a", f"{pool.directory}/.", copy.directory], check=True, timeout=WAIT_LIMIT)
    for pid in members:
        os.kill(pid, signal.SIGCONT)
    copy.start(workers=1)
    gate.wait_until_reached(2)
    copy.run("stop")
    assert is_alive(original)


def test_worker_that_closed_the_fifo_is_not_a_reader(pool):
    """The last worker of one supervisor is still tidying up when the next supervisor dies too."""
    pool.start(workers=1)
    pool.finish("true")
    with open(pool / ".ptaskd/store.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        kill(supervisor_of(pool))
        until(lambda: not slots_of(pool).readers())
        until_asleep([holder(pool, 1)])
        freeze(holder(pool, 1))
    slots_of(pool).set_order(1, {"leave": True})  # or the start would give that order, and thaw it
    pool.start(workers=2)
    until_asleep([supervisor_of(pool), worker := holder(pool, 2)])
    freeze(worker)
    kill(supervisor_of(pool))
    pool.write("true")
    os.kill(worker, signal.SIGCONT)
    until(lambda: not is_alive(worker))
    assert len(pool.client.list()) == 2
