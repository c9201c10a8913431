"""Writing an item into shell text so that the shell reads exactly its bytes, or saying why that cannot be done.

An item goes in single quotes, within which no other byte has a meaning, in any locale. Its own single quotes go in
double quotes, and never after a backslash: bash 5.2 overlooks a backslash in an array within `$(...)`.
"""

import re
from collections.abc import Callable

from ptaskd.errors import UsageError
from ptaskd.model.placeholders import Meaning, Placeholder
from ptaskd.model.shell_scanner import PLAIN, Hazard, Place, Quoting

Quote = Callable[[bytes], bytes]

_is_plain = re.compile(rb"(?!=)[%b]+" % PLAIN).fullmatch  # zsh expands =name
# In Shift JIS and GBK, a last byte above 127 could form one character with a backslash that follows it.
_is_plain_in_double_quotes = re.compile(rb"[%b \x80-\xff]*(?<![\x80-\xff])" % PLAIN).fullmatch

_REFUSALS = {
    Hazard.SCRIPT: (
        "in the script of 'sh -c', where an item would run as code",
        """pass it as an argument: sh -c '... "$1"' _ {}""",
    ),
    Hazard.HERE_DOCUMENT: (
        "in a here-document, where an item cannot be quoted",
        "begin the template with item={}; and write $item there, or use <<< {}",
    ),
    Hazard.BACKTICKS: ("in backticks, where an item cannot be quoted", "write $(... {})"),
    Hazard.ESCAPE_QUOTES: ("in $'...', which would change an item", "close the quotes before it: $'...'{}"),
    Hazard.TRANSLATION: ('in $"...", which would translate an item', 'leave out the $: "{}"'),
    Hazard.PARAMETER: (
        "in ${...}, where an item cannot be quoted",
        'begin the template with item={}; and write "$item" there',
    ),
    Hazard.ARITHMETIC: ("in arithmetic, where an item would run as code", "compute with a program: $(expr {} + 1)"),
    Hazard.SUBSCRIPT: (
        "in an array's subscript, where an item would run as code",
        "use an associative array: declare -A array; key={}; array[$key]=...",
    ),
    Hazard.RANGE: ("in a range of braces, where an item cannot be quoted", "count with a program: $(seq 1 {})"),
    Hazard.COMMENT: ("in a comment, which a newline in an item would end", "remove it, or write {{}} for the text {}"),
    Hazard.DESCRIPTOR: ("after >& or <&, where an item would run as code", "write > {} 2>&1"),
    Hazard.BACKSLASH: (
        "after a backslash, which would undo an item's quotes",
        r"write \\{} for a backslash and the item, or {{}} for the text {}",
    ),
    Hazard.DOLLAR: ("after a $, where an item would be expanded", r"write \${} for a dollar sign and the item"),
}


def check(placeholder: Placeholder, hazard: Hazard | None, quoting: Quoting = Quoting.UNKNOWN) -> None:
    """Raise UsageError if `placeholder` cannot be filled where it is. Numbers need no quotes, and fit more places."""
    if hazard is None:
        return
    if not placeholder.is_item and hazard not in (Hazard.BACKSLASH, Hazard.DOLLAR):
        if placeholder.meaning is Meaning.INPUT_NUMBER or quoting is not Quoting.UNKNOWN or hazard is Hazard.COMMENT:
            return
        raise UsageError("the template has {%} where the shell may not expand a variable; write $PTASKD_WORKER there")
    where, remedy = _REFUSALS[hazard]
    raise UsageError(f"the template has {placeholder.text} {where}; {remedy.replace('{}', placeholder.text)}")


def quote_for(place: Place) -> Quote:
    """The function that quotes an item for `place`."""
    if place.quoting is Quoting.SINGLE:
        return _within_single_quotes
    if place.quoting is Quoting.DOUBLE:
        return _within_double_quotes if place.takes_plain_text else _between_double_quotes
    return quote if place.takes_plain_text else _quote_always


def worker_variable(place: Place, following: bytes) -> bytes:
    """What stands for `{%}` at `place`, before the text `following`."""
    if place.quoting is Quoting.SINGLE:
        return b"'\"$PTASKD_WORKER\"'"
    return b"${PTASKD_WORKER}" if re.match(rb"[\w\0\\]", following) else b"$PTASKD_WORKER"


def quote(item: bytes) -> bytes:
    """`item` as one argument."""
    return item if _is_plain(item) else _quote_always(item)


def _quote_always(item: bytes) -> bytes:
    return b"'%b'" % _within_single_quotes(item)


def _within_single_quotes(item: bytes) -> bytes:
    return item.replace(b"'", b"'\"'\"'")


def _within_double_quotes(item: bytes) -> bytes:
    return item if _is_plain_in_double_quotes(item) else _between_double_quotes(item)


def _between_double_quotes(item: bytes) -> bytes:
    return b'"%b"' % _quote_always(item)
