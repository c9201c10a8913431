"""Cutting a stream into the blocks of `--pipe`."""

import random
import re

import pytest

from ptaskd.mapping.blocks import BlockCutter


def cut(chunks, size, terminator=b"\n"):
    cutter, blocks = BlockCutter(size, terminator), [b""]
    for piece in [*(piece for chunk in chunks for piece in cutter.cut(chunk)), *cutter.finish()]:
        blocks[-1] += piece.data
        if piece.ends_block:
            blocks.append(b"")
    assert blocks.pop() == b""
    return blocks


@pytest.mark.parametrize(
    ("data", "blocks"),
    [
        (b"", []),
        (b"a\nb\nc\n", [b"a\nb\n", b"c\n"]),
        (b"a\nbc\nd", [b"a\n", b"bc\n", b"d"]),
        (b"a\nb", [b"a\nb"]),
        (b"a\nvery long\nb\n", [b"a\n", b"very long\n", b"b\n"]),
        (b"no line end", [b"no line end"]),
    ],
)
def test_a_block_has_the_lines_that_fit_and_at_least_one(data, blocks):
    assert cut([data], 4) == blocks


def test_with_nul_a_newline_ends_nothing():
    assert cut([b"a\nb\0c\nd\0"], 2, b"\0") == [b"a\nb\0", b"c\nd\0"]


def test_the_cuts_do_not_depend_on_how_the_bytes_arrive():
    chance = random.Random(1)
    for _ in range(2000):
        data, size = bytes(chance.choices(b"abc\n", k=chance.randrange(60))), chance.randint(1, 12)
        expected = []
        for line in re.findall(rb"[^\n]*\n|[^\n]+", data):
            if expected and len(expected[-1] + line.rstrip(b"\n")) < size:
                expected[-1] += line
            else:
                expected.append(line)
        step = chance.randint(1, 20)
        assert cut([data[start : start + step] for start in range(0, len(data), step)], size) == expected


def test_a_line_longer_than_a_block_is_passed_on_as_it_comes():
    cutter = BlockCutter(10, b"\n")
    assert [piece.data for piece in cutter.cut(b"a\n" + b"x" * 100)] == [b"a\n", b"", b"x" * 100]
    assert list(cutter.cut(b"y" * 100)) == [(b"y" * 100, False)]
