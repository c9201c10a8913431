"""A task that calls a Python function for `ptaskd.Executor`, and the form in which it is stored.

Such a task has the kind `data` and the option `function`, which all tasks of one executor share:

    {"python": the interpreter's path, "version": "3.11", "setup": a digest, "max_calls": a number or None}

Its command is a label for people, a NUL, and the call. A *payload* is bytes that are named by their digest: a setup,
a function, or large arguments. Nothing here unpickles.
"""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

INLINE_LIMIT = 8 << 10
"""Arguments of up to this many bytes are part of the command, and such a result is part of the outcome."""
MAX_PAYLOAD = 16 << 30
"""The most bytes that a function, the arguments of a task, or its result may take when pickled."""
DIGEST_LENGTH = 32
"""A digest is this many hexadecimal digits."""

_INLINE, _IN_PAYLOAD = b"=", b"@"

Buffer = Any
"""Bytes, or any other contiguous object that `memoryview` takes."""


class Call(NamedTuple):
    function: str
    """The digest of a payload."""
    arguments: bytes | str
    """The bytes themselves, or the digest of a payload if they are more than INLINE_LIMIT."""


def digest_of(buffers: Iterable[Buffer]) -> str:
    from hashlib import sha256

    digest = sha256()
    for buffer in buffers:
        digest.update(buffer)
    return digest.hexdigest()[:DIGEST_LENGTH]


def encode_command(label: str, call: Call) -> bytes:
    function, arguments = call
    text = label.replace("\0", "\\x00").encode(errors="backslashreplace")
    if isinstance(arguments, str):
        return b"%b\0%b%b%b" % (text, function.encode(), _IN_PAYLOAD, arguments.encode())
    return b"%b\0%b%b%b" % (text, function.encode(), _INLINE, arguments)


def decode_call(command: bytes) -> Call:
    start = command.index(0) + 1
    end = start + DIGEST_LENGTH
    arguments = command[end + 1 :]
    return Call(command[start:end].decode(), arguments if command[end : end + 1] == _INLINE else arguments.decode())


def decode_label(command: bytes) -> str:
    return os.fsdecode(command.partition(b"\0")[0])
