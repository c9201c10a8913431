"""`map --pipe`: each task reads a block of stdin."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from harness import WAIT_LIMIT, kill, require, until

import ptaskd
from ptaskd.batch.pipe import BLOCKS_AHEAD

NUMBERS = "".join(f"{number}\n" for number in range(300_000))

from_either = pytest.mark.parametrize("feed", ["< input", "cat input |"], ids=["file", "pipe"])


@pytest.fixture(autouse=True)
def numbers(batch):
    (batch / "input").write_text(NUMBERS)


def copies(batch, run):
    """The sizes of the blocks that the foreground keeps in unnamed files."""
    sizes = []
    for descriptor in Path(f"/proc/{run.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            target = descriptor.readlink()
            if target.parent == Path(batch.env["TMPDIR"]) and target.name.endswith("(deleted)"):
                sizes.append(descriptor.stat().st_size)
    return sizes


@from_either
@pytest.mark.parametrize("template", ["cat", "cat -", "'cat | cat'"])
def test_the_blocks_in_order_are_the_input(batch, feed, template):
    assert batch.shell(f"{feed} ptaskd map --pipe --block 300K -k {template}") == NUMBERS


@from_either
def test_the_blocks_are_those_of_split(batch, feed):
    theirs = batch.shell("split --line-bytes 100K --filter wc input")
    assert batch.shell(f"{feed} ptaskd map --pipe --block 100K -k wc") == theirs


def test_the_output_matches_gnu_parallel(batch):
    require(shutil.which("parallel"), "GNU parallel")
    theirs = batch.shell('PARALLEL_HOME="$PWD" parallel --will-cite --pipe -k grep 77 < input')
    assert batch.shell("ptaskd map --pipe -k grep 77 < input") == theirs


@from_either
def test_a_long_line_is_a_block_and_the_last_line_needs_no_end(batch, feed):
    (batch / "input").write_text("a\n" + "x" * 3_000_000 + "\nb\nc")
    assert batch.shell(f"{feed} ptaskd map --pipe -k wc -c") == "2\n3000001\n3\n"


def test_with_nul_the_cuts_are_after_a_nul(batch):
    printed = batch.shell(r"printf 'a\nb\0c\nd\0' | ptaskd map --pipe -0 --block 5 -k 'tr \\0 .; echo {#}'")
    assert printed == "a\nb.1\nc\nd.2\n"


@from_either
def test_no_input_gives_no_task(batch, feed):
    (batch / "input").write_text("")
    assert batch.shell(f"{feed} ptaskd map --pipe echo ran") == ""


def test_a_file_is_read_from_where_its_reader_left_off(batch):
    assert batch.shell("{ read -r header; ptaskd map --pipe -k cat; } < input") == NUMBERS.removeprefix("0\n")


@from_either
def test_a_retry_reads_its_block_from_the_start(batch, feed):
    template = "'if [ $PTASKD_ATTEMPT = 1 ]; then head -c 9; false; else cat; fi'"
    assert batch.shell(f"{feed} ptaskd map --pipe -k --retries 1 --retry-delay 0 {template}") == NUMBERS


def test_the_block_of_a_killed_worker_is_read_again(batch):
    template = "'if [ $PTASKD_ATTEMPT = 1 ]; then kill -9 $PPID; fi; cat'"
    assert batch.shell(f"cat input | ptaskd map --pipe -k {template}") == NUMBERS


@pytest.mark.parametrize("template", ["echo x", "'exec <&-; sleep 0.1; echo x'", "'read -r line; echo x'"])
def test_a_task_need_not_read_its_block(batch, template):
    assert batch.shell(f"cat input | ptaskd map --pipe {template}") == "x\nx\n"


def test_a_task_that_keeps_reading_still_times_out(batch):
    slow = "'while head -c 8192 | grep -q .; do sleep 0.05; done'"
    errors = batch.shell(f"ptaskd map --pipe --block 2M --timeout 0.5 {slow} < input 2>&1", code=1)
    assert "failures: 1 timeout" in errors


def test_a_worker_keeps_no_descriptor_of_a_block(batch):
    count = "'head -n 1 > /dev/null; ls /proc/$PPID/fd | wc -l'"
    counts = list(map(int, batch.shell(f"ptaskd map --pipe --block 40K -j 1 {count} < input").split()))
    assert len(counts) > 40
    assert max(counts) - min(counts) < 10


def test_a_program_that_cannot_start_fails_for_each_block(batch):
    errors = batch.shell("ptaskd map --pipe no-such-program -x < input 2>&1", code=1)
    assert "failures: 2 spawn" in errors


def test_a_regular_file_is_not_copied(batch, gate):
    with open(batch / "input") as file, batch.spawn("map", "--pipe", "-j", 2, gate.command, stdin=file) as run:
        gate.wait_until_reached(2)
        assert copies(batch, run) == []
        gate.open()
        assert run.wait(WAIT_LIMIT) == 0


def test_an_endless_pipe_is_read_only_a_little_ahead_and_its_blocks_are_freed(batch, gate):
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as producer:
        arguments = ["map", "--pipe", "--block", "1K", "-j", 1, "--record", "record", gate.command]
        with batch.spawn(*arguments, stdin=producer.stdout) as run:
            for started in range(1, 6):
                gate.wait_until_reached(started)
                until(lambda read=started + BLOCKS_AHEAD: len(ptaskd.Client(batch / "record").list()) == read)
                assert copies(batch, run) == [1024] * (BLOCKS_AHEAD + 1)
                gate.let_through()
            run.terminate()
        producer.kill()


def test_a_block_starts_before_stdin_ends(batch):
    with batch.spawn("map", "--pipe", "--block", 2, "cat", stdin=subprocess.PIPE, bufsize=0) as run:
        run.stdin.write(b"a\n")
        assert run.stdout.readline() == b"a\n"
        assert run.communicate(b"b", WAIT_LIMIT) == (b"b", b"")


def test_a_task_fails_if_the_file_shrinks_under_it(batch):
    errors = batch.shell("ptaskd map --pipe --block 2M ': > input; cat > /dev/null' < input 2>&1", code=1)
    assert "it got only a part of its stdin: the file has become shorter" in errors


def test_a_block_that_finds_no_room_ends_the_input_with_the_cause(batch):
    errors = batch.shell("ulimit -f 20000; head -c 30M /dev/zero | ptaskd map --pipe wc -c 2>&1", code=1)
    assert "cannot keep block 1 in" in errors
    assert "0 succeeded" in errors


def test_stdin_that_cannot_be_read_is_reported(batch):
    assert "cannot read stdin" in batch.shell("ptaskd map --pipe cat 2>&1 0> written", code=1)


@from_either
def test_resume_skips_the_blocks_whose_content_succeeded(batch, feed):
    command = f"{feed} ptaskd map --pipe --block 2 -k --record record --resume 'tee -a seen | grep -v b'"
    (batch / "input").write_text("a\nb\nc\n")
    assert batch.shell(command, code=1) == "a\nc\n"
    (batch / "seen").unlink()
    (batch / "input").write_text("c\nd\nb\na\na\n")
    assert batch.shell(command, code=1) == "d\na\n"
    assert sorted((batch / "seen").read_text().split()) == ["a", "b", "d"]


def test_a_killed_batch_leaves_no_block_behind(batch, gate):
    with batch.spawn("map", "--pipe", "--block", 2, gate.command, stdin=subprocess.PIPE, bufsize=0) as run:
        run.stdin.write(b"a\n")
        gate.wait_until_reached()
        assert copies(batch, run) == [2]
        kill(run.pid)
    until(lambda: not batch.processes())
    until(lambda: not os.listdir(batch.env["TMPDIR"]))


def test_a_task_that_is_retried_by_hand_never_reads_the_block_of_another(batch):
    template = "grep -v a || { echo failed; false; }"
    arguments = ["map", "--pipe", "--block", 2, "--record", "record", template]
    with batch.spawn(*arguments, stdin=subprocess.PIPE, bufsize=0) as run:
        run.stdin.write(b"a\n")
        assert run.stdout.readline() == b"failed\n"
        until(lambda: not copies(batch, run))
        run.stdin.write(b"bb")
        until(lambda: copies(batch, run) == [2])
        client = ptaskd.Client(batch / "record")
        batch.run("-C", "record", "retry", 1)
        until(lambda: client.show(1).state == "failed")
        assert "the block that was its stdin is gone" in client.show(1).error
        assert run.communicate(timeout=WAIT_LIMIT)[0] == b"bb\n"
