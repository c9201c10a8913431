"""Commands say what they do not know, what will not happen, and what to type instead."""

import json
import os
import signal

import pytest
from harness import WAIT_LIMIT

from ptaskd import State


def test_status_reports_null_while_the_store_is_away(host, server):
    a = host("a")
    server.stop()
    status = a.status()
    assert (status["counts"], status["paused"], status["hosts"]) == (dict.fromkeys(State), None, None)
    assert "Tasks: unknown" in a.run("status").stdout
    for command in (["wait"], ["wait", 1]):
        assert not a.run(*command, code=1).stdout
    server.start()


def test_status_reports_null_for_a_damaged_store_and_for_no_pool(pool):
    assert json.loads(pool.run("status", "--json", code=3).stdout)["counts"] == dict.fromkeys(State)
    pool.start()
    pool.run("stop")
    (pool / ".ptaskd/tasks.db").write_bytes(b"x" * 4096)
    assert pool.status()["counts"] == dict.fromkeys(State)


def test_submit_says_that_its_queue_is_paused(pool):
    pool.configure("[queues.other]")
    pool.start()
    pool.run("pause", "other")
    assert not pool.run("submit", "true").stderr
    assert (
        "'ptaskd resume other'"
        in pool.run("submit", "--file", "-", input='{"command": "true", "queue": "other"}').stderr
    )


def test_submit_wait_says_that_stdin_is_not_passed_on(pool):
    pool.start()
    assert "stdin is not passed on" in pool.run("submit", "--wait", "cat", input="x").stderr
    assert not pool.run("submit", "--wait", "cat").stderr


def with_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_ctrl_c_on_submit_wait_says_that_the_task_goes_on(pool, gate):
    pool.start()
    with pool.spawn("submit", "--wait", f"echo begun; {gate.command}", preexec_fn=with_ctrl_c) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(WAIT_LIMIT) == 130
        assert b"'ptaskd cancel 1'" in process.stderr.read()
    assert pool.state(1) == "running"


@pytest.mark.parametrize("module", ["click", "ptaskd.report.table", "sqlite3"])
def test_ctrl_c_during_an_import_prints_nothing(pool, tmp_path, module):
    pool.configure("")
    path = module.replace(".", "/")
    (tmp_path / "sitecustomize.py").write_text(
        "import signal, sys\n"
        f"sys.addaudithook(lambda event, given: event == 'exec' and {path!r} in given[0].co_filename"
        " and signal.raise_signal(signal.SIGINT))"
    )
    done = pool.run("list", env={"PYTHONPATH": os.fspath(tmp_path)}, preexec_fn=with_ctrl_c, code=None)
    assert (done.returncode, done.stderr) in ((130, ""), (-signal.SIGINT, ""))


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("pause 2", "ptaskd suspend 2"),
        ("resume 2-4", "ptaskd retry 2-4"),
        ("cancel default", "--queue"),
        ("cancel --queue 2", "leave out --queue"),
        ("retry failed", "--state failed"),
        ("show build", "ptaskd list"),
        ("stop 2", "ptaskd cancel 2"),
        ("status 2", "ptaskd show 2"),
    ],
)
def test_a_word_in_the_wrong_place_gets_advice_for_that_command(pool, command, advice):
    pool.configure("")
    assert advice in pool.run(*command.split(), code=2).stderr


def test_an_empty_after_removes_dependencies_in_edit_and_is_an_error_in_submit(pool):
    pool.configure("")
    child = pool.client.submit("true", after=pool.client.submit("true"))
    pool.run("edit", child.id, "--after", "")
    assert pool.client.show(child).after == []
    pool.run("submit", "--after", "", "true", code=2)
