"""ptaskd wait"""

from harness import WAIT_LIMIT, on_terminal


def test_wait_without_selection_reports_each_failure_once(pool):
    pool.start()
    pool.write("exit 3")
    pool.reach(1, "failed")
    pool.run("wait", 1, code=1)
    assert "task 1 (exit 3) failed: it exited with code 3" in pool.run("wait", code=1).stderr
    pool.write("true")
    pool.run("wait")
    assert "no task is named 'biuld'" in pool.run("wait", "--name", "biuld").stderr


def test_wait_without_selection_covers_lines_that_tasks_write(pool):
    pool.start()
    pool.write("sleep 0.1; echo 'sleep 0.1; touch last' >> queue.fifo")
    pool.run("wait")
    assert (pool / "last").exists()


def test_interrupted_waits_leave_the_failure_for_the_next_wait(pool, gate):
    pool.start()
    pool.write("false", gate.command)
    pool.run("wait", "--timeout", "200ms", code=124)
    with pool.spawn("wait") as wait:
        pool.run("stop")
        assert wait.wait(WAIT_LIMIT) == 3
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
