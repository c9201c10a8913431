"""`--handler CMD`: split into words once, then filled with each item. No shell ever sees an item."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from functools import lru_cache

SAFE_FORM = """sh -c '... "$1"' _ {}"""
_SHELLS = {"sh", "bash", "dash", "ash", "ksh", "mksh", "zsh", "fish"}
_PLACEHOLDER = re.compile(rb"\{(|\.|/|//|/\.)\}")
_OF_GNU_PARALLEL = re.compile(r"(?<![$\])])(?<!\\\w)\{(?:[#%]|-?\d+(?:\.|/|//|/\.)?|=.*?=|##|\+[./]+|/?\.{2,3})\}")
"""It does not match the shell's `${1}`, nor a count in a regular expression, such as `[a-z]{2}` or `\\d{2}`."""
_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\."""


def _base_name(item: bytes) -> bytes:
    return os.path.basename(item.rstrip(b"/")) or item


MODIFIERS: dict[bytes, Callable[[bytes], bytes]] = {
    b"": lambda item: item,
    b".": lambda item: os.path.splitext(item)[0],
    b"/": _base_name,
    b"//": lambda item: os.path.dirname(item.rstrip(b"/") or item) or b".",
    b"/.": lambda item: os.path.splitext(_base_name(item))[0],
}


@lru_cache(maxsize=64)
def split(handler: str) -> tuple[bytes, ...]:
    """The words of a handler, with a last `{}` where it has no placeholder."""
    words = [os.fsencode(word) for word in shlex.split(handler)]
    return tuple(words if any(map(_PLACEHOLDER.search, words)) else [*words, b"{}"])


def fill(handler: str, item: bytes) -> list[bytes]:
    """The argv that handles `item`."""
    return [_fill_word(word, item) for word in split(handler)]


def _fill_word(word: bytes, item: bytes) -> bytes:
    if word == b"{}":
        return item
    if b"{" not in word:
        return word
    return _PLACEHOLDER.sub(lambda match: MODIFIERS[match[1]](item), word)


def check(handler: str) -> str:
    """Return `handler`, or raise ValueError if it needs a shell or would let an item run as code."""
    try:
        words = split(handler)
    except ValueError as error:
        raise ValueError(f"cannot be split into words ({str(error).lower()})") from None
    if "\N{NO-BREAK SPACE}".encode() in words[0]:
        raise ValueError("has a no-break space, as pasted text may; type a plain one")
    if _PLACEHOLDER.search(words[0]):
        raise ValueError("must begin with a program; lines that are commands need no handler")
    if bare := re.search(r"[|&;<>`]+|\$\(", re.sub(_QUOTED, "", handler, flags=re.DOTALL)):
        raise ValueError(f"is not run by a shell, so {bare[0]} would be plain text; write {SAFE_FORM}")
    if any(_PLACEHOLDER.search(words[position]) for position in script_positions(words)):
        raise ValueError(f"puts the line inside a shell script, where it would run as code; write {SAFE_FORM}")
    return handler


def warning(handler: str) -> str | None:
    """A warning if the handler has placeholders that GNU parallel fills and ptaskd does not."""
    if not (found := list(dict.fromkeys(_OF_GNU_PARALLEL.findall(handler)))):
        return None
    text = f"the handler passes on {' and '.join(found)} as plain text; "
    text += "the placeholders are {} {.} {/} {//} {/.}"
    if "{#}" in found or "{%}" in found:
        text += ", and a program finds its numbers in PTASKD_TASK_ID and PTASKD_WORKER"
    return text


def script_positions(words: Sequence[bytes]) -> list[int]:
    """Where the script of each `sh -c` is among `words`, also behind `env`, `sudo` or `nice`."""
    scripts = []
    for position, word in enumerate(words):
        if os.fsdecode(os.path.basename(word)) not in _SHELLS:
            continue
        rest, has_script = iter(range(position + 1, len(words))), False
        for index in rest:
            argument = words[index]
            if not argument.startswith((b"-", b"+")):
                if has_script:
                    scripts.append(index)
                break
            if argument in (b"--rcfile", b"--init-file"):
                next(rest, None)
            elif not argument.startswith(b"--"):
                has_script |= b"c" in argument
                if argument.endswith((b"o", b"O")):
                    next(rest, None)
    return scripts
