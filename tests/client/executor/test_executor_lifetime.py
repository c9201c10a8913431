"""What becomes of futures when the script exits, forks or is interrupted, and when the pool or its store goes away."""

import signal
import subprocess
import sys
import threading
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager

import pytest
from harness import WAIT_LIMIT, until
from pool_processes import until_asleep

import ptaskd
from ptaskd.client.executor.loop import Loop


@contextmanager
def script(pool, source):
    command = [sys.executable, "-uc", f"import os, time, ptaskd\n{source}"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=pool.directory, env=pool.env, text=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(pool, source):
    with script(pool, source) as process:
        out, err = process.communicate(timeout=WAIT_LIMIT)
    assert (process.returncode, err) == (0, "")
    return out


def test_exit_without_shutdown_finishes_the_calls_of_a_private_pool(batch):
    source = "ptaskd.Executor(1).submit(print, 'called').add_done_callback(lambda _: print('done'))"
    assert output_of(batch, source) == "called\ndone\n"


@pytest.mark.parametrize("options, cancelled", [("", [False, True, True]), ("delay='1h'", [True, True, True])])
def test_shutdown_cancels_only_the_calls_that_have_to_wait(batch, options, cancelled):
    source = f"""
executor = ptaskd.Executor(1, {options})
futures = [executor.submit(lambda: [time.sleep(0.01) for _ in iter(lambda: os.path.exists("go"), True)]) for _ in "abc"]
executor.shutdown(wait=False, cancel_futures=True)
open("go", "w").close()
executor.shutdown()
os.remove("go")
print([future.cancelled() for future in futures])
"""
    assert output_of(batch, source) == f"{cancelled}\n"


def test_rerun_returns_stored_instances_of_its_own_classes(batch):
    source = """
import dataclasses
@dataclasses.dataclass
class Point:
    x: int
def make(x):
    print(x)
    return Point(x)
with ptaskd.Executor(1, record="record") as executor:
    assert list(executor.map(make, {0}, chunksize=3)) == [Point(x) for x in {0}]
"""
    assert output_of(batch, source.format([1, 3])).split() == ["1", "3"]
    assert output_of(batch, source.format([0, 1, 2, 3, 4])).split() == ["0", "2", "4"]


@pytest.mark.parametrize(
    "block", ["with executor: work()", "with executor: work(); time.sleep(99)", "work(); time.sleep(99)"]
)
def test_ctrl_c_ends_a_private_pool(batch, block):
    source = f"""
executor = ptaskd.Executor(1)
work = lambda: [executor.submit(lambda: print("running", flush=True) or time.sleep(99)) for _ in range(2)]
{block}
"""
    with script(batch, source) as process:
        assert process.stdout.readline() == "running\n"
        until_asleep([process.pid])  # Python misses a signal that comes just before it begins to wait
        process.send_signal(signal.SIGINT)
        assert process.wait(WAIT_LIMIT) == -signal.SIGINT


def test_ctrl_c_leaves_the_calls_of_a_running_pool(pool):
    pool.configure("")
    source = """
import signal
with ptaskd.Client().executor() as executor:
    results = executor.map(abs, [1, 2])
    executor.submit(abs, 3).task_id
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    next(results)
"""
    with script(pool, source) as process:
        assert process.wait(WAIT_LIMIT) == -signal.SIGINT
    assert [task.state for task in pool.client.list()] == ["queued"] * 3


def test_forked_child_leaves_the_executor_to_its_parent(batch):
    source = """
import warnings; warnings.simplefilter("ignore")
with ptaskd.Executor(1) as executor:
    for number in range(3):
        future = executor.submit(abs, -number)
        if not os.fork():
            try:
                executor.submit(abs, 0)
            except RuntimeError as error:
                raise SystemExit(0 if "parent process" in str(error) else 1)
        print(os.wait()[1], future.result())
"""
    assert output_of(batch, source) == "0 0\n0 1\n0 2\n"


def test_call_outlives_its_script_and_a_stopped_pool_is_waited_for(any_pool, caplog):
    with script(any_pool, "ptaskd.Client().executor().submit(lambda: 6 * 7)") as process:
        assert "is not running" in process.communicate(timeout=WAIT_LIMIT)[1]
    future = any_pool.client.future(1)
    until(lambda: "is not running" in caplog.text)
    any_pool.start(workers=1)
    assert future.result(WAIT_LIMIT) == 42
    assert caplog.text.count("is not running") == 1


def test_futures_wait_while_the_store_is_away(host, relay, caplog):
    host("worker")
    with host("caller", workers=0, relayed=True).client.executor() as executor:
        assert executor.submit(abs, -1).result() == 1
        relay.cut()
        try:
            future, cancelled = executor.submit(abs, -2), executor.submit(abs, -3)
            until(lambda: "wait for the store" in caplog.text)
            assert cancelled.cancel()
        finally:
            relay.heal()
        assert future.result(WAIT_LIMIT) == 2


@pytest.fixture
def between_looks(monkeypatch):
    """While this lock is held, the thread of an executor cannot look at the store."""
    lock, step = threading.Lock(), Loop._step

    def locked_step(loop):
        with lock:
            return step(loop)

    monkeypatch.setattr(Loop, "_step", locked_step)
    return lock


def test_future_never_gets_the_result_of_another_store(pool, between_looks):
    pool.configure("")
    with pool.client.executor() as executor:
        future = executor.submit(abs, -1)
        assert future.task_id == 1
        with between_looks:
            for file in (pool / ".ptaskd").glob("tasks.db*"):  # it may just be using the other files
                file.unlink()
            pool.client.submit("true")
            pool.client.cancel(1)
        with pytest.raises(BrokenProcessPool, match="replaced"):
            future.result(WAIT_LIMIT)


def test_future_of_a_pruned_task_raises(pool, between_looks):
    pool.configure("")
    with pool.client.executor() as executor:
        future = executor.submit(abs, -1)
        task = future.task_id
        with between_looks:
            pool.client.cancel(task)
            pool.client.prune(task)
        with pytest.raises(ptaskd.NoSuchTask, match="pruned"):
            future.result(WAIT_LIMIT)
