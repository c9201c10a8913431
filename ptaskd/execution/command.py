"""From a task's command to the program and arguments that run it.

A shell line that is only an ordinary program and plain words runs without the shell. That nearly
doubles throughput, and the program cannot tell: it gets the environment that bash would have given it.
"""

import os
import re
import shutil
from collections.abc import Iterable, Mapping

Variables = Mapping[bytes, bytes]

_LONGEST_ARGUMENT = 100_000  # the kernel's limit for one argument is 128 KiB
_PLAIN = re.compile(rb"[ \t]*[\w./+,:@-]+(?:[ \t]+[\w./+,:@=%-]+)*[ \t]*")
_BASH_WORDS = frozenset(
    b""". : alias bg bind break builtin caller case cd command compgen complete compopt continue coproc declare
    dirs disown do done echo elif else enable esac eval exec exit export false fc fg fi for function getopts
    hash help history if in jobs kill let local logout mapfile popd printf pushd pwd read readarray readonly
    return select set shift shopt source suspend test then time times trap true type typeset ulimit umask
    unalias unset until wait while""".split()
)
_CHANGES_BASH = re.compile(
    rb"BASH.*|SHELLOPTS|POSIXLY_CORRECT|POSIX_PEDANTIC|EXECIGNORE|IFS|OPTIND|OPTERR|PS4|E?UID|PPID"
    rb"|S?RANDOM|SECONDS|LINENO|EPOCH.*|HISTCMD|GROUPS|DIRSTACK|FUNCNAME|COMP_WORDBREAKS"
)
_DROPPED_BY_BASH = (b"PS1", b"PS2", b"_")


def default_shell() -> str:
    return shutil.which("bash") or shutil.which("bash", path=os.defpath) or "/bin/sh"


def shell_argv(shell: bytes, line: bytes) -> list[bytes]:
    """A line too long for one argument goes in pieces, which the shell joins and then forgets."""
    if len(line) <= _LONGEST_ARGUMENT:
        return [shell, b"-c", b" " + line if line.startswith((b"-", b"+")) else line]
    pieces = [line[start : start + _LONGEST_ARGUMENT] for start in range(0, len(line), _LONGEST_ARGUMENT)]
    joined = b"".join(b"${%d}" % number for number in range(1, len(pieces) + 1))
    return [shell, b"-c", b'eval "set --; %s"' % joined, shell, *pieces]


def plain_words(line: bytes) -> list[bytes] | None:
    """The words of a line that bash would only split and execute."""
    if len(line) > _LONGEST_ARGUMENT or not _PLAIN.fullmatch(line):
        return None
    words = line.split()
    return None if words[0] in _BASH_WORDS else words


def variables_after_bash(variables: Variables, cwd: bytes) -> dict[bytes, bytes] | None:
    """The variables that `bash -c PROGRAM` passes on, except `_`. None if they would make bash behave differently."""
    level = variables.get(b"SHLVL", b"0")
    starts_rc_file = level == b"0" and (b"SSH_CLIENT" in variables or b"SSH2_CLIENT" in variables)
    reads_path_its_own_way = not variables.get(b"PATH") or b":~" in b":" + variables[b"PATH"]
    if starts_rc_file or reads_path_its_own_way or not re.fullmatch(rb"0|[1-9]\d?", level):
        return None
    if any(_CHANGES_BASH.fullmatch(name) for name in variables):
        return None
    left = {name: value for name, value in variables.items() if name not in _DROPPED_BY_BASH}
    if not os.path.isdir(os.path.join(cwd, left.get(b"OLDPWD") or b"/dev/null")):
        left.pop(b"OLDPWD", None)
    return left | {b"SHLVL": level}


def find_program(name: bytes, path: Iterable[bytes], cwd: bytes) -> bytes | None:
    """The file that `name` stands for, searched as a shell in `cwd` would."""
    if b"/" in name:
        return name
    for directory in path:
        candidate = (directory or b".").removesuffix(b"/") + b"/" + name
        found = candidate if directory.startswith(b"/") else os.path.join(cwd, candidate)
        if os.access(found, os.X_OK) and os.path.isfile(found):
            return candidate
    return None
