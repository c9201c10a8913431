"""Opening a batch's FILE, and deciding, without running any of it, whether it is a task script."""

import os
import re
import shutil
import sys
import tempfile
import time
from codecs import BOM_UTF8
from contextlib import ExitStack
from functools import partial
from io import BufferedIOBase, BufferedReader, BytesIO
from typing import NamedTuple, cast

from ptaskd.batch.options import RunOptions
from ptaskd.errors import UsageError
from ptaskd.ipc.stderr import say
from ptaskd.model.task import MAX_LINE
from ptaskd.system import libc
from ptaskd.system.descriptors import is_readable

MAX_HEAD = 1 << 20
"""How much of a pipe is read to decide what it is."""

_BURST_SECONDS = 0.1
"""Whatever arrives this soon after a pipe's first command is examined before anything runs."""
_SECONDS_BEFORE_NOTE = 1.0

DEFINITION = re.compile(
    rb"(%s)?[ \t]*(function[ \t]+register_tasks(\s|[({]|$)|register_tasks[ \t]*\([ \t]*\))" % BOM_UTF8
)
_SCRIPT_OPENING = re.compile(
    rb"""(?x)
    (function \s | [\w:.-]+ \s* \( \s* \)) (.* \} [\s;]* $ | [^}]* $)           # a function, and no call of it
    | (set | shopt | export | declare | typeset | readonly | source | \. | trap | cd | umask) \s [^;&|]* $
    | \w+ = ( "[^"]*" | '[^']*' | \$? \( .* \) | [^\s"'] )*+ [\s;]* (\#.*)? $   # an assignment alone
    | \w+ = \( [^)]* $
    | (if | for | while | until | case) \s (?! .* \b (fi | done | esac) \b)     # a block that is still open
    """
)
"""A line that is of no use as a task by itself."""


class Input(NamedTuple):
    """`path` is None if the input came through stdin or a pipe."""

    file: BufferedIOBase
    path: str | None
    is_script: bool
    may_be_script: bool = False
    """Whether a pipe was taken for lines before it had ended, so that it may still define register_tasks."""


class _RewoundPipe(BufferedIOBase):
    """A pipe whose head has been read and put back.

    The head is kept in a memfd, so `fileno` is readable whenever `read1` would not block.
    """

    def __init__(self, head: bytes, pipe: BufferedReader) -> None:
        self._head = open(libc.memfd_create("input"), "w+b")  # noqa: SIM115
        self._head.write(head)
        self._head.seek(0)
        self._unread = len(head)
        self._pipe = pipe

    def fileno(self) -> int:
        return (self._head if self._unread else self._pipe).fileno()

    def read1(self, size: int = -1, /) -> bytes:
        if not self._unread:
            return self._pipe.read1(size)
        block = self._head.read(size)
        self._unread -= len(block)
        return block

    def close(self) -> None:
        self._head.close()
        super().close()


def open_input(options: RunOptions, cleanup: ExitStack) -> Input:
    takes_data = options.null or "handler" in options.flags or "call" in options.flags
    if options.script and takes_data:
        raise UsageError("--handler, --call and -0 are for lines; leave them out for a task script")
    path = None if options.file == "-" else options.file
    try:
        file = cleanup.enter_context(open(path or sys.stdin.fileno(), "rb", closefd=bool(path)))  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot read {options.file}: {error.strerror}; name a file, or - for stdin") from None
    if options.script is False or (options.script is None and (takes_data or not path)):
        return Input(file, path, is_script=False)
    if path and file.seekable():
        return _classify_file(options, file, path)
    return _classify_pipe(options, file, cleanup)


def _classify_pipe(options: RunOptions, pipe: BufferedReader, cleanup: ExitStack) -> Input:
    """Lines are read as they come. A task script is copied whole into a file, which bash can source."""
    head, ended = b"", False
    if not options.script:
        head, ended = _read_head(pipe, options.file)
        if not _defines_tasks(head):
            rest = cleanup.enter_context(open(os.devnull, "rb")) if ended else pipe  # noqa: SIM115
            rewound = cleanup.enter_context(_RewoundPipe(head, rest))
            return Input(rewound, None, is_script=False, may_be_script=not ended)
    copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    copy.write(head)
    if not ended:
        shutil.copyfileobj(pipe, copy)
    copy.seek(0)
    return _classify_file(options, cast(BufferedReader, copy), None)


def _classify_file(options: RunOptions, file: BufferedReader, path: str | None) -> Input:
    first = file.readline(MAX_LINE)
    file.seek(0)
    lines = iter(partial(file.readline, MAX_LINE), b"")
    definition = next(filter(DEFINITION.match, lines), b"")
    file.seek(0)
    is_script = bool(options.script or definition)
    if is_script:
        _refuse_windows_text(options.file, first, definition)
    return Input(file, path, is_script)


def _read_head(pipe: BufferedReader, name: str) -> tuple[bytes, bool]:
    """Read enough of a pipe to tell lines from a script. Also returns whether it has ended.

    If the pipe begins like a list of commands, its first burst is enough. If it begins like a script, reading goes on
    until it defines register_tasks or ends.
    """
    head, checked, like_script = bytearray(), 0, None
    deadline: float | None = None
    while len(head) < MAX_HEAD:
        timeout = None if deadline is None else deadline - time.monotonic()
        if (timeout is not None and timeout <= 0) or not is_readable(pipe.fileno(), timeout):
            if not like_script or _defines_tasks(bytes(head)):
                break
            say(f"{name} begins like a task script, so nothing runs until it ends; if it is lines, add --lines")
            deadline = None
            continue
        if not (block := pipe.read1(1 << 16)):
            return bytes(head), True
        head += block
        if like_script is None and b"\n" in block:
            end = head.rfind(b"\n")
            like_script, checked = _begins_like_script(bytes(head[checked:end])), end
            if like_script is not None:
                deadline = time.monotonic() + (_SECONDS_BEFORE_NOTE if like_script else _BURST_SECONDS)
    if len(head) >= MAX_HEAD and like_script and not _defines_tasks(bytes(head)):
        raise UsageError(
            f"{name} begins like a task script, but has no register_tasks in its first MiB; add --script or --lines"
        )
    return bytes(head), False


def _begins_like_script(text: bytes) -> bool | None:
    """The first line that is neither blank nor a comment decides. None if there is no such line yet."""
    for line in text.removeprefix(BOM_UTF8).split(b"\n"):
        if line.startswith(b"#!"):
            return True
        if (line := line.strip()) and not line.startswith(b"#"):
            return bool(DEFINITION.match(line) or _SCRIPT_OPENING.match(line[:1024]))
    return None


def _defines_tasks(text: bytes) -> bool:
    return any(map(DEFINITION.match, BytesIO(text)))


def _refuse_windows_text(name: str, first: bytes, definition: bytes) -> None:
    """Bash takes a CR or a BOM for part of a word, and would run commands that the author never wrote."""
    if first.endswith(b"\r\n") or definition.endswith(b"\r\n"):
        raise UsageError(f"{name} has Windows (CRLF) line ends, which bash cannot run; convert it with dos2unix")
    if first.startswith(BOM_UTF8):
        raise UsageError(f"{name} begins with a byte order mark (BOM), which bash cannot run; save it without one")
