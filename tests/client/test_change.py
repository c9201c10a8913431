"""cancel, retry, edit, pause, resume and scale."""

import pytest
from harness import is_alive, kill, until


def test_cancel_ends_running_tasks_and_keeps_queued_ones_from_starting(pool, gate):
    pool.start("--retries", 3, workers=1)
    pool.write(gate.command, "touch never", "true")
    [pid] = gate.wait_until_reached()
    done = pool.run("cancel", "1-2", "--dry-run")
    assert ("would cancel 2 tasks" in done.stderr, "touch never" in done.stdout, is_alive(pid)) == (True, True, True)
    assert "cancelled 2 tasks" in pool.run("cancel", "1-2").stderr
    assert not is_alive(pid)
    assert [(task.state, task.attempts) for task in pool.finish()] == [
        ("cancelled", 1),
        ("cancelled", 0),
        ("succeeded", 1),
    ]
    assert "cancelled 0 tasks" in pool.run("cancel", 3).stderr


def test_a_task_can_be_cancelled_while_its_supervisor_is_dead(pool, gate):
    pool.start()
    pool.write(gate.command)
    [pid] = gate.wait_until_reached()
    kill(pool.supervisor())
    pool.client.cancel(1)
    assert (pool.state(1), is_alive(pid)) == ("cancelled", False)


@pytest.mark.parametrize("command", ["cancel", "retry", "prune", "edit"])
def test_a_change_needs_a_selection_of_known_tasks(pool, command):
    pool.configure("")
    pool.client.submit("true")
    flags = ["--priority", 1] * (command == "edit")
    assert "say which tasks" in pool.run(command, *flags, code=2).stderr
    assert "there is no task 9" in pool.run(command, 1, 9, *flags, code=2).stderr
    assert [(task.state, task.priority) for task in pool.client.list()] == [("queued", 0)]


def test_a_pruned_task_is_said_to_be_pruned(pool):
    pool.configure("")
    pool.client.submit_many(["true", "true"])
    pool.client.cancel(1, 2)
    pool.client.prune(1, 2)
    for command in ("logs", "show", "retry"):
        assert "task 1 was pruned" in pool.run(command, 1, code=2).stderr
    assert "since it was pruned" in pool.run("submit", "--after", 1, "true", code=2).stderr
    assert "tasks 1 to 2 were pruned" in pool.run("logs", "1-5", code=2).stderr
    assert "there is no task 3" in pool.run("show", 3, code=2).stderr


def test_retry_takes_succeeded_tasks_only_by_id(pool):
    pool.start()
    pool.finish("true", "false")
    assert "retried 1 task" in pool.run("retry", "--all").stderr
    assert [task.attempts for task in pool.finish()] == [1, 2]
    pool.run("retry", 1)
    assert [task.attempts for task in pool.finish()] == [2, 2]


def test_a_rejected_task_runs_only_after_it_has_a_command(pool):
    pool.start()
    pool.finish('{"command": "echo half')
    assert "edit 1 --command" in pool.run("retry", 1, code=2).stderr
    pool.run("edit", 1, "--command", "echo whole")
    pool.run("retry", 1)
    pool.finish()
    assert pool.stdout(1) == "whole\n"


def test_edit_changes_options_but_not_of_a_running_task(pool, gate):
    pool.configure("[queues.other]\n")
    pool.start(workers=1)
    pool.client.submit_many([gate.command, "echo $V", {"command": "true", "delay": "1h", "priority": 4}])
    gate.wait_until_reached()
    assert "task 1 is running" in pool.run("edit", 1, "--priority", 1, code=2).stderr
    pool.run("edit", 2, "--env", "V=new", "--name", "two", "--queue", "other")
    assert "edited 1 task" in pool.run("edit", 3, "--delay", 0, "--priority", 0, "--after", 2).stderr
    assert "would wait for itself" in pool.run("edit", 2, "--after", 3, code=2).stderr
    gate.open()
    _, two, three = pool.finish()
    assert (two.name, two.queue, pool.stdout(2)) == ("two", "other", "new\n")
    assert (three.state, three.priority, three.after) == ("succeeded", 0, [2])


def test_a_pause_leaves_running_tasks_alone_and_survives_a_restart(pool, gate):
    pool.start()
    pool.write(gate.command)
    gate.wait_until_reached()
    pool.run("pause")
    pool.write("true")
    gate.open()
    pool.reach(1, "succeeded")
    pool.run("restart")
    pool.run("wait", "--timeout", "0.2", code=124)
    assert pool.client.obstacles(2) == ["queue default is paused"]
    pool.run("resume")
    pool.reach(2, "succeeded")
    assert "did you mean 'default'" in pool.run("pause", "defualt", code=2).stderr


def test_scale_adds_workers_now_and_lets_surplus_ones_finish(pool, gate):
    pool.start(workers=1)
    pool.write(*[gate.command] * 3)
    pool.run("scale", 3)
    pids = gate.wait_until_reached(3)
    pool.run("scale", 1)
    assert all(map(is_alive, pids))
    gate.open()
    assert {(task.state, task.attempts) for task in pool.finish()} == {("succeeded", 1)}
    until(lambda: len(pool.workers()) == 1)
    pool.run("scale", 2)
    pool.run("restart")
    assert pool.run("status").stdout.endswith("OK: 2/2\n")
    pool.run("scale", 0, code=2)
    pool.run("stop")
    pool.run("scale", 2, code=3)
