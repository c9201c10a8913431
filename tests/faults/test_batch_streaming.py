"""`run --stream`: what ends a line, and how much waits on disk."""

import signal
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import pytest
from harness import WAIT_LIMIT, until

from ptaskd.batch.backpressure import BYTES_PER_ROUND

MIB = 1 << 20


def start(batch, *lines, flags=()):
    (batch / "list").write_text("".join(f"{line}\n" for line in lines))
    return batch.spawn("run", "list", "--stream", "-n", 2, *flags)


def bytes_kept(directory):
    total = 0
    for path in Path(directory).rglob("stdout.*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def test_cr_ends_a_line(batch, gate):
    with start(batch, rf"printf '1\r2\r'; {gate.command}; printf '\n3\r\n'") as process:
        assert process.stdout.read(4) == b"1\r2\r"
        gate.open()
        assert process.stdout.read() == b"\n3\r\n"


def test_another_task_neither_overwrites_a_line_nor_splits_its_crlf(batch, gate):
    first = r"printf 'a\r'; until [ -e seen ]; do sleep 0.01; done; printf '\nc\n'"
    with start(batch, first, f"{gate.command}; echo b") as process:
        assert process.stdout.read(2) == b"a\r"
        gate.open()
        assert process.stdout.read(3) == b"\nb\n"
        (batch / "seen").touch()
        assert process.stdout.read() == b"c\n"


def test_what_is_printed_is_freed_and_the_report_keeps_both_ends(batch, gate):
    line = f"echo first; yes | head -c {40 * MIB}; echo last; {gate.command}"
    with start(batch, line, flags=["--junit", "report.xml"]) as process:
        assert process.stdout.read(40 * MIB + 11) == b"first\n" + b"y\n" * (20 * MIB) + b"last\n"
        until(lambda: bytes_kept(batch.env["TMPDIR"]) <= 3 * MIB)
        gate.open()
        assert process.wait(WAIT_LIMIT) == 0
    kept = ElementTree.parse(batch / "report.xml").findtext(".//system-out")
    assert (kept[:6], kept[-5:]) == ("first\n", "last\n")
    assert f"{39 * MIB + 11} bytes of output were not kept" in kept


@pytest.mark.parametrize("flags", [[], ["--record", "r"]])
def test_a_stalled_reader_holds_the_task_up(batch, gate, flags):
    """The second task is the clock: by the time it has written 1,000 times, the first would have written much more."""
    clock = f"for i in {{1..1000}}; do /bin/echo >> ticks; done; {gate.command}"
    with start(batch, f"yes | head -c {200 * MIB}", clock, flags=flags) as process:
        try:
            gate.wait_until_reached()
            assert bytes_kept(batch.directory.parent) <= 3 * BYTES_PER_ROUND
            assert process.stdout.read(30 * MIB) == b"y\n" * (15 * MIB)
        finally:
            process.terminate()
            process.communicate()
        assert process.returncode == 128 + signal.SIGTERM
