"""Reading a part of what an attempt printed, from the files that a worker writes."""

import pytest

from ptaskd.client.output_window import MOST_BYTES, MOST_LINES, StoredStream
from ptaskd.config.paths import Paths
from ptaskd.execution.capture import Capture
from ptaskd.model.task import Output

OUTPUTS = {
    "small": b"one\ntwo",
    "short lines": b"".join(b"%d\n" % number for number in range(9000)),
    "long lines": b"".join(b"%0700d\n" % number for number in range(400)),
    "one line": "é€😀".encode() * 30_000,
    "blank lines": b"\n" * 20_000,
}


@pytest.fixture
def printed(tmp_path):
    def capture(data, limit=1 << 30):
        paths = Paths(tmp_path)
        writer = Capture(paths.attempt_output(1, "token"), "stdout", limit)
        writer.write(data)
        return StoredStream(paths, Output(1, 1, "token", True, False, writer.finish(), b"", False), "stdout")

    return capture


def forwards(stream):
    windows = [stream.window(start=0)]
    while windows[-1].later is not None:
        windows.append(stream.window(start=windows[-1].later))
    return windows


def backwards(stream):
    windows = [stream.window()]
    while windows[0].earlier is not None:
        windows.insert(0, stream.window(end=windows[0].earlier))
    return windows


@pytest.mark.parametrize("walk", [forwards, backwards])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_windows_are_bounded_and_add_up_to_the_output(printed, walk, kind):
    data = OUTPUTS[kind]
    windows = walk(printed(data))
    assert "".join(each.data.decode() for each in windows) == data.decode()
    for each in windows:
        assert data[each.start : each.end] == each.data
        assert (each.size, each.missing_before, each.missing_after) == (len(data), 0, 0)
        assert len(each.data) <= MOST_BYTES
        assert each.data.count(b"\n") <= MOST_LINES
        assert each.data.endswith(b"\n") or not kind.endswith("lines")


@pytest.mark.parametrize("walk", [forwards, backwards])
def test_part_that_was_not_kept_is_skipped_and_counted(printed, walk):
    data = OUTPUTS["long lines"]
    windows = walk(printed(data, limit=200_000))
    assert b"".join(each.data for each in windows) == data[:100_000] + data[-100_000:]
    assert [each.missing_before for each in windows if each.missing_before] == [len(data) - 200_000]


def test_output_of_which_nothing_was_kept_has_its_size(printed):
    window = printed(b"hello\n", limit=0).window()
    assert (window.data, window.size, window.missing_after) == (b"", 6, 6)


def test_offset_beyond_the_end_gives_the_last_part(printed):
    stream = printed(OUTPUTS["short lines"])
    assert stream.window(start=1 << 60) == stream.window(end=1 << 60) == stream.window()


def test_half_a_character_is_held_back_only_while_more_can_come(printed):
    stream = printed(b"caf\xc3")
    assert (stream.window(is_growing=True).data, stream.window().data) == (b"caf", b"caf\xc3")
