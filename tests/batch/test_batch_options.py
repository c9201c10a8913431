"""The options that `run` and `map` share."""

import json
import os
import re
from collections import Counter
from itertools import pairwise

import pytest
from harness import WAIT_LIMIT, is_alive

import ptaskd

MODES = [[], ["--keep-order"], ["--stream"]]


def lines(*commands):
    return "".join(f"{json.dumps(command) if isinstance(command, dict) else command}\n" for command in commands)


def run_script(batch, body, *flags, code=0):
    """Returns what the script and its tasks printed, without the START and END lines."""
    (batch / "tasks.sh").write_text(f"register_tasks() {{\n{body}\n}}\n")
    return re.sub(r"(?m)^\[.*\] (START|END) .*\n", "", batch.run("run", "tasks.sh", *flags, code=code).stdout)


@pytest.mark.parametrize("mode", MODES)
def test_tag_labels_every_line_of_both_streams_with_the_name_or_the_id(batch, mode):
    tasks = lines({"command": "printf 'a\\n\\nb'; printf c >&2", "name": "first"}, "true", "echo d; echo e >&2")
    done = batch.run("run", "-", "-n", 1, "--tag", *mode, input=tasks)
    assert done.stdout == "first\ta\nfirst\t\nfirst\tb\n3\td\n"
    assert done.stderr == "first\tc\n3\te\n"


@pytest.mark.parametrize("mode", MODES)
def test_tag_keeps_odd_inputs_on_one_line_and_leaves_the_output_as_it_is(batch, mode):
    items = b"two\nlines\0a\tb\0caf\xe9\0"
    done = batch.run("map", "-0", "-j", 1, "--tag", *mode, r"printf '\377\n'; : {}", input=items, text=False)
    assert done.stdout == b"two\\nlines\t\xff\na\\tb\t\xff\ncaf\\xe9\t\xff\n"


@pytest.mark.parametrize("mode", MODES)
def test_a_long_tag_on_much_output_comes_once_on_each_line(batch, mode):
    name = "n" * 500
    task = {"command": "seq 20000; head -c 3000000 /dev/zero | tr '\\0' x", "name": name}
    printed = batch.run("run", "-", "--tag", *mode, input=lines(task)).stdout
    assert printed.split("\n") == [*(f"{name}\t{line}" for line in (*range(1, 20001), "x" * 3_000_000)), ""]


def test_a_streamed_line_that_another_task_breaks_gets_its_tag_again(batch, gate):
    other = "until [ -e go ]; do sleep 0.01; done; echo other"
    (batch / "list").write_text(lines(f"printf 'half\\r'; {gate.command}; echo whole", other))
    with batch.spawn("run", "list", "-n", 2, "--stream", "--tag") as run:
        assert run.stdout.read(7) == b"1\thalf\r"
        (batch / "go").touch()
        assert run.stdout.read(9) == b"\n2\tother\n"
        gate.open()
        assert run.stdout.read() == b"1\twhole\n"


def test_tag_labels_the_output_of_a_handler_with_its_item(batch):
    printed = batch.run("run", "--tag", "-k", "--record", "record", "--handler", "echo got", input="a b\nc\n").stdout
    assert printed == "a b\tgot a b\nc\tgot c\n"
    assert batch.run("-C", "record", "logs", "--tag", "1-2").stdout == printed


def test_tag_labels_the_calls_of_a_script_and_not_its_own_output(batch):
    assert run_script(batch, "run_task greet printf hi; wait; echo own", "--tag") == "greet\thi\nown\n"


def test_health_does_not_advise_starting_the_record_of_a_batch(batch):
    batch.run("run", "-", "--record", "record", input="true\n")
    assert batch.run("-C", "record", "health", code=3).stdout == (
        "supervisor: this is the record of a batch that is no longer running; 'ptaskd -C record list' shows its tasks\n"
    )


def test_fail_fast_now_ends_the_running_tasks(batch, gate):
    failing = "until [ -e go ]; do sleep 0.01; done; exit 3"
    (batch / "list").write_text(lines(gate.command, failing, *["touch late"] * 20))
    with batch.spawn("run", "list", "-n", 2, "--fail-fast-now") as run:
        gate.wait_until_reached()
        (batch / "go").touch()
        _, errors = run.communicate(timeout=WAIT_LIMIT)
    assert run.returncode == 1
    assert b"0 succeeded, 1 failed, 21 did not finish" in errors
    assert not any(map(is_alive, gate.pids()))
    assert not (batch / "late").exists()


def test_fail_fast_now_waits_for_the_last_retry(batch):
    flags = ["--fail-fast-now", "--retries", 1, "--retry-delay", 0]
    assert batch.run("run", "-", *flags, input='echo ran; [ "$PTASKD_ATTEMPT" = 2 ]\n').stdout == "ran\n"


@pytest.mark.parametrize(("flags", "each"), [([], 1), (["-j", 6], 2)])
def test_gpus_are_spread_evenly_over_the_running_tasks(batch, gate, flags, each):
    (batch / "list").write_text(lines(*[f'echo "$CUDA_VISIBLE_DEVICES" >> seen; {gate.command}'] * 9))
    with batch.spawn("run", "list", "--gpus", "0, 3,GPU-a1", *flags) as run:
        gate.wait_until_reached(3 * each)
        assert Counter((batch / "seen").read_text().split()) == dict.fromkeys(["0", "3", "GPU-a1"], each)
        gate.open()
        assert run.wait(WAIT_LIMIT) == 0


def test_no_two_tasks_of_a_map_hold_one_gpu(batch):
    hold = "mkdir $CUDA_VISIBLE_DEVICES && sleep 0.0{} && rmdir $CUDA_VISIBLE_DEVICES"
    batch.run("map", "--gpus", "0,1", hold, ":::", *"3141592653")


def test_a_call_of_a_script_gets_a_gpu_and_otherwise_keeps_the_variable(batch):
    body = "export CUDA_VISIBLE_DEVICES=own; run_task show printenv CUDA_VISIBLE_DEVICES"
    assert run_script(batch, body, "--gpus", 5) == "5\n"
    assert run_script(batch, body) == "own\n"


def test_a_record_can_be_resumed_without_its_gpus_and_its_rate(batch):
    tasks = lines('[ "$CUDA_VISIBLE_DEVICES" != 7 ]', "true", "true")
    batch.run("run", "-", "--gpus", 7, "--rate", "1/h", "--fail-fast", "--record", "record", input=tasks, code=1)
    batch.run("run", "-", "--record", "record", "--resume", input=tasks)


def test_rate_spaces_the_starts(batch):
    batch.run("run", "-", "-n", 4, "--rate", "20/s", "--record", "record", input="true\n" * 5)
    starts = sorted(task.started_at for task in ptaskd.Client(batch / "record").list())
    assert len(starts) == 5
    assert min(later - earlier for earlier, later in pairwise(starts)).total_seconds() > 0.049


def test_ok_exit_applies_to_lines_and_to_calls(batch):
    done = batch.run("run", "-", "--ok-exit", "0,1", input=lines("true", "false", "exit 2"), code=1)
    assert "2 succeeded, 1 failed" in done.stderr
    assert run_script(batch, "run_task a false; wait_ok; echo $?", "--ok-exit", "0,1") == "0\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-", "--gpus", ""], "--gpus: '' is not a list of GPUs"),
        (["-", "--gpus", "0,,1"], "--gpus: '0,,1' is not a list of GPUs"),
        (["-", "--gpus", "0,0"], "names a GPU twice; for several tasks on each GPU, raise -j"),
        (["-", "--gpus", "0", "-j", "0"], "--workers: 0 is not a whole number"),
        (["-", "--rate", "5"], "--rate: '5' is not a rate"),
        (["-", "--ok-exit", "256"], "--ok-exit: 256 is not a whole number"),
        ([], "run needs a FILE of tasks; name one, or - for stdin"),
    ],
)
def test_a_bad_option_is_refused_before_anything_runs(batch, flags, message):
    assert message in batch.run("run", *flags, input="touch ran\n", code=2).stderr
    assert os.listdir(batch.directory) == []


def test_a_handler_or_a_call_without_a_file_reads_stdin(batch):
    assert batch.run("run", "-k", "--handler", "echo got", input="a\nb\n").stdout == "got a\ngot b\n"
    assert batch.run("run", "--call", "builtins:print", input="a\n").stdout == "a\n"


def test_one_ctrl_d_ends_the_lines_that_are_typed(batch):
    keyboard, terminal = os.openpty()
    with batch.spawn("run", "--handler", "echo got", stdin=terminal) as run:
        os.write(keyboard, b"a\n\x04")
        assert run.communicate(timeout=WAIT_LIMIT) == (b"got a\n", b"")
    os.close(keyboard)
    os.close(terminal)


def test_the_summary_groups_all_failures_by_cause(batch):
    tasks = lines("true", {"command": "sleep 100", "timeout": 0.05}, *["exit 1"] * 25, "exit 2", "exit 2")
    summary = batch.run("run", "-", input=tasks, code=1).stderr.splitlines()[-1]
    assert re.fullmatch(r"ptaskd: 1 succeeded, 28 failed, in .*; failures: 25 exit 1, 2 exit 2, 1 timeout", summary)


def test_wait_ok_tells_whether_all_tasks_so_far_have_succeeded(batch):
    body = """
        wait_ok; echo "none $?"
        run_task a eval 'sleep 0.1; touch a' & wait_ok; echo "good $? $(ls a)"
        run_task b false; wait; echo "plain $?"
        run_task c true; wait_ok; echo "earlier $?"
        ( wait_ok ) || echo "subshell $?"
    """
    assert run_script(batch, body, code=1) == "none 0\ngood 0 a\nplain 0\nearlier 1\nsubshell 1\n"


def test_wait_ok_counts_a_task_that_succeeds_on_a_retry_as_succeeded(batch):
    body = "run_task a eval '[ $PTASKD_ATTEMPT = 2 ]'; wait_ok; echo $?"
    assert run_script(batch, body, "--retries", 1, "--retry-delay", 0) == "0\n"


def test_a_failed_wait_ok_stops_a_strict_script_and_runs_its_err_trap_once(batch):
    body = "set -Eeuo pipefail; run_task a false; trap 'echo trapped' ERR; wait_ok; run_task b echo late"
    assert run_script(batch, body, code=1) == "trapped\n"
