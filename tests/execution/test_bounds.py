"""Nothing grows without bound: output, lines, spools, the WAL and the log."""

import os
import re
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from harness import WAIT_LIMIT, until
from hypothesis import given
from hypothesis import strategies as st

from ptaskd.execution.capture import Capture
from ptaskd.execution.output import Reader, gap_note
from ptaskd.ipc.log import MAX_SIZE

MIB = 1 << 20


def bytes_under(directory):
    """A file that the pool deletes or renames during the listing is left out."""
    total = 0
    for path in Path(directory).rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total


def peak_memory(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


@given(
    st.sampled_from([None, 0, 1, 7, 1000, 16_384, 40_000, 131_072, 300_001]),
    st.lists(st.tuples(st.sampled_from([1, 3, 500, 16_384, 65_535, 65_536]), st.booleans()), max_size=14),
    st.randoms(use_true_random=True),
)
def test_any_output_keeps_its_first_and_last_halves(limit, writes, random):
    with tempfile.TemporaryDirectory() as directory:
        capture, printed = Capture(directory, "stdout", limit), b""
        for size, spill in writes:
            capture.write(block := random.randbytes(size))
            printed += block
            if spill:
                capture.spill()
        if (kept := capture.finish()) is None:
            kept = b"".join(Reader(directory, "stdout").read())
        if limit is None or len(printed) <= limit:
            assert kept == printed
        else:
            missing = len(printed) - limit
            assert kept == printed[: limit // 2] + gap_note(missing) + printed[limit // 2 + missing :]
            assert bytes_under(directory) <= limit


def test_a_flood_of_output_costs_neither_memory_nor_disk(pool, gate):
    pool.configure('max_output = "1M"')
    pool.start(workers=1)
    [worker] = pool.workers()
    before = peak_memory(worker)
    pool.write(f"echo first; head -c 300M /dev/zero; {gate.command}; echo last; seq 3 >&2")
    gate.wait_until_reached()
    assert bytes_under(pool / ".ptaskd/output") < 2 * MIB
    assert pool.status()["counts"]["running"] == 1
    gate.open()
    pool.finish()
    stdout, stderr = pool.client.logs(1)
    head, tail = stdout.split(gap_note(299 * MIB + len("first\nlast\n")))
    assert (head.rstrip(b"\0"), len(head), tail.lstrip(b"\0"), len(tail)) == (b"first\n", MIB / 2, b"last\n", MIB / 2)
    assert stderr == b"1\n2\n3\n"
    assert peak_memory(worker) < before + 16 * MIB


def test_a_silent_task_makes_no_output_file(pool):
    pool.start()
    pool.finish("sleep 0.2")
    assert os.listdir(pool / ".ptaskd/output") == []


def test_reopening_a_stream_does_not_truncate_it(pool):
    pool.start()
    pool.finish("echo a >&2; seq 50000; echo b > /dev/stderr; printf c > /dev/stdout")
    assert pool.client.logs(1) == (subprocess.check_output(["seq", "50000"]) + b"c", b"a\nb\n")


def test_a_huge_line_is_rejected_in_flat_memory(pool):
    pool.start()
    before = {pid: peak_memory(pid) for pid in (pool.supervisor(), *pool.workers())}
    with open(pool.fifo, "ab", buffering=0) as writer:
        for _ in range(256):
            writer.write(b"x" * MIB)
        assert bytes_under(pool / ".ptaskd/spool") < 4 * MIB
        writer.write(b"; touch ran\ntrue\n")
    huge, after = pool.finish()
    assert (huge.reason, len(huge.command), after.state) == ("rejected", 200, "succeeded")
    assert not (pool / "ran").exists()
    assert [pid for pid, peak in before.items() if peak_memory(pid) > peak + 24 * MIB] == []


def test_submit_refuses_an_endless_line_at_once(pool):
    pool.configure("")
    with subprocess.Popen(["sh", "-c", r"exec tr \\0 x < /dev/zero"], stdout=subprocess.PIPE) as endless:
        try:
            assert "line 1: it is longer" in pool.run("submit", "--file", "-", stdin=endless.stdout, code=2).stderr
        finally:
            endless.kill()


def test_the_spool_and_the_wal_are_reclaimed_while_the_pool_runs(pool, gate):
    pool.start(workers=1)
    with open(pool.fifo, "ab", buffering=0) as writer:
        writer.write(f"{gate.command}\n".encode())
        gate.wait_until_reached()
        writer.write(b": %s\n" % (b"x" * 4000) * 1500 + b"echo half")
        until(lambda: pool.state(1501))
        until(lambda: bytes_under(pool / ".ptaskd/spool") < 1000, "the spool to shrink")
        until(lambda: (pool / ".ptaskd/tasks.db-wal").stat().st_size < MIB, "the WAL to shrink")
        writer.write(b" a line\n")
    assert until(lambda: pool.state(1502) and pool.client.show(1502)).command == "echo half a line"


def test_the_log_is_rotated_and_every_process_follows(pool):
    pool.start(workers=1)
    log, older = pool / ".ptaskd/ptaskd.log", pool / ".ptaskd/ptaskd.log.1"
    for filler in (b"a", b"b"):
        with open(log, "ab") as file:
            file.write(filler * MAX_SIZE + b"\n")
        pool.client.submit("true", wait=True)
        until(lambda filler=filler: older.exists() and filler * 100 in older.read_bytes())
    until(lambda: pool.client.wait(pool.client.submit("true"), timeout=WAIT_LIMIT) and "starts on" in pool.log())
    assert sorted(path.name for path in log.parent.glob("ptaskd.log*")) == [log.name, older.name]
    assert log.stat().st_size < MIB
