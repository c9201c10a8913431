"""The option `ok_exit`: which exit codes count as success."""

import json

import pytest

CALLS = """
import os, sys
def run(item):
    how, code = item.split()
    (sys.exit if how == "exit" else os._exit)(int(code))
"""


def verdicts(tasks):
    return [(task.state, task.reason, task.exit_code) for task in tasks]


def test_listed_codes_succeed_and_stay_on_record(any_pool):
    pool = any_pool
    pool.start()
    pool.run("submit", "--ok-exit", "0,1", "--retries", 1, "--retry-delay", 0, "--file", "-", input="true\nexit 1\n")
    pool.run("submit", "--after", 2, "true")
    pool.client.submit("exit 2", ok_exit=[0, 1])
    pool.client.submit("true", ok_exit=1)
    tasks = pool.finish('{"command": "exit 7", "ok_exit": [7]}')
    assert verdicts(tasks) == [
        ("succeeded", None, 0),
        ("succeeded", None, 1),
        ("succeeded", None, 0),
        ("failed", "exit", 2),
        ("failed", "exit", 0),
        ("succeeded", None, 7),
    ]
    assert (tasks[1].attempts, tasks[1].error, tasks[1].resources) == (1, None, {})
    assert "Attempt 1: succeeded, with exit code 1" in pool.run("show", 2).stdout
    pool.run("submit", "--wait", "--ok-exit", "3", "exit 3")


def test_an_edit_sets_the_codes_and_later_edits_keep_them(any_pool):
    pool = any_pool
    pool.run("submit", "--needs", "gpu=1", "exit 4")
    pool.run("edit", 1, "--ok-exit", "4")
    pool.run("edit", 1, "--needs", "gpu=2", "--command", "true; exit 4")
    pool.start()
    [task] = pool.finish()
    assert (task.state, task.exit_code, task.resources) == ("succeeded", 4, {"gpu": 2})


def test_only_an_exit_of_the_task_itself_counts(pool):
    pool.configure("[queues.default]\nok_exit = [0, 1, 127, 137]")
    pool.start()
    pool.client.submit(["no-such-program"])
    pool.client.submit("trap 'exit 1' TERM; sleep 60 & wait", timeout=0.2)
    tasks = pool.finish("kill -9 $$", "exit 137")
    assert [task.reason for task in tasks] == ["spawn", "timeout", "signal", None]


def test_calls_that_exit(pool):
    (pool / "calls.py").write_text(CALLS)
    pool.configure('[queues.default]\ncall = "calls:run"\nok_exit = "0,3"')
    pool.start()
    tasks = pool.finish("exit 3", "exit 4", "leave 3", "leave 0")
    assert verdicts(tasks) == [
        ("succeeded", None, 3),
        ("failed", "exit", 4),
        ("succeeded", None, 3),
        ("failed", "exit", 0),
    ]


def test_many_short_tasks_keep_their_codes(any_pool):
    pool = any_pool
    lines = [json.dumps({"command": f"exit {n % 3}"} | ({"ok_exit": "0,1"} if n % 7 else {})) for n in range(300)]
    pool.run("submit", "--file", "-", input="\n".join(lines))
    pool.start()
    assert [(task.exit_code, task.state == "succeeded") for task in pool.finish()] == [
        (n % 3, n % 3 == 0 or (n % 3 == 1 and n % 7 > 0)) for n in range(300)
    ]


@pytest.mark.parametrize("codes", ["", "256", "-1", "0,,1", "a", "1.5"])
def test_bad_codes_are_refused(pool, codes):
    pool.configure("")
    assert "from 0 to 255" in pool.run("submit", f"--ok-exit={codes}", "true", code=2).stderr
