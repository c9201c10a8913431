"""Batches of lines."""

import json
import os
import shutil
import signal
import subprocess
import xml.etree.ElementTree as ElementTree
from contextlib import suppress

import psutil
import pytest
from harness import WAIT_LIMIT, is_alive, kill, require, until

import ptaskd
from ptaskd.config.paths import Paths
from ptaskd.ipc.slots import Slots


def lines(*commands):
    return "".join(f"{command}\n" for command in commands)


def test_stdout_has_the_output_and_nothing_else(batch):
    done = batch.run("run", "-", "-n", 1, input=lines("echo a", "# a comment", "", "printf b; echo c >&2"))
    assert (done.stdout, done.stderr) == ("a\nb", "c\n")
    assert not batch.processes()
    assert os.listdir(batch.directory) == []


def test_an_empty_input_succeeds(batch):
    assert batch.run("run", "-", input="").stdout == ""


def test_a_failure_stops_no_other_task_and_is_named(batch):
    done = batch.run("run", "-", input=lines("exit 3", "kill -9 $$", "no-such-program", '{"x', "echo ok"), code=1)
    assert done.stdout == "ok\n"
    for words in ("(exit 3) failed: it exited with code 3", "SIGKILL", "code 127", "line 4: ", "1 succeeded, 4 failed"):
        assert words in done.stderr


def test_killed_worker_is_replaced(batch):
    done = batch.run("run", "-", "-n", 1, input=lines("kill -9 $PPID", "echo ok"), code=1)
    assert done.stdout == "ok\n"
    assert "its worker died" in done.stderr


def test_items_that_end_in_nul_are_kept_exactly(batch):
    names = [b"plain.log", b"two\nlines.log", b"-rf.log", b"caf\xe9 $(x).log"]
    for name in names:
        (batch / os.fsdecode(name)).write_bytes(name)
    batch.shell("find . -name '*.log' -print0 | ptaskd run -0 --handler 'gzip --' -")
    assert sorted(os.listdir(os.fsencode(batch.directory))) == sorted(name + b".gz" for name in names)


def test_handlers_and_modules_are_found_in_the_callers_directory(batch):
    (batch / "work.py").write_text("def shout(item):\n    print(item.upper())\n")
    (batch / "handle").write_text('#!/bin/sh\necho "$1 in $PWD"\n')
    (batch / "handle").chmod(0o755)
    assert batch.run("run", "-", "-k", "--call", "work:shout", input="a\nb\n").stdout == "A\nB\n"
    assert batch.run("run", "-", "--handler", "./handle", input="a\n").stdout == f"a in {batch.directory}\n"


def test_a_pool_around_the_directory_is_ignored(batch):
    batch.configure('handler = "false"\nworkers = 1\n')
    batch.start(workers=None)
    assert batch.run("run", "-", input="echo a\n", env={"PTASKD_DIR": str(batch.directory)}).stdout == "a\n"
    assert batch.client.list() == []
    assert "is a pool's directory" in batch.run("run", "-", "--record", ".", input="", code=2).stderr
    batch.run("stop")


def test_tasks_start_before_stdin_ends(batch):
    with batch.spawn("run", "-", stdin=subprocess.PIPE, bufsize=0) as run:
        run.stdin.write(b"echo first\n")
        assert run.stdout.readline() == b"first\n"
        assert run.communicate(b"echo second", WAIT_LIMIT) == (b"second\n", b"")


def test_the_output_of_a_task_stays_together_and_whole(batch):
    done = batch.run("run", "-", "-n", 4, input=lines(*(f"yes {each} | head -n 300000" for each in "abcd")))
    blocks = [done.stdout[start : start + 600_000] for start in range(0, len(done.stdout), 600_000)]
    assert sorted(blocks) == [f"{each}\n" * 300_000 for each in "abcd"]


def test_output_beyond_a_pools_limit_is_not_cut(batch):
    assert batch.shell("echo 'head -c 70000000 /dev/zero' | ptaskd run - | wc -c") == "70000000\n"


def test_keep_order_matches_gnu_parallel(batch):
    require(shutil.which("parallel"), "GNU parallel")
    commands = [f"sleep 0.0{(7 * n) % 10}; seq {n}; printf 'no newline {n}'; echo {n} >&2" for n in range(24)]
    (batch / "list").write_text(lines(*commands))
    theirs = batch.shell('PARALLEL_HOME="$PWD" parallel --will-cite -j 4 --keep-order < list 2> theirs')
    assert batch.shell("ptaskd run -j 4 --keep-order list 2> ours") == theirs
    assert (batch / "ours").read_text() == (batch / "theirs").read_text() == lines(*range(24))


def test_stream_prints_whole_lines_while_tasks_run(batch, gate):
    (batch / "list").write_text(lines(f"echo one; printf 'tw'; {gate.command}; printf 'o\\nend'", "sleep 0.3; echo x"))
    with batch.spawn("run", "list", "--stream", "-n", 2) as run:
        assert {run.stdout.readline(), run.stdout.readline()} == {b"one\n", b"x\n"}
        gate.open()
        assert run.stdout.read() == b"two\nend"


def test_fail_fast_starts_no_more_and_lets_running_tasks_finish(batch, gate):
    (batch / "list").write_text(lines(f"{gate.command}; echo slow", "false", *["echo late"] * 20))
    with batch.spawn("run", "list", "--fail-fast", "-n", 2, "--record", "record") as run:
        gate.wait_until_reached()
        until(lambda: ptaskd.Client("record").list(state="failed"))
        gate.open()
        out, err = run.communicate(timeout=WAIT_LIMIT)
    assert (run.returncode, out) == (1, b"slow\n")
    assert b"1 succeeded, 1 failed, 20 did not finish" in err


def test_fail_fast_counts_a_rejected_line(batch):
    done = batch.run("run", "-", "--fail-fast", input=lines('{"x', "echo late"), code=1)
    assert done.stdout == ""
    assert "1 failed, 1 did not finish" in done.stderr


def test_fail_fast_applies_in_the_transaction_of_a_cancel(batch, gate):
    (batch / "list").write_text(lines(gate.command, "echo cancelled", "echo late"))
    with batch.spawn("run", "list", "--fail-fast", "-n", 1, "--record", "record") as run:
        gate.wait_until_reached()
        batch.run("-C", "record", "cancel", 2)
        gate.open()
        out, _ = run.communicate(timeout=WAIT_LIMIT)
    assert (run.returncode, out) == (1, b"")


def test_only_stream_prints_earlier_attempts(batch):
    flaky = "echo try $PTASKD_ATTEMPT; [ $PTASKD_ATTEMPT = 3 ]"
    flags = ("run", "-", "--retries", 2, "--retry-delay", "10ms")
    assert batch.run(*flags, input=flaky).stdout == "try 3\n"
    assert batch.run(*flags, "--stream", input=flaky).stdout == "try 1\ntry 2\ntry 3\n"


def test_timeout_fails_a_task(batch):
    assert "timeout of 100ms" in batch.run("run", "-", "--timeout", "0.1", input="sleep 600", code=1).stderr


def test_json_lines_make_a_graph(batch):
    graph = [
        {"command": "sleep 0.1; echo a", "name": "a"},
        {"command": ["echo", "b"], "after": "a"},
        {"command": "echo c", "after": 2},
    ]
    assert batch.run("run", "-", "-n", 3, input=lines(*map(json.dumps, graph))).stdout == "a\nb\nc\n"


def test_dry_run_prints_the_commands_and_runs_none(batch):
    done = batch.run("run", "-", "--dry-run", "--handler", "touch -- {.}.out", "--record", "r", input="a b.txt\n")
    assert done.stdout == "touch -- 'a b.out'\n"
    assert os.listdir(batch.directory) == []


def test_junit_is_valid_whatever_tasks_print(batch):
    nasty = {"command": r"printf '<a>&]]>\033[0m\000\351\357\277\277'; echo bad >&2; exit 2", "name": '<"&\x01>'}
    batch.run("run", "-", "-n", 1, "--junit", "report.xml", input=lines("true", json.dumps(nasty)), code=1)
    [suite] = ElementTree.parse(batch / "report.xml").getroot()
    good, bad = suite
    assert (suite.get("tests"), suite.get("failures"), good.get("name"), len(good)) == ("2", "1", "true", 0)
    assert bad.get("name") == '<"&\\x01>'
    assert bad.find("failure").get("message") == "it exited with code 2"
    assert bad.findtext("system-out") == "<a>&]]>\\x1b[0m\\x00\\xe9\\uffff"
    assert bad.findtext("system-err") == "bad\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_ends_every_task(batch, gate, number):
    (batch / "list").write_text(lines(*[f"setsid sleep 600 & {gate.command}"] * 5))
    with batch.spawn("run", "list", "-n", 2, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)) as run:
        gate.wait_until_reached(2)
        run.send_signal(number)
        assert run.wait(WAIT_LIMIT) == (-number if number == signal.SIGKILL else 128 + number)
        assert number == signal.SIGKILL or not batch.processes()
    until(lambda: not batch.processes())
    assert len(gate.pids()) == 2


def holding(gate, kind):
    """A batch whose one task waits at the gate."""
    script = f"trap 'touch trapped' EXIT\nhold() {gate.command}\nregister_tasks() {{ run_task a hold; }}\n"
    return script if kind == "script" else gate.command


@pytest.mark.parametrize(("kind", "victims"), [("lines", [0]), ("script", [0, 1])])
def test_a_batch_whose_supervisor_is_killed_ends_its_tasks(batch, gate, kind, victims):
    (batch / "list").write_text(holding(gate, kind))
    with batch.spawn("run", "list", "-n", 1, "--record", "record") as run:
        gate.wait_until_reached()
        slots = Slots(Paths(batch / "record"))
        kill(*map(slots.holder, victims))
        assert b"supervisor was stopped or killed" in run.communicate(timeout=WAIT_LIMIT)[1]
    assert (run.returncode, batch.processes(), (batch / "trapped").exists()) == (1, [], kind == "script")


def is_going(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_STOPPED
    return False


@pytest.mark.parametrize(("kind", "action"), [("lines", "fg"), ("script", "fg"), ("script", "kill")])
def test_ctrl_z_suspends_the_tasks_too(batch, gate, kind, action):
    (batch / "list").write_text(holding(gate, kind))
    with batch.spawn("run", "list", "-n", 1, "--grace", "1h", process_group=0) as run:
        gate.wait_until_reached()
        run.send_signal(signal.SIGTSTP)
        until(lambda: sum(map(is_going, batch.processes())) == 1, "all but one")
        if action == "fg":
            run.send_signal(signal.SIGCONT)
            gate.open()
            assert run.wait(WAIT_LIMIT) == 0
        run.kill()
    until(lambda: not batch.processes())


def test_a_second_signal_does_not_wait_for_the_grace(batch):
    (batch / "list").write_text("trap 'touch termed' TERM; touch ready; while :; do sleep 0.05; done\n")
    with batch.spawn("run", "list", "--grace", "1h") as run:
        until((batch / "ready").exists)
        run.terminate()
        until((batch / "termed").exists)
        run.terminate()
        assert run.wait(WAIT_LIMIT) == 143


def test_a_signal_ends_a_batch_whose_reader_has_stalled(batch, gate):
    (batch / "list").write_text(lines("seq 500000", gate.command))
    with batch.spawn("run", "list", "-n", 1) as run:
        gate.wait_until_reached()
        until(lambda: "pipe_write" in open(f"/proc/{run.pid}/wchan").read())  # noqa: SIM115
        run.terminate()
        assert run.wait(WAIT_LIMIT) == 143


def test_a_closed_stdout_ends_the_batch_quietly(batch):
    script = "yes 'echo y' | ptaskd run - 2> err | head -1; echo ${PIPESTATUS[1]}"
    assert batch.shell(script) == "y\n141\n"
    assert batch.shell("printf 'echo y\\nsleep 600\\n' | ptaskd run - 2>> err | head -1") == "y\n"
    assert (batch / "err").read_text() == ""
    assert not batch.processes()


def test_a_full_stdout_is_an_error(batch):
    with open("/dev/full", "wb") as full:
        assert "cannot write to stdout: No space" in batch.run("run", "-", input="echo a", stdout=full, code=1).stderr


@pytest.mark.parametrize("death", ["interrupt", "foreground", "everything"])
def test_resume_runs_exactly_what_has_not_succeeded(batch, gate, death):
    stuck, failing = f"{gate.command}; echo stuck >> ran", "test -e mended && echo failing >> ran"
    (batch / "list").write_text(lines("echo a >> ran", "echo a >> ran", failing, stuck, "echo z >> ran"))
    with batch.spawn("run", "list", "-n", 1, "--record", "record") as run:
        [first] = gate.wait_until_reached()
        if death == "interrupt":
            run.send_signal(signal.SIGINT)
        else:
            kill(*(each.pid for each in batch.processes() if each.pid == run.pid or death == "everything"))
    (batch / "mended").touch()
    (batch / "list").write_text(lines("echo new >> ran", "echo z >> ran", stuck, failing, *["echo a >> ran"] * 3))
    with batch.spawn("run", "list", "-n", 1, "--record", "record", "--resume") as run:
        gate.wait_until_reached(2)
        assert not is_alive(first)
        gate.open()
        assert run.wait(WAIT_LIMIT) == 0
        assert b"5 succeeded, 2 succeeded before" in run.stderr.read()
    assert (batch / "ran").read_text().split() == ["a", "a", "new", "z", "stuck", "failing", "a"]
    assert batch.run("run", "list", "--record", "record", "--resume", "--dry-run").stdout == ""


@pytest.mark.parametrize(
    "tasks",
    [
        lines(*(json.dumps({"command": "echo $x >> ran; test $x = b", "env": {"x": x}}) for x in "ab")),
        lines(*(json.dumps({"command": "x=${PWD##*/}; echo $x >> ../ran; test $x = b", "cwd": x}) for x in "ab")),
        "work() { echo $x >> ran; test $x = b; }\nregister_tasks() { for x in a b; do run_task same work; done; }",
    ],
    ids=["env", "cwd", "script"],
)
def test_resume_tells_apart_tasks_with_one_name_and_command(batch, tasks):
    batch.shell("mkdir a b")
    (batch / "list").write_text(tasks)
    for _ in range(2):
        batch.run("run", "list", "-n", 1, "--record", "record", "--resume", code=1)
    assert (batch / "ran").read_text().split() == ["a", "b", "a"]


def test_resume_ignores_successes_before_a_fresh_run(batch):
    (batch / "list").write_text("echo ran; test ! -e broken\n")
    batch.run("run", "list", "--record", "record")
    (batch / "broken").touch()
    batch.run("run", "list", "--record", "record", code=1)
    assert batch.run("run", "list", "--record", "record", "--resume", code=1).stdout == "ran\n"


def test_a_resumed_graph_follows_names(batch):
    graph = [{"command": "echo a", "name": "a"}, {"command": "test -e mended && echo b", "after": "a"}]
    flags = ("run", "-", "--record", "record", "--resume")
    batch.run(*flags, input=lines(*map(json.dumps, graph)), code=1)
    (batch / "mended").touch()
    assert batch.run(*flags, input=lines(*map(json.dumps, graph))).stdout == "b\n"
    assert "follow a name" in batch.run(*flags, input='{"command": "true", "after": 1}', code=1).stderr


def test_record_serves_one_batch_at_a_time(batch, gate):
    (batch / "list").write_text(gate.command)
    with batch.spawn("run", "list", "-n", 1, "--record", "deep/record") as run:
        gate.wait_until_reached()
        assert "another batch" in batch.run("run", "list", "--record", "deep/record", code=2).stderr
        gate.open()
        assert run.wait(WAIT_LIMIT) == 0


def test_record_is_readable_but_refuses_retry(batch):
    batch.run("run", "-", "--record", "deep/record", input=lines("echo kept", "true"))
    assert batch.run("-C", "deep/record", "list").stdout.count("succeeded") == 2
    assert batch.run("-C", "deep/record", "logs", 1).stdout == "kept\n"
    with pytest.raises(ptaskd.UsageError, match="record of a batch"):
        ptaskd.Client("deep/record").retry(1)


def test_lines_saved_on_windows_run_as_clean_ones(batch):
    (batch / "list").write_bytes(b"\xef\xbb\xbfecho a\r\n\r\necho b")
    assert batch.run("run", "list", "-k").stdout == "a\nb\n"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["missing"], "cannot read missing"),
        (["."], "Is a directory"),
        (["-", "--resume"], "add --record"),
        (["-", "--stream", "--keep-order"], "give one of them"),
        (["-", "-n", "0"], "whole number"),
        (["-", "--retry-delay", "soon"], "--retry-delay: "),
        (["-", "--handler", "no-such-program"], "was not found"),
        (["-", "--script", "-0"], "for lines"),
        (["-", "--junit", "missing/report.xml"], "--junit: cannot write"),
        (["list", "--junit", "./list"], "would overwrite list"),
        (["-", "--record", "list"], "takes a directory"),
    ],
)
def test_wrong_usage_is_one_sentence(batch, flags, words):
    (batch / "list").write_text("true\n")
    [line] = batch.run("run", *flags, input="true\n", code=2).stderr.splitlines()
    assert words in line
