"""`--on-finish`, the hook of one task."""

import json
import signal
import subprocess
import sys

import pytest
from harness import kill, until
from stores import FAILURE, add, only, run_next, value

import ptaskd

NOTE = 'echo "$PTASKD_TASK_ID $PTASKD_TASK_NAME $PTASKD_TASK_STATE" >> '


def lines(path, count):
    until(lambda: path.exists() and path.read_text().count("\n") >= count, f"{count} lines in {path.name}")
    return sorted(path.read_text().splitlines())


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
def test_both_hooks_run_however_the_task_ends(pool, request, engine):
    store = f"store = '{request.getfixturevalue('url')}'\n" if engine == "postgres" else ""
    pool.configure(f"{store}on_finish = '{NOTE}pool'")
    client, hook = pool.client, NOTE + "own"
    client.submit("true", name="a $b", on_finish=hook)
    client.submit("false", on_finish=hook)
    client.submit("true", after=2, on_finish=hook)
    client.cancel(client.submit("true", on_finish=hook))
    client.submit("true")
    pool.start()
    ends = ["1 a $b succeeded", "2  failed", "3  failed", "4  cancelled"]
    assert lines(pool / "pool", 5) == [*ends, "5  succeeded"]
    assert lines(pool / "own", 4) == ends


def test_of_two_hosts_one_runs_it_whoever_ended_the_task(host):
    """The lease is so long that only a notification can wake a host in time."""
    desk, a, b = host("desk", workers=0), host("a", lease=3600), host("b", lease=3600)
    given = {"on_finish": NOTE + "own", "cwd": desk.directory}
    desk.client.submit_many([{"command": "true", "needs": {f"on_{name}": 1}} for name in "abab"], **given)
    lines(desk / "own", 4)
    a.run("stop")
    desk.client.cancel(desk.client.submit("true", needs={"on_a": 1}, **given))
    lines(desk / "own", 5)
    b.run("stop")
    assert lines(desk / "own", 5) == [*(f"{task}  succeeded" for task in range(1, 5)), "5  cancelled"]


def test_it_has_the_directory_and_environment_of_its_task_even_once_that_is_pruned(pool):
    (pool / "sub").mkdir()
    hook = 'cat > task.json; echo "$SUBMITTED $GIVEN" > seen'
    pool.configure("")
    pool.submit("--cwd", "sub", "--env", "GIVEN=b", "--on-finish", hook, "true", env={"SUBMITTED": "a"})
    shown = pool.client.cancel(1)[0].to_json()
    pool.client.prune(1)
    pool.start()
    assert lines(pool / "sub/seen", 1) == ["a b"]
    assert json.loads((pool / "sub/task.json").read_text()) == shown


def test_it_runs_once_after_the_last_attempt_and_again_after_a_retry(pool):
    pool.start()
    pool.client.submit("test -e ok", retries=1, retry_delay=0, on_finish=NOTE + "own", wait=True)
    (pool / "ok").touch()
    pool.client.retry(1)
    assert lines(pool / "own", 2) == ["1  failed", "1  succeeded"]


def test_it_runs_again_if_the_supervisor_dies_under_it(pool, gate):
    pool.start()
    pool.client.submit("true", on_finish=gate.command)
    [hook] = gate.wait_until_reached()
    kill(pool.supervisor(), hook)
    pool.start()
    gate.wait_until_reached(2)
    gate.open()


def test_one_that_fails_is_logged_and_tried_again(pool):
    pool.start()
    pool.client.submit("true", on_finish=f"test -e tried || {{ touch tried; exit 3; }}; {NOTE}own")
    assert lines(pool / "own", 1) == ["1  succeeded"]
    assert "--on-finish failed for task 1: it exited with code 3" in pool.log()


def test_an_event_keeps_the_ending_and_leaves_nothing_behind(store):
    add(store, env={"has_hook": "true}"}, params={"on_finish": "x"})
    run_next(store)
    assert store.outbox.take(60) is None
    add(store, on_finish="first")
    run_next(store, FAILURE)
    store.changes.edit(only(2), {"on_finish": None}, lambda old: old)
    store.changes.retry(only(2))
    run_next(store)
    event = store.outbox.take(60)
    task, options, _ = store.outbox.read_task(event, "/")
    assert (task.id, task.state, task.exit_code, options["on_finish"]) == (2, "failed", 1, "first")
    store.outbox.discard(event)
    assert (store.outbox.take(60), value(store, "SELECT count(*) FROM ended_tasks")) == (None, 0)


def test_a_stored_environment_goes_with_the_last_event_that_needs_it(pool, open_store):
    pool.configure("")
    pool.client.submit_many(["true", "true"], on_finish="true")
    pool.client.cancel(all=True)
    pool.client.prune(all=True)
    store = open_store()
    for _ in range(2):
        assert value(store, "SELECT count(*) FROM environments") == 1
        store.outbox.discard(store.outbox.take(60))
    assert value(store, "SELECT count(*) FROM environments") == 0


def test_a_batch_waits_for_more_hooks_than_a_stop_would(batch):
    """Here a stop would wait for none. Each hook outlasts its task's worker."""
    hasty = "import ptaskd.pool.supervisor.loop as s, ptaskd.__main__ as m; s._TRANSITION_TIMEOUT = 0; m.main()"
    arguments = ["map", "--on-finish", f"sleep 0.1; {NOTE}own", "test 1 =", ":::", "1", "1", "2", "1"]
    done = subprocess.run([sys.executable, "-c", hasty, *arguments], cwd=batch.directory, env=batch.env)
    assert done.returncode == 1
    assert (batch / "own").read_text().count("\n") == 4


def test_a_batch_reports_a_hook_that_fails_and_does_not_wait_to_try_it_again(batch):
    done = batch.run("run", "--on-finish", "echo no mail >&2; exit 3", "-", input="true\n")
    assert "--on-finish failed for task 1: it exited with code 3 (no mail)" in done.stderr


def test_ctrl_c_ends_a_batch_whose_hook_hangs_and_says_so(batch, gate):
    with batch.spawn("map", "--on-finish", gate.command, "true", ":::", 1, stdin=subprocess.DEVNULL) as process:
        gate.wait_until_reached()
        process.send_signal(signal.SIGINT)
        assert b"--on-finish was cut short" in process.communicate()[1]


def test_an_executor_has_run_the_hooks_when_its_block_ends(pool):
    with ptaskd.Executor(2, on_finish=NOTE + "own") as executor:
        assert list(executor.map(abs, [-1, -2])) == [1, 2]
    assert [line.split()[-1] for line in (pool / "own").read_text().splitlines()] == ["succeeded"] * 2
