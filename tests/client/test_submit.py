"""submit, and the options that decide when a task runs."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from harness import WAIT_LIMIT, until

import ptaskd


def order_of(tasks):
    return [task.id for task in sorted(tasks, key=lambda task: task.started_at)]


@pytest.fixture
def stopped(pool):
    pool.configure("")
    return pool


def test_a_stopped_pool_takes_tasks_and_says_so(stopped):
    done = stopped.run("submit", "echo later")
    assert (done.stdout, "the pool is stopped" in done.stderr) == ("1\n", True)
    stopped.start()
    stopped.finish()
    assert stopped.stdout(1) == "later\n"


def test_a_task_gets_the_callers_directory_and_environment(pool):
    pool.start(env={"OF_POOL": "pool"})
    (pool / "below/deeper").mkdir(parents=True)
    show = 'echo "${PWD##*/} $OF_POOL $OF_CALLER $GIVEN"'
    caller = {"cwd": pool / "below", "env": {"OF_CALLER": "caller"}}
    assert pool.run("submit", "--wait", show, **caller).stdout == "below  caller \n"
    flags = ("--clean-env", "--cwd", "deeper", "--env", "GIVEN=a=b")
    assert pool.run("submit", "--wait", *flags, show, **caller).stdout == "deeper pool  a=b\n"


def test_wait_streams_both_streams_and_exits_with_the_tasks_code(pool, gate):
    pool.start()
    with pool.spawn("submit", "--wait", f"echo early; {gate.command}; echo late >&2; exit 7") as submit:
        assert submit.stdout.readline() == b"early\n"
        gate.open()
        assert submit.wait(WAIT_LIMIT) == 7
        assert submit.stderr.readline() == b"late\n"
    pool.run("submit", "--wait", "kill -9 $$", code=137)


def test_one_word_after_the_dashes_is_an_argv(stopped):
    stopped.submit("--", "echo a")
    assert stopped.client.show(1).command == ["echo a"]


def test_a_file_goes_in_whole_or_not_at_all(stopped):
    for bad, words in [
        ('{"command": "x", "delay": "soon"}', "line 3: delay: 'soon' is not a duration"),
        ('{"command": "x", "after": "nobody"}', "line 3: after: there is no task named 'nobody'"),
        ('{"command": "x", "queue": "other"}', "line 3: there is no queue 'other'"),
        ('{"command": "x", "needs": {"gpu": 1}}', "line 3: needs: there is no resource 'gpu'"),
    ]:
        assert words in stopped.run("submit", "--file", "-", input=f"true\n\n{bad}\ntrue\n", code=2).stderr
    assert stopped.run("submit", "--file", "-", "-0", input="a\nb\0c\0").stdout == "1\n2\n"
    assert [task.command for task in stopped.client.list()] == ["a\nb", "c"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "give one of"),
        (["cd", "a"], "quote it"),
        ([" "], "the command is empty"),
        (["--priority", "high", "x"], "priority: 'high' is not a whole number"),
        (["--at", "25:00", "x"], "is not a time"),
        (["--at", "10:00", "--delay", "1", "x"], "give one of them"),
        (["--after", "7", "x"], "there is no task 7"),
        (["--env", "A", "x"], "NAME=VALUE"),
    ],
)
def test_bad_input_adds_nothing(stopped, arguments, words):
    [line] = stopped.run("submit", *arguments, code=2).stderr.splitlines()
    assert words in line
    assert stopped.client.list() == []


def test_higher_priority_first_and_then_by_id(stopped):
    for priority in (0, 5, -1, 5.0, 0):
        if priority < 0:
            stopped.submit("--priority", priority, "true")
        else:
            stopped.client.submit("true", priority=priority)
    stopped.start(workers=1)
    assert order_of(stopped.finish()) == [2, 4, 1, 5, 3]


def test_a_delayed_task_waits_for_its_time_and_holds_up_no_other(pool):
    pool.start(workers=1)
    moment = datetime.now(UTC) + timedelta(seconds=0.7)
    far = pool.client.submit("true", delay="1h")
    tasks = [pool.client.submit("true", **options) for options in ({"at": moment.isoformat()}, {"delay": 0.3})]
    at, delayed = pool.client.wait(tasks, timeout=WAIT_LIMIT)
    assert at.started_at >= moment
    assert delayed.started_at - delayed.submitted_at >= timedelta(seconds=0.299)
    assert "it is delayed until" in pool.run("show", far.id).stdout


def test_a_time_of_day_is_the_next_such_time(stopped):
    past = datetime.now() - timedelta(minutes=30)
    stopped.submit("--at", f"{past:%H:%M}", "true")
    assert f"until {past + timedelta(days=1):%Y-%m-%d}" in stopped.client.obstacles(1)[0]


def test_a_timeout_is_per_attempt_and_retries_back_off(pool, gate):
    pool.start()
    task = pool.client.submit(f"echo $PTASKD_ATTEMPT; {gate.command}", timeout="1h", retries=2, retry_delay=0.1)
    gate.wait_until_reached()  # a short timeout could end the first attempt before it has printed
    pool.client.edit(task, timeout=0.2)
    [task] = pool.client.wait(task, timeout=WAIT_LIMIT)
    assert (task.state, task.reason, task.attempts) == ("failed", "timeout", 3)
    first, second, third = pool.client.attempts(task)
    assert (second.started_at - first.finished_at).total_seconds() >= 0.1
    assert (third.started_at - second.finished_at).total_seconds() >= 0.2
    assert pool.client.logs(task, attempt=1).stdout[:2] == b"1\n"


def test_a_task_that_exits_0_on_its_timeout_has_not_succeeded(pool):
    pool.start("--timeout", "0.3")
    [task] = pool.finish("trap 'exit 0' TERM; sleep 600 & wait")
    assert (task.state, task.reason) == ("failed", "timeout")
    assert pool.client.submit("sleep 0.5", timeout=0, wait=True).state == "succeeded"


def test_a_unique_key_holds_while_its_task_is_open(pool, gate):
    pool.start()
    assert pool.submit("--unique", "k", gate.command) == 1
    gate.wait_until_reached()
    assert pool.submit("--unique", "k", "true") == 1
    pool.write('{"command": "true", "unique": "k"}', "true")
    until(lambda: pool.state(2) == "succeeded")
    gate.open()
    assert len(pool.finish()) == 2
    assert pool.submit("--unique", "k", "true") == 3


def test_options_agree_between_flags_json_and_client(pool):
    pool.configure(
        '[resources.r]\namount = 2\n[queues.q]\n[queues.d]\nname = "n"\npriority = 3\nretries = 1\n'
        'retry_delay = "1ms"\nneeds = {r = 2}\nenv = {V = "v"}\ncwd = "sub"\n'
    )
    (pool / "sub").mkdir()
    pool.start()
    command = "echo $V; false"
    options = {"queue": "q", "name": "n", "priority": 3, "retries": 1, "retry_delay": "1ms", "cwd": "sub"}
    flags = [word for key, value in options.items() for word in (f"--{key.replace('_', '-')}", value)]
    pool.submit(*flags, "--needs", "r=2", "--env", "V=v", command)
    options |= {"needs": {"r": 2}, "env": {"V": "v"}}
    pool.client.submit(command, **options)
    pool.write(json.dumps({"command": command, **options}))
    pool.write(command, fifo="d.fifo")
    seen = [(t.name, t.priority, t.attempts, t.resources, t.cwd, pool.stdout(t)) for t in pool.finish()]
    assert seen == [("n", 3, 2, {"r": 2}, str(pool / "sub"), "v\n")] * 4


def test_a_whole_graph_goes_in_at_once_and_runs_in_order(pool):
    pool.start(workers=4)
    graph = [
        {"command": "sleep 0.1", "name": "fetch"},
        {"command": "sleep 0.1", "name": "build-a", "after": "fetch"},
        {"command": "true", "name": "build-b", "after": [1]},
        {"command": "true", "name": "link", "after": "build-*"},
    ]
    pool.run("submit", "--file", "-", input="\n".join(map(json.dumps, graph)))
    tasks = {task.id: task for task in pool.finish()}
    assert [task.after for task in tasks.values()] == [[], [1], [1], [2, 3]]
    assert all(tasks[parent].finished_at <= task.started_at for task in tasks.values() for parent in task.after)


def test_failure_passes_down_the_graph_and_retry_revives_it(pool):
    pool.start()
    pool.client.pause()
    pool.submit("test -e mended")
    for flags in (["--after", 1], ["--after", 2], ["--after-any", "1-3"]):
        pool.submit(*flags, "true")
    assert "it waits for tasks 1, 2, 3" in pool.run("show", 4).stdout
    pool.client.resume()
    assert [task.reason for task in pool.finish()] == ["exit", "dependency", "dependency", None]
    assert pool.client.submit("true", after=3).reason == "dependency"
    with pytest.raises(ptaskd.UsageError, match="retry that one"):
        pool.client.retry(3)
    (pool / "mended").touch()
    assert "retried 4 tasks" in pool.run("retry", 1).stderr
    assert [(task.state, task.attempts) for task in pool.finish()] == [("succeeded", n) for n in (2, 1, 1, 1, 1)]


def test_after_name_prefers_open_tasks(stopped):
    client = stopped.client
    client.submit_many(["true"] * 3, name="n")
    client.cancel(1)
    assert client.submit("true", after_any="n").after == [2, 3]
    client.cancel(2, 3)
    assert client.submit("true", after_any="n").after == [3]
