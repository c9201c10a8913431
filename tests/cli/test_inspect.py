"""list, show, logs and wait."""

import base64
import json
import subprocess
from datetime import datetime

from harness import PATIENCE, on_terminal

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


def test_the_parts_of_a_selection_narrow_each_other(pool):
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
    assert "use --name" in pool.run("list", "a-2", code=2).stderr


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


def test_logs_keeps_streams_bytes_and_order(pool):
    pool.start()
    pool.finish("sleep 0.1; printf 'a\\351'; echo e1 >&2", "seq 100000", "true", "echo z; echo e2 > /dev/stderr")
    done = pool.run("logs", "--all", text=False)
    assert done.stdout == b"a\xe9" + subprocess.check_output(["seq", "100000"]) + b"z\n"
    assert done.stderr == b"e1\ne2\n"
    assert pool.run("logs", 2, 4, "--tail", 2).stdout == "99999\n100000\nz\n"
    assert "no attempt 2" in pool.run("logs", 1, "--attempt", 2, code=2).stderr
    assert "task 4 attempt 1 starts on worker" in pool.run("logs", "--pool").stdout
    assert pool.shell("ptaskd logs 2 2>&1 | head -1") == "1\n"


def test_follow_goes_from_before_the_start_through_every_attempt(pool, gate):
    pool.start()
    pool.client.pause()
    pool.client.submit(f"echo try $PTASKD_ATTEMPT; {gate.command}; false", retries=1, retry_delay=0)
    with pool.spawn("logs", "-f", 1) as follow:
        pool.client.resume()
        assert follow.stdout.readline() == b"try 1\n"
        gate.open()
        assert (follow.stdout.read(), follow.wait(PATIENCE)) == (b"try 2\n", 0)


def test_a_bare_wait_answers_once_for_each_failure(pool):
    pool.start()
    pool.write("exit 3")
    pool.reach(1, "failed")
    pool.run("wait", 1, code=1)
    assert "task 1 (exit 3) failed: it exited with code 3" in pool.run("wait", code=1).stderr
    pool.write("true")
    pool.run("wait")
    assert "no task is named 'biuld'" in pool.run("wait", "--name", "biuld").stderr


def test_a_bare_wait_covers_lines_that_tasks_write(pool):
    pool.start()
    pool.write("sleep 0.1; echo 'sleep 0.1; touch last' >> queue.fifo")
    pool.run("wait")
    assert (pool / "last").exists()


def test_wait_tells_of_a_timeout_and_of_a_pool_that_is_down(pool, gate):
    pool.start()
    pool.write("false", gate.command)
    pool.run("wait", "--timeout", "200ms", code=124)
    with pool.spawn("wait") as wait:
        pool.run("stop")
        assert wait.wait(PATIENCE) == 3
    gate.open()
    pool.start()
    assert "task 1" in pool.run("wait", code=1).stderr


def test_a_task_may_wait_for_others_but_not_for_itself(pool):
    pool.start()
    tasks = pool.finish("true", "ptaskd wait 1", "ptaskd wait", "ptaskd wait 4")
    assert [task.exit_code for task in tasks] == [0, 0, 2, 2]


def test_wait_and_run_draw_a_bar_on_a_terminal(pool):
    (pool / "list").write_text("sleep 0.1\n" * 8 + "false\n")
    drawn = on_terminal(pool, "run", "list", "-n", 1)
    assert all(words in drawn for words in ("━", "/9", "/s", "left", "sleep 0.1", "8 succeeded, 1 failed"))
    (pool / "script").write_text("register_tasks() { for n in {1..4}; do run_task nap sleep 0.2; done; }")
    assert " left" in on_terminal(pool, "run", "script", "-n", 1)
    pool.start(workers=1)
    pool.client.submit_many(["sleep 0.1"] * 9, after=pool.client.submit("until [ -e go ]; do sleep 0.05; done"))
    drawn = on_terminal(pool, "wait", once_drawn=(pool / "go").touch)
    assert all(words in drawn for words in ("━", "/10", "/s", "left"))
