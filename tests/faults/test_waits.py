"""A wait succeeds only if its tasks have, and fails if no worker can ever serve it."""

import shlex
import sys

import pytest
from harness import WAIT_LIMIT, until

import ptaskd
from ptaskd.client.session import Session
from ptaskd.client.wait import Waiter
from ptaskd.config.paths import Paths
from ptaskd.model.deadlock import Job, Machine, Situation, Wait, explain
from ptaskd.model.task import Selection
from ptaskd.store.waits import Waits

NESTED = "ptaskd submit --wait true"


def wait_with(pool, ids, *steps):
    """Wait for `ids`, or for everything, and take one of the steps between each two looks."""
    steps = list(steps)
    with Session(Paths(pool.directory)) as session:
        waiter = Waiter(session, WAIT_LIMIT, lambda *_: steps and steps.pop(0)())
        verdict = waiter.wait(Selection(ids=ids) if ids else None)
    assert not steps
    return verdict


def waiting(pool):
    with Session(Paths(pool.directory)) as session:
        return list(Waits(session.store).renewed_since(0).values())


def until_checked_thrice(pool):
    seen = set()
    until(lambda: seen.update(wait.renewed_at for wait in waiting(pool)) or len(seen) > 3)


@pytest.mark.parametrize("ids", [(1, 2), None])
def test_a_task_that_is_retried_during_a_wait_is_waited_for_again(pool, gate, ids):
    pool.start()
    client = pool.client
    client.submit("false", wait=True)
    client.submit("true", delay="1h")

    def retry():
        client.edit(1, command=f"{gate.command}; false")
        client.retry(1)
        client.edit(2, delay=0)
        pool.reach(2, "succeeded")

    verdict = wait_with(pool, ids, retry, lambda: None, gate.open)
    assert [(task.state, task.attempts) for task in verdict.tasks] == [("failed", 2), ("succeeded", 1)]


@pytest.mark.parametrize("ids", [(2,), None])
@pytest.mark.parametrize(("command", "state", "pruned"), [("false", "failed", 1), ("true", "succeeded", 0)])
def test_a_task_that_is_pruned_between_two_looks_counts_as_it_ended(pool, gate, ids, command, state, pruned):
    pool.start()
    pool.finish("exit 7")
    pool.client.submit(f"{gate.command}; {command}")

    def end_and_prune():
        gate.open()
        pool.reach(2, state)
        assert pool.client.prune(all=True) == [1, 2]

    assert wait_with(pool, ids, end_and_prune) == ([], {}, pruned, False)


def test_submit_wait_fails_if_a_task_fails_and_is_pruned(pool, gate):
    pool.start()
    (pool / "lines").write_text(f"{gate.command}\nfalse\n")
    with pool.spawn("submit", "--wait", "--file", "lines") as process:
        pool.reach(2, "failed")
        pool.client.prune(2)
        gate.open()
        assert process.wait(WAIT_LIMIT) == 1
        assert b"pruned during the wait" in process.stderr.read()


def test_keep_may_prune_successes_during_a_wait(pool):
    pool.configure("keep = 0")
    pool.start()
    pool.run("submit", "--wait", "--file", "-", input="true\n" * 50)
    assert {pool.client.submit("true", wait=True).state for _ in range(5)} == {ptaskd.State.SUCCEEDED}


@pytest.mark.parametrize(
    "command",
    [
        NESTED,
        "ptaskd wait $(ptaskd submit true)",
        "ptaskd logs -f $(ptaskd submit --after $(ptaskd submit true) true)",
        shlex.join([sys.executable, "-c", "import ptaskd; ptaskd.Client().submit('true', wait=True)"]),
    ],
    ids=["submit", "wait", "logs", "client"],
)
def test_a_wait_on_the_only_worker_fails(pool, command):
    pool.start(workers=1)
    first, *others = pool.finish(command)
    assert first.exit_code == 1
    assert b"every worker runs a task that is waiting" in pool.client.logs(1).stderr
    assert {task.state for task in others} == {"succeeded"}


def test_only_one_wait_of_a_deadlock_fails(pool, gate):
    pool.start()
    pool.write(*[f"{gate.command}; {NESTED}"] * 2)
    gate.wait_until_reached(2)
    gate.open()
    assert sorted(task.state for task in pool.finish()) == ["failed", "succeeded", "succeeded", "succeeded"]


@pytest.mark.parametrize(
    ("settings", "flags", "reason"),
    [
        ("[queues.one]\nlimit = 1", "--queue one", b"fill queue one"),
        ("[resources.gpu]\nitems = ['0']", "--needs gpu", b"hold the resource gpu"),
    ],
)
def test_a_wait_for_what_the_waiter_holds_fails(pool, settings, flags, reason):
    pool.configure(settings)
    pool.start()
    pool.submit(*flags.split(), f"ptaskd submit --wait {flags} true")
    assert [task.state for task in pool.finish()] == ["failed", "succeeded"]
    assert reason in pool.client.logs(1).stderr


def test_a_wait_goes_on_while_a_worker_on_another_host_will_come_free(host, gate):
    a, _ = host("a"), host("b")
    a.client.submit(gate.command, needs={"on_b": 1})
    gate.wait_until_reached()
    a.client.submit(NESTED)
    until_checked_thrice(a)
    gate.open()
    assert {task.state for task in a.finish()} == {"succeeded"}
    assert not waiting(a)


def test_a_deadlock_across_hosts_is_found(host, gate):
    a, _ = host("a"), host("b")
    a.write(*[f"{gate.command}; {NESTED}"] * 2)
    gate.wait_until_reached(2)
    gate.open()
    assert sorted(task.state for task in a.finish()) == ["failed", "succeeded", "succeeded", "succeeded"]


def test_a_killed_wait_does_not_count_as_waiting(pool, gate):
    pool.start()
    pool.client.submit("true", delay="1h")
    pool.submit(f"ptaskd wait 1 & echo $! > pid; wait; {gate.command}")
    until(lambda: waiting(pool))
    pool.shell("kill -9 $(cat pid)")
    pool.client.cancel(1)
    pool.submit(NESTED)
    until_checked_thrice(pool)
    gate.open()
    assert [task.state for task in pool.finish()[1:]] == ["succeeded"] * 3


def test_a_wait_that_is_only_behind_a_deadlock_does_not_fail():
    waits = {"outer": Wait(1, "", [2], {"gpu": 1}, 0), "inner": Wait(2, "", [3], {"gpu": 1}, 0)}
    waiters = [Job(1, "default", {}, 0, "a"), Job(2, "default", {"gpu": 1}, 0, "a")]
    queued = {3: Job(3, "default", {"gpu": 1}, 0, None)}
    situation = Situation(waits, waiters, queued, [], [Machine("a", 3, {"gpu": 1})], {})
    assert explain(situation, "outer") is None
    assert "hold the resource gpu" in explain(situation, "inner")


def test_a_wait_behind_a_task_that_reserves_the_waiters_resource_fails():
    large, small = Job(2, "default", {"gpu": 2}, 0, None), Job(3, "default", {"gpu": 1}, 0, None)
    waits, waiters = {"key": Wait(1, "", [3], {"gpu": 2}, 0)}, [Job(1, "default", {"gpu": 1}, 0, "a")]
    situation = Situation(waits, waiters, {3: small}, [large, small], [Machine("a", 3, {"gpu": 2})], {})
    assert "task 2 is ahead of it" in explain(situation, "key")
    assert explain(situation._replace(first_with_needs=[small]), "key") is None


def test_a_failure_that_is_retried_with_success_and_then_pruned_is_no_failure(pool):
    pool.start()
    client = pool.client
    client.submit("false", wait=True)
    client.submit("true", delay="1h")

    def mend_and_prune():
        client.edit(1, 2, command="true", delay=0)
        client.retry(1)
        client.wait(1, 2)
        assert client.prune(1) == [1]

    verdict = wait_with(pool, (1, 2), mend_and_prune)
    assert (verdict.failed, verdict.pruned) == (0, 0)
