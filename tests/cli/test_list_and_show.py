"""ptaskd list and show"""

import base64
import json
from datetime import datetime

from harness import on_terminal

FIELDS = [
    "id",
    "name",
    "queue",
    "command",
    "cwd",
    "priority",
    "after",
    "resources",
    "state",
    "reason",
    "error",
    "exit_code",
    "signal",
    "attempts",
    "worker",
    "host",
    "submitted_at",
    "started_at",
    "finished_at",
    "params",
    "inputs",
    "grants",
    "suspended",
]


def listed(pool, *selection):
    return [json.loads(line) for line in pool.run("list", "--json", *selection).stdout.splitlines()]


def test_the_json_of_a_task(pool):
    pool.start(env={"SECRET": "hunter2"})
    pool.submit("--env", "TOKEN=hunter2", "--", "sh", "-c", "kill $$")
    pool.finish(b"echo \xe9")
    argv, odd = listed(pool)
    assert list(argv) == FIELDS
    assert (argv["command"], argv["reason"], argv["signal"], argv["exit_code"]) == (
        ["sh", "-c", "kill $$"],
        "signal",
        15,
        None,
    )
    assert datetime.fromisoformat(argv["finished_at"]).tzinfo
    assert base64.b64decode(odd["command_base64"]) == b"echo \xe9"
    assert "hunter2" not in pool.run("show", 1, "--json").stdout + pool.run("show", 1).stdout


def test_filters_combine(pool):
    pool.configure("[queues.q]\n")
    pool.client.submit_many({"command": "true", "name": f"{'ab'[n % 2]}-{n}"} for n in range(1, 7))
    pool.client.submit("true", queue="q", name="a-7")
    pool.client.cancel(4)
    for selection, ids in [
        ([1, "3-5"], [1, 3, 4, 5]),
        (["--name", "a-*"], [2, 4, 6, 7]),
        (["3-99", "--name", "a-*", "--state", "queued", "--queue", "default"], [6]),
        (["--state", "failed"], []),
    ]:
        assert [task["id"] for task in listed(pool, *selection)] == ids
    assert "did you mean 'failed'" in pool.run("list", "--state", "faild", code=2).stderr
    assert [task["id"] for task in listed(pool, "a-2", 5)] == [2, 5]


def test_the_default_list_is_short_and_says_what_it_leaves_out(pool):
    pool.configure("")
    pool.client.submit_many(["true"] * 300)
    done = pool.run("list")
    assert (len(done.stdout.splitlines()), "and 250 more" in done.stderr) == (51, True)


def test_a_table_fits_a_terminal_and_task_text_stays_text(pool):
    pool.start()
    pool.client.submit("echo \033[2J[bold] " + "宽" * 90, name="long\tname " * 9, wait=True)
    piped = pool.run("list").stdout
    assert ("\\x1b[2J[bold] " + "宽" * 90 in piped, "\033" in piped) == (True, False)
    assert "\033[32m" in on_terminal(pool, "list")
    _, row = on_terminal(pool, "list", env={"NO_COLOR": "1"}).splitlines()
    assert "\033" not in row
    assert 78 <= len(row) + row.count("宽") <= 80


def test_show_gives_each_attempts_cpu_time_and_peak_memory(pool):
    pool.start()
    hungry = "import time; x = b'x' * (80 << 20)\nwhile time.process_time() < 0.2: pass"
    [attempt] = pool.client.attempts(pool.client.submit(["python", "-c", hungry], env=pool.env, wait=True))
    assert (attempt.cpu_time >= 0.19, attempt.peak_memory >= 80 << 20) == (True, True)
    assert all(words in pool.run("show", 1).stdout for words in ("Attempt 1: succeeded", "CPU time", "peak memory"))
