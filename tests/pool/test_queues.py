"""Queues, resources, gates and the hook."""

import json
from itertools import pairwise

import pytest
from harness import WAIT_LIMIT, kill, until

import ptaskd

GPUS = '[resources.gpu]\nitems = ["0", "1"]\nshare = 2\nenv = "GPUS"\n'


def test_each_queue_has_its_own_fifo_and_handler(pool):
    pool.configure('[queues.words]\nhandler = "echo word"\n')
    pool.start()
    pool.write("$(x) y", fifo="words.fifo")
    pool.finish()
    pool.submit("--queue", "words", "a b")
    assert "one item a task" in pool.run("submit", "--queue", "words", "--", "a", "b", code=2).stderr
    assert [task.queue for task in pool.finish("echo shell")] == ["words", "words", "default"]
    assert pool.stdout("1-3") == "word $(x) y\nword a b\nshell\n"


def test_full_or_paused_queue_holds_up_no_other(pool, gate):
    pool.configure("[queues.narrow]\nlimit = 2\npriority = 9\n[queues.held]\npriority = 9\n")
    pool.start(workers=4)
    pool.client.pause("held")
    pool.client.submit("true", queue="held")
    pool.client.submit_many([gate.command] * 4, queue="narrow")
    gate.wait_until_reached(2)
    assert pool.client.submit("true", wait=True).state == "succeeded"
    assert (len(gate.pids()), pool.state(1)) == (2, "queued")
    assert pool.client.obstacles(5) == ["queue narrow is at its limit of 2 at once"]
    gate.let_through()
    gate.wait_until_reached(3)
    assert len(pool.client.list(state="running")) == 2


def test_rate_spaces_the_starts(pool):
    pool.configure('[queues.fast]\nrate = "20/s"\n[queues.slow]\nrate = "1/h"\n')
    pool.start(workers=3)
    pool.client.submit_many(["true"] * 2, queue="slow")
    tasks = pool.client.wait(pool.client.submit_many(["true"] * 6, queue="fast"), timeout=WAIT_LIMIT)
    assert min((b.started_at - a.started_at).total_seconds() for a, b in pairwise(tasks)) >= 0.0499
    pool.run("restart")
    assert "allows one start every 1h" in pool.client.obstacles(2)[0]


def test_items_are_shared_out_and_handed_over_in_a_variable(pool, gate):
    pool.configure(GPUS)
    pool.start(workers=6)
    pool.client.submit_many([f"echo $GPUS >> held; {gate.command}"] * 5, needs={"gpu": 1})
    gate.wait_until_reached(4)
    assert sorted((pool / "held").read_text().split()) == ["0", "0", "1", "1"]
    assert pool.client.obstacles(5) == ["it waits for the resource gpu=1"]
    assert pool.run("submit", "--wait", 'echo "<${GPUS-unset}>"', env={"GPUS": "0"}).stdout == "<>\n"
    gate.open()
    pool.finish()
    assert pool.run("submit", "--wait", "--needs", "gpu=2", "echo $GPUS").stdout == "0,1\n"
    with pytest.raises(ptaskd.UsageError, match="more than exists"):
        pool.client.submit("true", needs={"gpu": 3})


@pytest.mark.parametrize("ending", ["false", "kill -9 $PPID", "sleep 600"])
def test_resource_comes_back_however_its_task_ends(pool, ending):
    pool.configure("[resources.r]\namount = 1\n")
    pool.start()
    pool.client.submit_many([{"command": ending, "timeout": 0.5}, "true"], needs={"r": 1})
    assert [task.state for task in pool.finish()] == ["failed", "succeeded"]


def test_all_that_a_large_task_frees_is_taken_at_once(pool, gate):
    pool.configure("[resources.r]\namount = 3\n")
    pool.start(workers=3)
    pool.client.submit_many([{"command": "sleep 0.1", "needs": {"r": 3}}, *[gate.command] * 3], needs={"r": 1})
    assert len(gate.wait_until_reached(3)) == 3


def test_small_requests_do_not_starve_a_large_one(pool, gate):
    pool.configure("[resources.memory]\namount = 4\n")
    pool.start(workers=3)
    pool.client.submit(gate.command, needs={"memory": 1})
    gate.wait_until_reached()
    pool.client.submit_many([{"command": "true", "needs": {"memory": 4}}, "true", "true"], needs={"memory": 1})
    assert pool.client.submit("true", wait=True).state == "succeeded"
    assert pool.client.obstacles(3) == ["the resource memory goes to task 2 first"]
    gate.open()
    _, large, small, *_ = pool.finish()
    assert large.finished_at <= small.started_at


@pytest.mark.parametrize(
    ("setting", "words"), [('min_free_memory = "1000T"', "below min_free_memory"), ("max_load = 1e-9", "max_load")]
)
def test_closed_gate_starts_nothing(pool, setting, words):
    if "load" in setting:
        until(lambda: float(open("/proc/loadavg").read().split()[0]) or not sum(range(10**6)))  # noqa: SIM115
    pool.configure(setting)
    pool.start()
    pool.write("true")
    pool.run("wait", "--timeout", "0.3", code=124)
    assert words in pool.run("show", 1).stdout
    pool.configure("")
    pool.run("reload")
    pool.reach(1, "succeeded")


def heard(pool):
    path = pool / "heard"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def test_hook_runs_for_every_final_state(pool):
    pool.configure('on_finish = "cat >> heard"')
    pool.start()
    pool.client.cancel(pool.client.submit("true", delay="1h"))
    tasks = pool.finish("true", "false", '{"bad', '{"command": "true", "after": 3}')
    until(lambda: len(heard(pool)) == 5)
    assert sorted(heard(pool), key=lambda task: task["id"]) == [task.to_json() for task in tasks]


def test_slow_hook_holds_up_no_task_and_survives_a_crash(pool, gate):
    pool.configure(f"on_finish = {json.dumps(f'{gate.command}; cat >> heard')}")
    pool.start()
    assert len(pool.finish("true", "true", "true")) == 3
    gate.wait_until_reached()
    kill(*(process.pid for process in pool.processes()))
    gate.open()
    pool.start()
    until(lambda: {task["id"] for task in heard(pool)} == {1, 2, 3})


def test_broken_hook_is_logged_and_tried_again(pool):
    pool.configure('on_finish = "test -e mended || { echo broken >&2; exit 1; }; cat >> heard"')
    pool.start()
    pool.finish("true")
    until(lambda: "on_finish failed for task 1: it exited with code 1 (broken)" in pool.log())
    (pool / "mended").touch()
    until(lambda: heard(pool))
