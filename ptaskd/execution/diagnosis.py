"""Why a program that exists cannot run. The kernel reports a missing interpreter as a missing program."""

import errno
import os
import re
import struct
from codecs import BOM_UTF8
from collections.abc import Sequence
from itertools import dropwhile

from ptaskd.execution.command import find_program

_ELF = b"\x7fELF"
_PT_INTERP = 3
_HEAD = 4096  # linkers put the loader's name right after the headers
_MOST_INTERPRETERS = 5  # the kernel follows no longer chain of scripts
_SHEBANG = re.compile(rb"#![ \t]*([^ \t\n\0]+)[ \t]*(?P<argument>[^\n\0]*?)[ \t]*(?:\n|\Z)")
_NAME_FOR_ENV = re.compile(rb"-S\s*(?P<split>\w[\w.+-]*)(?:\s.*)?|(?P<whole>[^-=][^=]*)")


def explain_program(name: bytes, path: Sequence[bytes], cwd: bytes, depth: int = 0) -> str | None:
    """What is sure to keep the program `name` from running, with the remedy."""
    head, shown = _read_head(name, path, cwd), os.fsdecode(name)
    if head.startswith(BOM_UTF8 + b"#!"):
        return f"{shown} has a byte order mark (BOM) before its #! line; save it as UTF-8 without one"
    if (loader := _loader(head)) and not os.path.exists(os.path.join(cwd, loader)):
        return f"{shown} needs the loader {os.fsdecode(loader)}, which is missing; use a build for this system"
    if depth == _MOST_INTERPRETERS or not (shebang := _SHEBANG.match(head)):
        return None
    interpreter, argument = shebang.groups()
    names = [os.path.join(cwd, interpreter)]
    if os.path.basename(interpreter) == b"env" and (given := _NAME_FOR_ENV.fullmatch(argument)):
        names.append(given["split"] or given["whole"])
    for each in names:
        if each.endswith(b"\r"):
            return _carriage_return(name)
        if problem := _problem_with_interpreter(each, path, cwd):
            return f"the #! line of {shown} names {os.fsdecode(each)}, which {problem}"
        if cause := explain_program(each, path, cwd, depth + 1):
            return cause
    return None


def explain_exec_error(error: OSError, program: bytes, path: Sequence[bytes], cwd: bytes) -> str | None:
    """The cause behind an error from executing `program`, where the error's own words would mislead."""
    if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ENOEXEC):
        return None
    if error.errno == errno.ENOEXEC and _read_head(program, path, cwd).startswith(_ELF):
        return "it is damaged, or was built for another kind of processor; use a build for this system"
    return explain_program(program, path, cwd)


def explain_failure(words: Sequence[bytes], path: Sequence[bytes], cwd: bytes) -> str | None:
    """The cause, if a command failed because `env`, a shell or an interpreter could not run its program."""
    name = words[0]
    if os.path.basename(name) == b"env":
        name = next(dropwhile(lambda word: b"=" in word and not word.startswith(b"PATH="), words[1:]), name)
    if cause := explain_program(name, path, cwd):
        return cause
    shebang = _SHEBANG.match(_read_head(name, path, cwd))
    return _carriage_return(name) if shebang and shebang["argument"].endswith(b"\r") else None


def _carriage_return(name: bytes) -> str:
    return f"the #! line of {os.fsdecode(name)} ends in a carriage return (CR); save it with Unix line ends"


def _problem_with_interpreter(name: bytes, path: Sequence[bytes], cwd: bytes) -> str | None:
    if (found := find_program(name, path, cwd)) is None:
        remedy = "write 'env -S' to pass options" if b" " in name else "install it, or change the line"
        return f"is not on the PATH; {remedy}"
    if not os.path.exists(file := os.path.join(cwd, found)):
        return "is missing; install it, or change the line"
    if not os.path.isfile(file) or not os.access(file, os.X_OK):
        return "is not executable; run 'chmod +x' on it, or change the line"
    return None


def _read_head(name: bytes, path: Sequence[bytes], cwd: bytes) -> bytes:
    """Empty for anything but a regular file that can be read."""
    found = find_program(name, path, cwd)
    if found is None or not os.path.isfile(program := os.path.join(cwd, found)):
        return b""
    try:
        with open(program, "rb", buffering=0) as file:
            return file.read(_HEAD)
    except OSError:
        return b""


def _loader(head: bytes) -> bytes | None:
    """The dynamic loader that an ELF file asks for."""
    if not head.startswith(_ELF):
        return None
    try:
        word_size, byte_order = struct.unpack_from("BB", head, len(_ELF))
        order = "<" if byte_order == 1 else ">"
        file_header, segment = ("28xI10xHH", "II8xI") if word_size == 1 else ("32xQ14xHH", "I4xQ16xQ")
        table, entry_size, entries = struct.unpack_from(order + file_header, head)
        for index in range(entries):
            kind, offset, size = struct.unpack_from(order + segment, head, table + index * entry_size)
            if kind == _PT_INTERP and offset + size <= len(head):
                return head[offset : offset + size].partition(b"\0")[0]
    except (struct.error, OverflowError):
        pass
    return None
