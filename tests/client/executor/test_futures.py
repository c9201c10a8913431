"""An executor on a running pool keeps the contract of `concurrent.futures`. Most tests share one pool."""

import asyncio
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import CancelledError, Future, as_completed, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from itertools import count

import cloudpickle
import pytest
from harness import WAIT_LIMIT, Pool, until

import ptaskd
from ptaskd.client.executor import buffer

pytestmark = pytest.mark.usefixtures("functions_by_value")


@pytest.fixture(scope="module")
def functions_by_value():
    """Otherwise each process that makes calls would import this file, and pytest with it."""
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with closing(Pool(tmp_path_factory.mktemp("futures"))) as pool:
        pool.start(workers=2)
        yield pool.client


@pytest.fixture(scope="module")
def executor(client):
    with client.executor() as made:
        yield made


@pytest.fixture
def paused(client):
    client.pause()
    yield
    client.resume()


class Box:
    def __init__(self, content=None):
        self.content = content


def fail(error):
    raise error


def test_call_is_a_task_with_a_real_future(client, executor):
    future = executor.submit(dict, fn=1, self=2)
    assert isinstance(future, Future)
    assert future.result() == {"fn": 1, "self": 2}
    assert client.show(future.task_id).command == "dict(fn=1, self=2)"
    assert client.future(future.task_id).result() == {"fn": 1, "self": 2}
    assert executor._max_workers == 2


@pytest.mark.parametrize("options", [{}, {"chunksize": 7}, {"buffersize": 3}, {"chunksize": 4, "buffersize": 2}])
def test_map_keeps_the_order(executor, options):
    assert list(executor.map(pow, range(30), range(40), **options)) == [n**n for n in range(30)]


def test_map_with_buffersize_reads_only_so_far_ahead(executor):
    numbers = count()
    results = executor.map(abs, numbers, buffersize=3)
    assert [next(results), next(results)] == [0, 1]
    results.close()
    assert next(numbers) == 5


def test_map_that_times_out_cancels_the_rest(client, paused):
    with client.executor(name="timed out") as executor, pytest.raises(TimeoutError):
        results = executor.map(abs, range(5), timeout=0.01)
        until(lambda: len(client.list(name="timed out")) == 5)
        next(results)
    assert [task.state for task in client.list(name="timed out")] == ["cancelled"] * 5


def test_more_calls_than_the_buffer_holds(executor, monkeypatch):
    monkeypatch.setattr(buffer, "MAX_CALLS", 10)
    futures = []
    for number in range(200):
        futures.append(executor.submit(abs, -number))
        assert len(executor._background._inbox.calls) <= 10
    assert [future.result() for future in futures] == list(range(200))


def test_exception_keeps_its_type_and_remote_traceback(executor):
    error = executor.submit(fail, KeyError("missing")).exception()
    assert type(error) is KeyError and error.args == ("missing",)
    assert "in fail\n    raise error\n" in str(error.__cause__)


def test_exception_that_is_false_is_raised(executor):
    class Empty(Exception):
        def __len__(self):
            return 0

    with pytest.raises(Empty):
        executor.submit(fail, Empty()).result()


def test_what_cannot_be_pickled_fails_only_its_own_future(executor):
    class NeedsTwo(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    lock = threading.Lock()
    argument, function = executor.submit(id, lock), executor.submit(lambda: lock)
    result, exception = executor.submit(Unloadable), executor.submit(lambda: fail(NeedsTwo(1, 2)))
    assert executor.submit(abs, -1).result() == 1
    assert isinstance(argument.exception(), TypeError) and isinstance(function.exception(), TypeError)
    assert isinstance(result.exception(), pickle.UnpicklingError)
    assert isinstance(exception.exception(), pickle.UnpicklingError)
    assert "1 and 2" in str(exception.exception())
    with pytest.raises(TypeError):
        _ = argument.task_id


def test_crash_raises_task_failed_which_pickles(executor):
    error = executor.submit(lambda: os.kill(os.getpid(), signal.SIGKILL)).exception()
    assert isinstance(error, ptaskd.TaskFailed) and error.task.signal == signal.SIGKILL
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.task) == (str(error), error.task)


def test_arguments_are_those_of_the_moment_of_submit(executor):
    numbers, futures = [], []
    for number in range(3):
        numbers.append(number)
        futures.append(executor.submit(len, numbers))
    assert [future.result() for future in futures] == [1, 2, 3]


def test_result_is_of_the_callers_class_which_stays_unchanged(executor):
    method = Box.__init__
    assert type(executor.submit(Box, 1).result()) is Box
    assert Box.__init__ is method


def test_cancelled_call_never_starts_and_waiters_learn_of_it(client, executor, paused):
    stored, called = executor.submit(abs, 1), []
    stored.add_done_callback(called.append)
    task = stored.task_id
    fresh = executor.submit(abs, 2)
    assert fresh.cancel() and stored.cancel() and stored.cancel()
    assert called == [stored]
    assert wait([stored, fresh], timeout=0).done == {stored, fresh} == set(as_completed([stored, fresh], timeout=0))
    assert (client.show(task).state, client.show(task).attempts) == ("cancelled", 0)
    with pytest.raises(CancelledError):
        stored.result()


def test_running_call_is_cancelled_only_from_outside(client, executor):
    future = executor.submit(time.sleep, WAIT_LIMIT)
    until(future.running)
    assert not future.cancel()
    client.cancel(future.task_id)
    with pytest.raises(ptaskd.TaskFailed, match="was cancelled"):
        future.result()


def test_call_that_waits_for_a_retry_cannot_be_cancelled(client):
    with client.executor(retries=1, retry_delay="1h") as executor:
        future = executor.submit(fail, ValueError())
        until(lambda: (task := client.show(future.task_id)).attempts and task.state == "queued")
        assert not future.cancel() and future.running()
        client.cancel(future.task_id)


def test_shutdown_cancels_futures_and_refuses_submits(client, paused):
    executor = client.executor()
    futures = [executor.submit(abs, number) for number in range(50)]
    executor.shutdown(cancel_futures=True)
    assert all(future.cancelled() for future in futures)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.map(abs, [1])


def test_callback_may_raise_submit_and_wait(client, executor, paused, caplog):
    future, answer = executor.submit(abs, -1), Future()
    future.add_done_callback(lambda _: fail(SystemExit("from a callback")))
    future.add_done_callback(lambda done: answer.set_result(executor.submit(str, done.result()).result()))
    client.resume()
    assert answer.result(WAIT_LIMIT) == "1"
    assert "from a callback" in caplog.text


def test_finished_call_is_not_kept_alive(executor):
    argument = Box()

    def function(box):
        return box

    future = executor.submit(function, argument)
    references = [weakref.ref(each) for each in (argument, function, future, future.result())]
    del argument, function, future
    until(lambda: not any(reference() for reference in references))


def test_dropped_executor_finishes_its_calls_and_leaves_nothing(client):
    gc.collect()
    threads, descriptors = set(threading.enumerate()), len(os.listdir("/proc/self/fd"))
    assert client.executor().submit(abs, -1).result() == 1
    until(lambda: set(threading.enumerate()) <= threads)
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_futures_of_open_tasks_share_a_thread(client, executor, paused):
    tasks = [executor.submit(abs, -number).task_id for number in range(10)]
    threads = set(threading.enumerate())
    futures = [client.future(task) for task in tasks]
    assert len(set(threading.enumerate()) - threads) == 2
    assert futures.pop().cancel()
    client.resume()
    assert [future.result() for future in futures] == list(range(9))
    until(lambda: set(threading.enumerate()) <= threads)


def test_only_a_call_has_a_future(client):
    with pytest.raises(ptaskd.UsageError, match="not a call"):
        client.future(client.submit("true"))
    with pytest.raises(ptaskd.NoSuchTask):
        client.future(10**9)


def test_failed_initializer_breaks_the_executor(client):
    with client.executor(initializer=fail, initargs=[ValueError("no model")]) as executor:
        with pytest.raises(BrokenProcessPool, match="initializer raised ValueError: no model"):
            executor.submit(abs, 1).result()
        with pytest.raises(BrokenProcessPool):
            executor.submit(abs, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"timout": 1},
        {"retries": -1},
        {"unique": "key"},
        {"ok_exit": 1},
        {"queue": "missing"},
        {"needs": {"gpu": 1}},
        {"after": 10**9},
        {"name": "step 2", "after": "step*"},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_the_constructor(client, options):
    before = client.list()
    for make in (client.executor, ptaskd.Executor):
        with pytest.raises(ptaskd.UsageError):
            make(**options)
    assert len(client.list()) == len(before)


def test_fork_in_another_thread_does_not_disturb_the_executor(client):
    source = f"""
import os, ptaskd, threading, warnings
warnings.simplefilter("ignore")
with ptaskd.Client({client._paths.directory!r}).executor() as executor:
    results = []
    thread = threading.Thread(target=lambda: results.extend(executor.submit(abs, -n).result() for n in range(100)))
    thread.start()
    while thread.is_alive():
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
assert results == list(range(100))
"""
    subprocess.run([sys.executable, "-c", source], check=True, timeout=WAIT_LIMIT)


def test_proxy_of_a_manager_reaches_the_call(executor):
    with multiprocessing.get_context("spawn").Manager() as manager:
        queue = manager.Queue()
        executor.submit(lambda: queue.put(1)).result()
        executor.submit(lambda given: given.put(2), queue).result()
        assert [queue.get(), queue.get()] == [1, 2]


def test_asyncio_awaits_calls(executor):
    async def double(number):
        return 2 * number

    async def main():
        first = asyncio.get_running_loop().run_in_executor(executor, abs, -1)
        return await asyncio.gather(first, asyncio.wrap_future(executor.submit(double, 2)))

    assert asyncio.run(main()) == [1, 4]
