"""Short tasks, which today's code reserves, start in the release's order and outlast a reload in either direction."""

import random
import shlex

import pytest
from harness import until
from short_tasks import CALL, ShortTasks

SETTINGS = f"""
[queues.default]
{CALL}
[queues.second]
{CALL}
[queues.limited]
{CALL}
limit = 1
[resources.gpu]
amount = 2
"""


def mixed_tasks(seed, count=1500):
    """Most are plain, so that there are long runs to reserve. Parents are named by their ids, which begin at 1."""
    chance, tasks = random.Random(seed), []
    for earlier in range(count):
        task = {"command": "quick", "queue": chance.choice(["default", "second"])}
        if chance.random() < 0.3:
            task["priority"] = chance.randint(-2, 2)
        parent = chance.randint(1, earlier) if earlier else None
        unusual = [
            {"queue": "limited"},
            {"needs": {"gpu": chance.randint(1, 2)}},
            {"after": parent, "priority": 3},
            {"after_any": parent},
            {"command": "flaky", "retries": 1, "retry_delay": 0},
            {"command": "fail", "retries": chance.randint(0, 2), "retry_delay": 0},
            {"on_interrupt": "fail"},
        ]
        if chance.random() < 0.07:
            task |= chance.choice(unusual)
        elif tasks and tasks[-1]["command"] == "fail":
            task["after"] = earlier
        tasks.append(task)
    return tasks


def results(short):
    return short.sql("SELECT id, state, reason, error, exit_code, attempts, failures, crashes, unmet FROM tasks")


@pytest.fixture
def both(make_installed):
    release, today = make_installed("release"), make_installed("today")
    today.install_today()
    return release, today


@pytest.mark.parametrize("seed", [1, 2])
def test_one_worker_starts_tasks_in_the_order_of_the_release(both, seed):
    release, today = map(ShortTasks, both)
    for short in (release, today):
        short.pool.configure(SETTINGS)
        short.pool.start(workers=1)
        if short is today:
            short.watch()
        short.submit(mixed_tasks(seed))
        short.finish()
    assert today.started() == release.started()
    assert results(today) == results(release)
    assert len(today.ever_reserved()) > 700
    assert {reason for _, _, reason, *_ in results(today)} == {None, "exception", "dependency"}


def test_fail_fast_stops_at_the_same_task_as_in_the_release(both):
    release, today = (ShortTasks(pool, store_in="record") for pool in both)
    run = shlex.split("run -n 1 --call short:run --fail-fast --retries 1 --retry-delay 0 --record record --resume -")
    quick = "quick\n" * 400
    for short in (release, today):
        short.pool.run(*run, input="first\n")
        if short is today:
            short.watch()
        short.pool.run(*run, input=f"{quick}flaky\n{quick}fail\n{quick}", code=1)
    assert today.started() == release.started() == sorted([*range(1, 804), 402, 803])
    assert len(today.ever_reserved()) > 400


def test_a_reload_from_the_release_and_back_runs_each_task_once(make_installed):
    pool = make_installed()
    short = ShortTasks(pool)
    pool.configure(SETTINGS)
    pool.start(workers=2)
    pool.run("submit", "--file", "-", input="nap\n" * 30_000)
    until(short.started)

    pool.install_today()
    pool.run("reload")
    until(short.reserved)
    workers = set(pool.workers())
    pool.install_release()
    until(short.reserved)
    pool.run("reload")
    until(lambda: not workers & set(pool.workers()))
    assert short.sql("SELECT count(*) FROM tasks WHERE unmet <> 0") == [(0,)]

    so_far = len(short.started())
    until(lambda: len(short.started()) > so_far + 50)
    pool.run("stop", "--drain")
    started = sorted(short.started())
    assert started == list(range(1, len(started) + 1))
    assert short.charged() == dict.fromkeys(range(len(started) + 1, 30_001), (0, 0))
