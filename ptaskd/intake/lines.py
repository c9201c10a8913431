"""What a line means. Whatever its bytes, it is nothing, one task, or one rejected task."""

import json
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from io import BufferedIOBase

from ptaskd.errors import UsageError
from ptaskd.intake.drafts import TOO_LONG, Drafter
from ptaskd.model.options import PARSERS, parse_keys
from ptaskd.model.task import MAX_LINE, Draft, Kind

# ptaskd writes a mark into a line that must not run. Each mark has a NUL, so the line
# is rejected whatever else happens to it; the rest of the mark only chooses the message.
CUT = b"\0<cut>"
REST = b"\0<rest>"
UNFINISHED = b"\0<unfinished>"
OVERLONG = b"\0<overlong>"
LONGEST = MAX_LINE + 5
"""The most bytes that a good line takes up, with a BOM and a CRLF."""
EXCERPT = 200
"""How much of an overlong line is kept, so that the user can recognize it."""

_CAUSES = {
    CUT: "the pool stopped or died while it was being written; write it again",
    REST: "it is the rest of a line that was cut when the pool stopped or died; write the whole line again",
    UNFINISHED: "its writer left before the newline, and require_newline is set; write it again",
}
_QUOTED = re.compile(rb"""'[^']*'|"[^"]*\"""")
_LOOKS_LIKE_JSON = re.compile(rb'[\s\[{]*"\w+"\s*:')
"""Matches JSON with spaces, in an array or over several lines. It must not run, since Bash would expand its strings."""


def parse(drafter: Drafter, line: bytes, number: int | None = None) -> Draft | None:
    """The draft for one line, which comes without its newline."""
    whole, line = line, line.removesuffix(b"\r").removeprefix(BOM_UTF8)
    if len(line) > MAX_LINE or (b"\0" in line and OVERLONG in line):
        return _rejected(drafter, _unmarked(whole[:EXCERPT]), TOO_LONG, number)
    if b"\0" in line:
        return _rejected(drafter, _unmarked(line), _explain_nul(line), number)
    start = line.lstrip()[:2]
    if not start:
        return None
    if drafter.queue.runner:
        return Draft(Kind.DATA, line, drafter.options, None, number)
    if b"\r" in line and b"\r" in _QUOTED.sub(b"", line):
        return _rejected(drafter, line, "it has a bare CR; save the file with LF or CRLF line ends", number)
    if start == b'{"' or (start[0] in b'{["' and _LOOKS_LIKE_JSON.match(line)):
        return _from_json(drafter, line, number)
    return None if start[:1] == b"#" else Draft(Kind.SHELL, line, drafter.options, None, number)


def read(drafter: Drafter, file: BufferedIOBase, null: bool = False) -> Iterator[list[Draft]]:
    """The drafts of a file or a pipe, some at a time as they arrive. With `null`, items end in NUL."""
    to_draft = _parse_item if null else parse
    count = 0
    for items in split_items(file, b"\0" if null else b"\n"):
        yield [draft for number, item in enumerate(items, count + 1) if (draft := to_draft(drafter, item, number))]
        count += len(items)


def split_items(file: BufferedIOBase, terminator: bytes) -> Iterator[list[bytes]]:
    """Yields the whole items after each read. An overlong item is cut short, but stays long enough to be rejected."""
    tail, skipping = bytearray(), False
    while block := file.read1(1 << 16):
        if skipping:
            _, found, block = block.partition(terminator)
            skipping = not found
        *items, rest = block.split(terminator)
        if items:
            items[0] = bytes(tail) + items[0]
            tail.clear()
        tail += rest
        if len(tail) > LONGEST:
            items, tail, skipping = [*items, bytes(tail)], bytearray(), True
        yield items
    yield [bytes(tail)]


def _parse_item(drafter: Drafter, item: bytes, number: int) -> Draft | None:
    if len(item) > MAX_LINE:
        return _rejected(drafter, item[:EXCERPT], TOO_LONG, number)
    return Draft(_kind(drafter), item, drafter.options, None, number) if item else None


def _from_json(drafter: Drafter, line: bytes, number: int | None) -> Draft:
    if not line.lstrip().startswith(b"{"):
        return _rejected(drafter, line, "it is part of a JSON document; write one object a line (jq -c '.[]')", number)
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


def _explain_nul(line: bytes) -> str:
    """The cause of the NUL in a line."""
    if cause := next((cause for mark, cause in _CAUSES.items() if mark in line), None):
        return cause
    if line.startswith((b"\xff\xfe", b"\xfe\xff")) or line.count(b"\0") * 3 > len(line):
        return "it has NUL bytes, as UTF-16 text does; save the file as UTF-8"
    return "it has a NUL byte; for items that end in NUL, use 'ptaskd submit -0 --file'"


def _unmarked(line: bytes) -> bytes:
    for mark in _CAUSES:
        line = line.replace(mark, b"")
    return line


def _rejected(drafter: Drafter, line: bytes, cause: str, number: int | None) -> Draft:
    options = {"queue": drafter.queue.name, **drafter.queue.runner}
    return Draft(_kind(drafter), line, options, cause, number)


def _kind(drafter: Drafter) -> Kind:
    return Kind.DATA if drafter.queue.runner else Kind.SHELL
