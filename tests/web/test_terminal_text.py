"""Output is shown as a terminal would show it."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptaskd.report.terminal_text import MOST_STYLED, Style, render

PARTS = [b"\x1b", b"[", b"]", b"31", b";", b"m", b"\r", b"\n", b"\b", b"\0", b"\x07", b"\xc2", b"\x9b", b"\xff", b"a"]


def shown(data):
    return "".join(piece.text for piece in render(data))


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"", ""),
        ("a\tb <i>é\n\n".encode(), "a\tb <i>é\n\n"),
        (b"one\r\ntwo\r\r\n", "one\ntwo\n"),
        (b"first\n 10%\r 50%\r\x1b[K100%\nlast", "first\n100%\nlast"),
        (b"50%\r", "50%"),
        (b"a\n\b|\b/\b-", "a\n-"),
        (b"\x1b[2J\x1b[1;1H\x1b[?25l\x1b(Btext", "text"),
        (b"\x1b]0;title\x07\x1b]8;;http://example.org\x1b\\link\x1b]8;;\x1b\\", "link"),
        (b"\x1b]never closed\nnext", "\nnext"),
        (b"half \x1b[3", "half "),
        (b"\0\x01\x7f\x07", "␀␁␡"),
        (b"\xff \xc2\x9b", "\ufffd \ufffd"),
    ],
)
def test_text(data, text):
    assert shown(data) == text


@pytest.mark.parametrize(
    ("codes", "style"),
    [
        ("31", Style("red")),
        ("01;92", Style("green", bold=True)),
        ("1;31;0", Style()),
        ("1;31;22", Style("red")),
        ("1;31;39", Style(bold=True)),
        ("31;38;5;1", Style()),
        ("34;48;2;1;31;0", Style("blue")),
    ],
)
def test_style_lasts_until_it_is_reset(codes, style):
    pieces = render(f"\x1b[{codes}ma\nb\x1b[m\x1b[36mc".encode())
    assert pieces == [("a\nb", style), ("c", Style("cyan"))]


def test_only_the_last_pieces_keep_their_style():
    pieces = render(b"\x1b[31ma\x1b[32mb" * MOST_STYLED)
    assert len(pieces) == MOST_STYLED + 1
    assert pieces[0] == ("ab" * (MOST_STYLED // 2), Style())
    assert pieces[-1] == ("b", Style("green"))


@given(st.lists(st.sampled_from(PARTS), max_size=30))
def test_no_control_character_is_left(parts):
    assert {each for each in shown(b"".join(parts)) if unicodedata.category(each) == "Cc"} <= {"\n"}
