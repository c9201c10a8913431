"""ptaskd wait"""

import os
from contextlib import contextmanager

from harness import WAIT_LIMIT, until

from ptaskd.system.descriptors import close_all, is_readable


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


@contextmanager
def drawing(pool, *arguments, code=0):
    """Runs a command on a terminal. Yields a function that waits until the command has drawn all of its arguments."""
    (ours, theirs), drawn = os.openpty(), bytearray()

    def has_drawn(wanted):
        while is_readable(ours, 0):
            drawn.extend(os.read(ours, 1 << 16))
        return all(words.encode() in drawn for words in wanted)

    with pool.spawn(*arguments, stdout=theirs, stderr=theirs, env={"TERM": "xterm"}) as process:
        try:
            yield lambda *wanted: until(lambda: has_drawn(wanted), wanted)
            assert process.wait(WAIT_LIMIT) == code
        finally:
            process.kill()
            close_all((ours, theirs))


def test_wait_and_run_draw_a_bar_on_a_terminal(pool, gate):
    """The time left needs a look before some tasks end and one after. With 50, the rate stays above one a second."""
    tasks = [gate.command, *["true"] * 50, f": held; {gate.command}"]
    (pool / "list").write_text("\n".join([*tasks, "false"]))
    with drawing(pool, "run", "list", "-n", 1, code=1) as expect:
        expect(" 0/53")
        gate.let_through()
        expect("━", "51/53", "/s", "left", ": held")
        gate.let_through()
        expect("52 succeeded, 1 failed")
    (pool / "script").write_text(f"hold() {gate.command}\nregister_tasks() {{ run_task a hold; run_task b hold; }}")
    with drawing(pool, "run", "script", "-n", 1) as expect:
        expect(" 0/2")
        gate.let_through()
        expect(" left")
        gate.let_through()
    pool.start(workers=1)
    pool.client.submit_many(tasks)
    with drawing(pool, "wait") as expect:
        expect(" 0/52")
        gate.let_through()
        expect("━", "51/52", "/s", "left")
        gate.let_through()
