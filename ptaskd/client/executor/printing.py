"""Printing what an Executor's calls print, to whatever `sys.stdout` and `sys.stderr` are at that moment."""

import codecs
import io
import sys
from collections import defaultdict
from contextlib import suppress
from contextvars import copy_context
from functools import partial

_ENCODING = codecs.lookup(sys.getfilesystemencoding()).name


class Printer:
    """A stream that is missing, closed or broken loses the output, and does no harm to the calls."""

    def __init__(self) -> None:
        new_decoder = partial(codecs.getincrementaldecoder(_ENCODING), "replace")
        self._decoders: dict[tuple[str, bytes], codecs.IncrementalDecoder] = defaultdict(new_decoder)
        """One for each stream of each worker, since a character may come in two parts."""
        self._unflushed: str | None = None
        self._context = copy_context()

    def take_context(self) -> None:
        """Print in this thread's context from now on. A Jupyter kernel tells by it which cell the text belongs to."""
        self._context = copy_context()

    def write(self, name: str, worker: bytes, data: bytes) -> None:
        """A plain file gets the very bytes. Any other stream, such as a notebook's, gets text."""
        stream = getattr(sys, name)
        with suppress(Exception):
            if name != self._unflushed:
                self.flush()
                self._unflushed = name
                stream.flush()  # what the caller has printed comes first
            if _takes_bytes(stream):
                stream.buffer.write(data)
            else:
                self._context.run(stream.write, self._decoders[name, worker].decode(data))

    def flush(self) -> None:
        name, self._unflushed = self._unflushed, None
        if name:
            with suppress(Exception):
                getattr(sys, name).flush()


def _takes_bytes(stream: object) -> bool:
    """A subclass or a wrapper may have a `write` of its own, which must not be passed by."""
    if type(stream) is not io.TextIOWrapper:
        return False
    return stream in (sys.__stdout__, sys.__stderr__) or codecs.lookup(stream.encoding).name == _ENCODING
