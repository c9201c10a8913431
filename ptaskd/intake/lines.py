"""What a line means. Whatever its bytes, it is nothing, one task, or one rejected task."""

import json
import os
import re
from collections.abc import Iterator
from io import BufferedIOBase

from ptaskd.errors import UsageError
from ptaskd.intake.drafts import TOO_LONG, Drafter
from ptaskd.options import PARSERS, parse_keys
from ptaskd.task import MAX_LINE, Draft, Kind

# ptaskd spoils a line that must not run by writing a mark into it. Each mark has a NUL, so the line
# is rejected whatever else happens to it; the rest of the mark only chooses the message.
CUT = b"\0<cut>"
REST = b"\0<rest>"
UNFINISHED = b"\0<unfinished>"
OVERLONG = b"\0<overlong>"
LONGEST = MAX_LINE + 5
"""The most bytes that a good line takes up, with a BOM and a CRLF."""
EXCERPT = 200
"""How much of an overlong line is kept, to know it by."""

_BOM = b"\xef\xbb\xbf"
_CAUSES = {
    OVERLONG: TOO_LONG,
    CUT: "the pool stopped or died while it was being written; write it again",
    REST: "it is the rest of a line that was cut when the pool stopped or died; write the whole line again",
    UNFINISHED: "its writer left before the newline, and require_newline is set; write it again",
}
_QUOTED = re.compile(rb"""'[^']*'|"[^"]*\"""")


def parse(drafter: Drafter, line: bytes, number: int | None = None) -> Draft | None:
    """The draft for one line, which comes without its newline."""
    line = line.removesuffix(b"\r").removeprefix(_BOM)
    if b"\0" in line or len(line) > MAX_LINE:
        return _spoiled(drafter, line, number)
    start = line.lstrip()[:2]
    if not start:
        return None
    if drafter.queue.runner:
        return Draft(Kind.DATA, line, drafter.options, None, number)
    if start == b'{"':
        return _from_json(drafter, line, number)
    if b"\r" in line and b"\r" in _QUOTED.sub(b"", line.rstrip()):
        return _rejected(drafter, line, "it has a bare CR; save the file with LF or CRLF line ends", number)
    return None if start[:1] == b"#" else Draft(Kind.SHELL, line, drafter.options, None, number)


def read(drafter: Drafter, file: BufferedIOBase, null: bool = False) -> Iterator[list[Draft]]:
    """The drafts of a file or a pipe, some at a time as they arrive. With `null`, items end in NUL."""
    terminator, tail, number = b"\0" if null else b"\n", b"", 0
    while True:
        block = file.read1(1 << 16)
        *items, tail = (tail + (block or terminator)).split(terminator)
        if len(tail) > LONGEST:
            items.append(tail)
        drafts = [
            _item(drafter, item, number + offset) if null else parse(drafter, item, number + offset)
            for offset, item in enumerate(items, 1)
        ]
        number += len(items)
        yield [draft for draft in drafts if draft]
        if len(tail) > LONGEST:
            while (block := file.read1(1 << 16)) and terminator not in block:
                pass
            tail = block.partition(terminator)[2]
        if not block:
            return


def _item(drafter: Drafter, item: bytes, number: int) -> Draft | None:
    if len(item) > MAX_LINE:
        return _rejected(drafter, item[:EXCERPT], TOO_LONG, number)
    return Draft(_kind(drafter), item, drafter.options, None, number) if item else None


def _from_json(drafter: Drafter, line: bytes, number: int | None) -> Draft:
    try:
        given = json.loads(os.fsdecode(line))
        own = parse_keys(given, PARSERS | {"command": lambda command: command})
        if "command" not in own:
            raise UsageError('it has no "command"; add a string or a list of words')
        return drafter.draft(own.pop("command"), own, number)
    except UsageError as error:
        return _rejected(drafter, line, str(error)[:1000], number)
    except ValueError as error:
        return _rejected(drafter, line, f'it begins with {{" but is not valid JSON ({error})', number)
    except RecursionError:
        return _rejected(drafter, line, "its JSON is nested too deeply; a task needs two levels at most", number)


def _spoiled(drafter: Drafter, line: bytes, number: int | None) -> Draft:
    cause = next((cause for mark, cause in _CAUSES.items() if mark in line), None)
    for mark in _CAUSES:
        line = line.replace(mark, b"")
    if cause == TOO_LONG or len(line) > MAX_LINE:
        return _rejected(drafter, line[:EXCERPT], TOO_LONG, number)
    if cause is None and (line.startswith((b"\xff\xfe", b"\xfe\xff")) or line.count(b"\0") * 3 > len(line)):
        cause = "it has NUL bytes, as UTF-16 text does; save the file as UTF-8"
    return _rejected(drafter, line, cause or "it has a NUL byte; for items that end in NUL, use -0", number)


def _rejected(drafter: Drafter, line: bytes, cause: str, number: int | None) -> Draft:
    options = {"queue": drafter.queue.name, **drafter.queue.runner}
    return Draft(_kind(drafter), line, options, cause, number)


def _kind(drafter: Drafter) -> Kind:
    return Kind.DATA if drafter.queue.runner else Kind.SHELL
