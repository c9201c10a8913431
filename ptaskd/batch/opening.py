"""Opening a batch's FILE, and deciding, without running any of it, whether it is a task script."""

import re
import shutil
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from io import BufferedReader
from typing import NamedTuple, cast

from ptaskd.batch.wishes import Wishes
from ptaskd.errors import UsageError
from ptaskd.task import MAX_LINE

_BOM = b"\xef\xbb\xbf"
_DEFINITION = re.compile(rb"(%s)?[ \t]*(function[ \t]+register_tasks(\s|[({]|$)|register_tasks[ \t]*\([ \t]*\))" % _BOM)


class Input(NamedTuple):
    """`path` is None where `file` is a copy of what came through a pipe."""

    file: BufferedReader
    path: str | None
    is_script: bool


def open_input(wishes: Wishes, cleanup: ExitStack) -> Input:
    takes_data = wishes.null or "handler" in wishes.flags or "call" in wishes.flags
    if wishes.script and takes_data:
        raise UsageError("--handler, --call and -0 are for lines; leave them out for a task script")
    path = None if wishes.file == "-" else wishes.file
    try:
        file = cleanup.enter_context(open(path or sys.stdin.fileno(), "rb", closefd=bool(path)))  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot read {wishes.file}: {error.strerror}; name a file, or - for stdin") from None
    if wishes.script is False or (wishes.script is None and (takes_data or not path)):
        return Input(file, path, False)
    if not path or not file.seekable():
        copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        file, path = cast(BufferedReader, copy), None
    first = file.readline(MAX_LINE)
    file.seek(0)
    definition = next(filter(_DEFINITION.match, iter(partial(file.readline, MAX_LINE), b"")), b"")
    file.seek(0)
    if is_script := bool(wishes.script or definition):
        _refuse_windows_text(wishes.file, first, definition)
    return Input(file, path, is_script)


def _refuse_windows_text(name: str, first: bytes, definition: bytes) -> None:
    """Bash takes both for parts of words, and would run commands that the author never wrote."""
    if first.endswith(b"\r\n") or definition.endswith(b"\r\n"):
        raise UsageError(f"{name} has Windows (CRLF) line ends, which bash cannot run; convert it with dos2unix")
    if first.startswith(_BOM):
        raise UsageError(f"{name} begins with a byte order mark (BOM), which bash cannot run; save it without one")
