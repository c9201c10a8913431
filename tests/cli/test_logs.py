"""ptaskd logs"""

import json
import subprocess

from harness import WAIT_LIMIT, on_terminal, until


def test_logs_keeps_streams_bytes_and_order(pool):
    pool.start()
    pool.finish("sleep 0.1; printf 'a\\351'; echo e1 >&2", "seq 100000", "true", "echo z; echo e2 > /dev/stderr")
    done = pool.run("logs", "--all", text=False)
    assert done.stdout == b"a\xe9" + subprocess.check_output(["seq", "100000"]) + b"z\n"
    assert done.stderr == b"e1\ne2\n"
    assert pool.run("logs", 2, 4, "--tail", 2).stdout == "99999\n100000\nz\n"
    assert "no attempt 2" in pool.run("logs", 1, "--attempt", 2, code=2).stderr
    until(lambda: "task 4 attempt 1 starts on worker" in pool.log())  # a worker may write it after the task's end
    assert "task 4 attempt 1 starts on worker" in pool.run("logs", "--pool").stdout
    assert pool.shell("ptaskd logs 2 2>&1 | head -1") == "1\n"


def test_follow_covers_every_attempt(pool, gate):
    pool.start()
    pool.client.pause()
    pool.client.submit(f"echo try $PTASKD_ATTEMPT; {gate.command}; false", retries=1, retry_delay=0)
    with pool.spawn("logs", "-f", 1) as follow:
        pool.client.resume()
        assert follow.stdout.readline() == b"try 1\n"
        gate.open()
        assert (follow.stdout.read(), follow.wait(WAIT_LIMIT)) == (b"try 2\n", 0)


def test_tag_labels_each_line_with_inputs_name_or_id(any_pool):
    pool = any_pool
    pool.start()
    pool.run("map", "--submit", "--name", "unused", "printf", "1\\n\\n2", ":::", "a\tb", ":::", "c")
    pool.run("submit", "--name", "named", "seq 30000; printf oops >&2")
    pool.finish("true", "printf '\\351\\n'")
    done = pool.run("logs", "--all", "--tag", text=False)
    first = b"a\\tb c\t1\na\\tb c\t\na\\tb c\t2\n"
    assert done.stdout == first + b"".join(b"named\t%d\n" % n for n in range(1, 30001)) + b"4\t\xe9\n"
    assert done.stderr.endswith(b"named\toops\n")
    assert pool.client.logs(2, 4, tail=1, tag=True) == (b"named\t30000\n4\t\xe9\n", b"named\toops\n")


def test_json_has_an_object_for_each_task(any_pool):
    pool = any_pool
    pool.start()
    pool.finish("printf 'é\\351'; echo oops >&2", "seq 30000")
    pool.client.submit("echo later", delay="1h")
    done = pool.run("logs", "--all", "--json")
    assert [json.loads(line) for line in done.stdout.splitlines()] == [
        {"id": 1, "stdout": "é\ufffd", "stderr": "oops\n"},
        {"id": 2, "stdout": subprocess.check_output(["seq", "30000"], text=True), "stderr": ""},
        {"id": 3, "stdout": "", "stderr": ""},
    ]
    assert done.stderr == ""
    assert "give one of them" in pool.run("logs", 1, "--json", "--tag", code=2).stderr


def test_several_tasks_have_headers_on_a_terminal(pool):
    pool.start()
    pool.finish("printf a", "true", "echo b >&2")
    shown = on_terminal(pool, "logs", "--all", env={"NO_COLOR": "1"})
    assert shown == "==> task 1: printf a <==\na\n==> task 2: true <==\n==> task 3: echo b >&2 <==\nb\n"
    assert on_terminal(pool, "logs", 1) == "a"


def test_follow_with_tag_reads_all_tasks_at_once_in_whole_lines(any_pool, gate):
    pool = any_pool
    pool.start()
    pool.client.submit(f"printf 'first\\nhalf'; {gate.command}; printf ' done'")
    pool.client.submit("printf try$PTASKD_ATTEMPT; false", retries=1, retry_delay=0, delay="1h")
    pool.client.submit("echo never", after=2)
    with pool.spawn("logs", "-f", "--tag", "--all") as follow:
        assert follow.stdout.readline() == b"1\tfirst\n"
        pool.client.edit(2, delay=0)
        assert [follow.stdout.readline() for _ in range(2)] == [b"2\ttry1\n", b"2\ttry2\n"]
        gate.open()
        assert (follow.stdout.read(), follow.wait(WAIT_LIMIT)) == (b"1\thalf done\n", 0)


def test_a_progress_bar_keeps_its_tag_on_a_terminal_and_its_bytes_in_a_pipe(pool, gate):
    pool.start()
    pool.client.submit(f"printf '\\r1%%'; {gate.command}; printf '\\r2%%\\n'", name="bar", tty=True)
    gate.wait_until_reached()
    pool.client.submit("echo other")
    shown = on_terminal(pool, "logs", "-f", "--tag", "--all", once_drawn=gate.open)
    assert shown == "2\tother\nbar\t\rbar\t1%\rbar\t2%\n"
    assert pool.run("logs", "--tag", "bar", text=False).stdout == b"bar\t\r1%\r2%\n"


def test_follow_with_tag_gives_up_when_the_pool_is_down(pool):
    pool.configure("")
    pool.client.submit_many(["true"] * 2)
    assert "2 tasks cannot end" in pool.run("logs", "-f", "--tag", "--all", code=3).stderr
