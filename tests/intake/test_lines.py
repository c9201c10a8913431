"""What a line in the FIFO means: shell commands, JSON, and the lines that are rejected."""

import base64
import json
import os
import subprocess
from datetime import UTC, datetime

import psutil
import pytest
from harness import WAIT_LIMIT, kill, until

import ptaskd

MIB = 1 << 20


def send(pool, content):
    with open(pool.fifo, "ab") as writer:
        writer.write(content)


def spooled(pool):
    return b"".join(path.read_bytes() for path in (pool / ".ptaskd/spool").glob("*.[ab]"))


def test_eight_writers_at_once_mix_no_lines(pool):
    pool.start()
    pool.client.pause()
    pool.shell("for w in {1..8}; do for n in {1..500}; do echo true $w $n >> queue.fifo; done & done; wait")
    until(lambda: pool.state(4000))
    commands = [task.command for task in pool.client.list()]
    assert len(commands) == 4000
    for writer in range(1, 9):
        own = [command for command in commands if command.startswith(f"true {writer} ")]
        assert own == [f"true {writer} {number}" for number in range(1, 501)]


def test_last_line_without_a_newline_runs_and_then_the_pool_sleeps(pool):
    pool.start()
    processes = [psutil.Process(pid) for pid in (pool.supervisor(), *pool.workers())]
    pool.shell("printf 'touch a' >> queue.fifo")
    assert pool.reach(1, "succeeded").command == "touch a"

    def activity():
        return [(each.num_ctx_switches(), each.cpu_times()) for each in processes]

    def is_asleep():
        before = activity()
        return not psutil.wait_procs(processes, timeout=0.7)[0] and activity() == before

    until(is_asleep)


def test_half_a_line_waits_for_its_writer_whatever_dies(pool):
    pool.start()
    with open(pool.fifo, "ab", buffering=0) as writer:
        writer.write(b"touch ")
        until(lambda: spooled(pool).count(b"touch "))
        kill(*(victims := pool.workers()))
        until(lambda: len(set(pool.workers()) - set(victims)) == 2)
        send(pool, b"")
        assert pool.finish() == []
        writer.write(b"a\n")
        assert [task.command for task in pool.finish()] == ["touch a"]


def test_require_newline_rejects_the_line_of_a_writer_that_died(pool):
    pool.configure("require_newline = true")
    pool.start()
    pool.shell("exec 3>> queue.fifo; printf 'touch whole\\ntouch half' >&3; kill -9 $$", code=-9)
    pool.reach(2, "failed")
    whole, half, after = pool.finish("touch after")
    assert (half.command, half.reason, half.attempts) == ("touch half", "rejected", 0)
    assert "require_newline" in half.error
    assert (whole.state, after.state) == ("succeeded", "succeeded")
    assert not (pool / "half").exists()


def test_windows_line_ends_and_bom_are_ignored(pool):
    pool.start()
    send(pool, b'\xef\xbb\xbftouch a\r\n\r\n \t\r\n# note\r\n  # note\r\n{"command": "touch b"}\r\ntouch c')
    pool.reach(3, "succeeded")
    assert [task.command for task in pool.finish()] == ["touch a", "touch b", "touch c"]
    assert {"a", "b", "c"} <= set(os.listdir())


def test_line_is_a_bash_command(pool):
    pool.start()
    printed = {
        "[[ $BASH_VERSION ]] && echo {a,b} | tr a-z A-Z": "A B\n",
        "{ echo group; } # and a comment": "group\n",
        '{ "echo" spaced; }': "spaced\n",
        "echo 'a\rb'": "a\rb\n",
        "echo a\u2028b\fc\x1ad": "a\u2028b\fc\x1ad\n",
        "echo 'open": "",
        "echo next": "next\n",
    }
    assert [pool.stdout(task) for task in pool.finish(*printed)] == [*printed.values()]


def test_task_cannot_read_the_lines_behind_it(pool):
    pool.start(workers=1)
    assert [task.state for task in pool.finish("cat > x", "touch y", "touch z")] == ["succeeded"] * 3
    assert (pool / "x").read_bytes() == b""


@pytest.mark.parametrize("flags", [(), ("--shell", "sh")])
def test_lines_above_the_kernels_limit_for_an_argument_run(pool, flags):
    pool.start(*flags, env={"LC_ALL": "C.UTF-8"})
    texts = ["x" * 200_000, "é€" * 50_000, '"$1" \\ *' * 20_000, "y" * (MIB - len("printf %s $# ''"))]
    tasks = pool.finish(*(f"printf %s $# '{text}'" for text in texts))
    assert [pool.stdout(task) == f"0{text}" for task, text in zip(tasks, texts, strict=True)] == [True] * 4


def test_bytes_that_are_not_utf8_are_kept_and_crash_no_command(pool):
    pool.start(env={"FROM_POOL": "\udce9"})
    line = b"echo caf\xe9 $FROM_POOL; echo \xe9 >&2; exit 1"
    pool.finish(line)
    pool.submit("--name", b"\xe9", "--env", b"GIVEN=\xe9", "echo $GIVEN$OWN", env={"OWN": "\udce9"})
    pool.finish(b'{"command": ["echo", "\xe9"], "env": {"\xe9": "\xe9"}}')
    assert pool.run("logs", "--all", text=False).stdout == b"caf\xe9 \xe9\n\xe9\xe9\n\xe9\n"
    assert pool.client.logs(1).stderr == b"\xe9\n"
    assert base64.b64decode(json.loads(pool.run("show", 1, "--json").stdout)["command_base64"]) == line
    for command in ("list", "list --json", "show 1", "show 2", "show 3", "logs --pool", "retry 1"):
        pool.run(*command.split(), env={"LC_ALL": "C"})
    pool.run("wait", code=1)


def test_json_line_takes_the_options_of_submit(pool):
    pool.configure("[queues.other]\n[resources.disk]\namount = 2")
    pool.start()
    (pool / "sub").mkdir()
    every = {
        "command": ["sh", "-c", 'echo "$PWD $A $B $1"', "_", "$HOME *"],
        "name": "second",
        "queue": "other",
        "priority": 7,
        "after": "first",
        "after_any": [1],
        "delay": "1ms",
        "timeout": 60,
        "retries": 1,
        "retry_delay": "1s",
        "unique": "key",
        "needs": {"disk": 2},
        "env": {"A": "é", "B": 2},
        "clean_env": True,
        "cwd": "sub",
        "on_interrupt": "fail",
    }
    first = {"command": "echo a\necho b", "name": "first", "at": datetime.now(UTC).isoformat(), "priority": None}
    _, task = pool.finish(json.dumps(first), json.dumps(every))
    assert (task.name, task.queue, task.priority) == ("second", "other", 7)
    assert (task.after, task.resources) == ([1], {"disk": 2})
    assert [pool.stdout(1), pool.stdout(2)] == ["a\nb\n", f"{pool / 'sub'} é 2 $HOME *\n"]


def json_line(**more):
    return json.dumps({"command": "touch ran"} | more)


REJECTED = [
    ("touch ran; " + "x" * (MIB - 10), "longer than 1 MiB"),
    ("#" + " " * 3 * MIB + "; touch ran", "longer than 1 MiB"),
    ("touch ran\0touch ran", "NUL byte"),
    ("touch ran".encode("utf-16"), "UTF-16"),
    ("touch ran\rtouch ran", "bare CR"),
    ("touch ran\r\r", "bare CR"),
    ('{"command": "touch ran"', "not valid JSON"),
    ('{"command": "touch ran"}; touch ran', "not valid JSON"),
    ('{"command": ' + "[" * 100_000, "nested too deeply"),
    ('{"command": ' + "[" * 500 + "]" * 500 + "}", "must be text"),
    ('{"priority": ' + "9" * 10_000 + "}", "not valid JSON"),
    ('{"command": "touch ran"}\r{"command": "touch ran"}', "bare CR"),
    ('[{"command": "$(touch ran)"}]', "one object a line"),
    ('  "command": "$(touch ran)",', "one object a line"),
    ('{"name": "x"}', 'no "command"'),
    (json_line(command=[]), "is empty"),
    (json_line(command=["touch", 1]), "must be text"),
    (json_line(command="touch ran\0"), "NUL byte"),
    (json_line(command="touch ran \ud800"), "cannot encode"),
    (json_line(retrys=1), "did you mean 'retries'"),
    (json_line(timeout=float("nan")), "not a duration"),
    (json_line(priority=1 << 70), "not a whole number"),
    (json_line(env={"A=B": "c"}), "not the name of a variable"),
    (json_line(queue="nowhere"), "no queue 'nowhere'"),
    (json_line(after=9999), "no task 9999"),
    (json_line(needs={"gpu": 1}), "gpu"),
]


def test_each_bad_line_is_one_rejected_task_that_names_the_cause(pool):
    pool.start()
    tasks = pool.finish(*(each for line, _ in REJECTED for each in (line, "true")))
    assert [task.state for task in tasks[1::2]] == ["succeeded"] * len(REJECTED)
    for task, (_, cause) in zip(tasks[::2], REJECTED, strict=True):
        assert (task.state, task.reason, task.attempts) == ("failed", "rejected", 0)
        assert cause in task.error
    assert not (pool / "ran").exists()
    assert max(map(len, pool.run("wait", "--all", code=1).stderr.splitlines())) < 500


def test_rejected_task_is_retried_only_with_a_new_command(pool):
    pool.start()
    pool.finish('{"command": oops; touch ran')
    for change in ({}, {"priority": 1}, {"queue": "default"}):
        if change:
            pool.client.edit(1, **change)
        with pytest.raises(ptaskd.PtaskdError, match="edit"):
            pool.client.retry(1)
    pool.client.edit(1, command="echo mended")
    pool.client.retry(1)
    assert (pool.finish()[0].state, pool.stdout(1)) == ("succeeded", "mended\n")


def test_file_is_submitted_whole_or_not_at_all(pool):
    pool.start()
    refusal = pool.run("submit", "--file", "-", input="touch a\r\n\r\n# note\r\ntouch\0b\r\n", code=2).stderr
    assert "line 4: it has a NUL byte" in refusal
    assert pool.client.list() == []
    items = ["echo 'a\nb\r'", "\ufeffecho", '{"command": "x"}', "# kept"]
    assert pool.run("submit", "-0", "--file", "-", input="\0".join(items)).stdout == "1\n2\n3\n4\n"
    assert [task.command for task in pool.finish()] == items


def test_bulk_writers_through_submit_mix_no_lines(pool):
    pool.start()
    pool.client.pause()
    lines = {letter: [f": {number} {letter * 9000}" for number in range(40)] for letter in "abc"}
    for letter, own in lines.items():
        (pool / letter).write_text("\n".join(own))
    writers = [pool.spawn("submit", "--file", letter, stdout=subprocess.DEVNULL, stderr=None) for letter in lines]
    assert [writer.wait(WAIT_LIMIT) for writer in writers] == [0, 0, 0]
    assert sorted(task.command for task in pool.client.list()) == sorted(each for own in lines.values() for each in own)
