"""What a terminal would show for a task's output, as pieces of text with a style.

It follows colours, carriage returns and backspaces. It drops other escape sequences, and shows any other control
character as its Unicode picture.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

MOST_STYLED = 5000
"""Of the pieces of one text only the last so many keep their style, since a browser pays for each."""

_TOKEN = re.compile(
    r"""(\r*\n | \r+ | \x08
       | \x1b\[[0-?]*[ -/]*(?:[@-~]|\Z)
       | \x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?
       | \x1b[ -/]*(?:[0-~]|\Z))""",
    re.VERBOSE,
)
_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) != "\t"} | {0x7F: 0x2421}
_VISIBLE: dict[int, int | None] = {**_PICTURES, **dict.fromkeys(range(0x80, 0xA0), 0xFFFD), 0x07: None}
_COLOURS = ("black", "red", "green", "yellow", "blue", "magenta", "cyan", "white")
_ARGUMENTS_OF_EXTENDED_COLOUR = {"5": 1, "2": 3}


class Style(NamedTuple):
    colour: str | None = None
    bold: bool = False


class Piece(NamedTuple):
    text: str
    style: Style


def render(data: bytes) -> list[Piece]:
    """A line that is written again after a carriage return replaces what was there, as a progress bar intends."""
    pieces: list[Piece] = []
    line_start, has_returned, style = 0, False, Style()
    for index, token in enumerate(_TOKEN.split(data.decode(errors="replace"))):
        if index % 2 == 0:
            if text := token.translate(_VISIBLE):
                if has_returned:
                    del pieces[line_start:]
                pieces.append(Piece(text, style))
                has_returned = False
        elif token.endswith("\n"):
            pieces.append(Piece("\n", style))
            line_start, has_returned = len(pieces), False
        elif token.startswith("\r"):
            has_returned = True
        elif token == "\b":
            if len(pieces) > line_start and len((last := pieces.pop()).text) > 1:
                pieces.append(Piece(last.text[:-1], last.style))
        elif token.startswith("\x1b[") and token.endswith("m"):
            style = _restyle(style, iter(token[2:-1].split(";")))
    joined = [Piece("".join(each.text for each in run), key) for key, run in groupby(pieces, lambda each: each.style)]
    if plain := "".join(each.text for each in joined[:-MOST_STYLED]):
        return [Piece(plain, Style()), *joined[-MOST_STYLED:]]
    return joined


def _restyle(style: Style, codes: Iterator[str]) -> Style:
    colour, bold = style
    for code in (each.lstrip("0") for each in codes):
        if not code:
            colour, bold = Style()
        elif code in ("1", "22"):
            bold = code == "1"
        elif re.fullmatch("[39][0-7]", code):
            colour = _COLOURS[int(code[1])]
        elif code == "39":
            colour = None
        elif code in ("38", "48", "58"):
            for _ in range(_ARGUMENTS_OF_EXTENDED_COLOUR.get(next(codes, ""), 0)):
                next(codes, None)
            colour = None if code == "38" else colour
    return Style(colour, bold)
