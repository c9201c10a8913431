"""Describing what a call raised."""

import errno
import traceback
from contextlib import suppress

from .streams import flush_streams

LONGEST_ERROR = 500
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def is_shortage(error: BaseException | None) -> bool:
    """Whether the process ran out of memory, descriptors or threads, even if a library has wrapped the error."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _SHORTAGES):
            return True
        if isinstance(error, RuntimeError) and error.args == ("can't start new thread",):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def format_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is not of this package."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def print_error(text: str) -> None:
    flush_streams()
    with suppress(OSError), open(2, "w", errors="backslashreplace", closefd=False) as stderr:
        stderr.write(text)


def summary(error: BaseException) -> str:
    """The line of a traceback that names the exception, without the source lines before it or the notes after it."""
    lines = traceback.format_exception_only(error)
    return next(line for line in lines if not line.startswith(" ")).strip()[:LONGEST_ERROR]
