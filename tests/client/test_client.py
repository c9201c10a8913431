"""The Python API."""

import dataclasses
import inspect
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import WAIT_LIMIT

import ptaskd
from ptaskd.model.options import OPTIONS, TaskOptions


def test_public_api():
    assert all(getattr(ptaskd, name) for name in ptaskd.__all__)
    assert TaskOptions.__annotations__.keys() == OPTIONS.keys()
    methods = {name: each for name, each in inspect.getmembers(ptaskd.Client) if not name.startswith("_")}
    assert methods.keys() >= {
        "submit",
        "submit_many",
        "list",
        "show",
        "logs",
        "wait",
        "cancel",
        "retry",
        "edit",
        "pause",
        "resume",
        "prune",
    }
    assert all(method.__doc__ for method in methods.values())


def test_a_failed_task_is_a_frozen_result(pool):
    pool.start()
    task = pool.client.submit("echo out; echo err >&2; exit 4", wait=True)
    assert (task.state, task.reason, task.exit_code) == (ptaskd.State.FAILED, ptaskd.Reason.EXIT, 4)
    assert pool.client.logs(task) == (b"out\n", b"err\n")
    assert {task} == {pool.client.show(1)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        task.state = "succeeded"


def test_errors_are_ptaskd_errors(pool):
    with pytest.raises(ptaskd.NotRunning):
        pool.client.list()
    pool.configure("")
    client = pool.client
    task = client.submit("true")
    for error, act in [
        (ptaskd.NoSuchTask, lambda: client.show(2)),
        (ptaskd.NotRunning, lambda: client.wait(task)),
        (ptaskd.UsageError, lambda: client.submit("true", prority=1)),
        (ptaskd.UsageError, lambda: client.submit(None)),
        (ptaskd.UsageError, lambda: client.submit(["a\0b"])),
        (ptaskd.UsageError, lambda: client.submit("true", after=[None])),
        (ptaskd.UsageError, lambda: client.submit_many("true")),
        (ptaskd.UsageError, lambda: client.submit_many(["true", {"name": "no command"}])),
        (ptaskd.UsageError, lambda: client.cancel()),
        (ptaskd.UsageError, lambda: client.list(stat="failed")),
    ]:
        with pytest.raises(error):
            act()
    assert client.list() == [task]


def test_an_empty_list_selects_nothing(pool):
    pool.configure("")
    pool.client.submit("true")
    assert pool.client.cancel([]) == pool.client.wait([]) == []
    assert pool.state(1) == "queued"


def test_tasks_serve_as_parents_and_as_selections(pool):
    pool.start()
    parents = pool.client.submit_many([["echo", pool / "a"], b"echo b"])
    child = pool.client.submit("true", after=parents, after_any=parents[0])
    assert child.after == [1, 2]
    assert [task.id for task in pool.client.wait(parents, child, timeout=WAIT_LIMIT)] == [1, 2, 3]
    assert pool.client.logs(range(1, 3)).stdout == os.fsencode(f"{pool / 'a'}\nb\n")


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_one_client_serves_threads_and_forks_at_once(pool):
    pool.start()
    client = pool.client

    def submit(_):
        return [client.submit("true").id for _ in range(10)]

    submit(None)  # Python leaves a module locked in the child if another thread imports it during a fork
    with ThreadPoolExecutor(4) as threads:
        batches = threads.map(submit, range(4))
        for _ in range(3):
            if (child := os.fork()) == 0:
                try:
                    os._exit(len(submit(None)))
                finally:
                    os._exit(1)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 10
    assert len({task for ids in batches for task in ids}) == 40
    assert [(task.id, task.state) for task in pool.finish()] == [(n, "succeeded") for n in range(1, 81)]
