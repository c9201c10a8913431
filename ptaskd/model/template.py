"""The template of `ptaskd map`: checked and parsed once, then filled with each input to give a task's command.

An item is data. In an argv no shell sees it. In shell text it is quoted for the place that it fills, and a
placeholder in a place that no quoting makes safe is refused before any input is read.
"""

import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ptaskd.errors import UsageError
from ptaskd.model import shell_quoting
from ptaskd.model.escaping import printable
from ptaskd.model.handler import MODIFIERS, script_positions
from ptaskd.model.placeholders import Meaning, Placeholder, PlaceholderParser
from ptaskd.model.shell_quoting import Quote
from ptaskd.model.shell_scanner import MARK, PLAIN, Hazard, Place, Role, Scan, Unreadable, Word, scan
from ptaskd.model.task import MAX_ID, Kind

POINTER_SIZE = 8
"""What the kernel counts for each argument and variable, besides its bytes."""
_EVERY_ITEM = Placeholder("{}", Meaning.EVERY_ITEM)
_SHELL_OPERATOR = re.compile(rb"\|[|&]?|&&?|;|[012&]?>>?(?:/dev/null)?|<|<<<|[12]?>&[12]")
_ACTIONS_OF_FIND = {b"-exec", b"-execdir", b"-ok", b"-okdir"}
_REPEATABLE = (Role.COMMAND, Role.ARGUMENT, Role.ELEMENT, Role.LOOP_ITEM)

_Parts = list[bytes | Placeholder]


class MapInput(NamedTuple):
    number: int
    """From 1."""
    values: tuple[bytes, ...]
    """One item for each source or column."""


_Filler = Callable[[MapInput, bytes], bytes]
"""Gives one placeholder's text, from an input and from the one of its items that `{}` stands for."""


class _Piece:
    """A stretch of the command. If it is one word that holds an item, it is repeated for each item."""

    def __init__(self, parts: Sequence[bytes | tuple[Placeholder, _Filler]], can_repeat: bool = True) -> None:
        self.parts = parts
        self.can_repeat = can_repeat
        self.placeholders = [part[0] for part in parts if isinstance(part, tuple)]
        self.has_item = any(placeholder.is_item for placeholder in self.placeholders)
        self.has_every_item = any(placeholder.meaning is Meaning.EVERY_ITEM for placeholder in self.placeholders)
        self._fillers = [part[1] for part in parts if isinstance(part, tuple)]
        self._format = b"".join(b"%b" if isinstance(part, tuple) else part.replace(b"%", b"%%") for part in parts)
        self._is_only_item = self._format == b"%b" and self._fillers == [_unchanged_item]

    def fill(self, input: MapInput, item: bytes = b"") -> bytes:
        return self._format % tuple([filler(input, item) for filler in self._fillers])

    def repeat(self, inputs: Sequence[MapInput]) -> list[bytes]:
        if self._is_only_item:
            return [item for input in inputs for item in input.values]
        if self.has_every_item:
            return [self.fill(input, item) for input in inputs for item in input.values]
        return [self.fill(input) for input in (inputs if self.has_item else inputs[:1])]

    def refuse_to_repeat(self) -> UsageError:
        text = next(placeholder.text for placeholder in self.placeholders if placeholder.is_item)
        return UsageError(
            f"the template has {text} where the shell takes one word, as after > or =, but it stands for several "
            "items; write {1} for the item of one source, or {#} for a number, or loop: for item in {}; do ...; done"
        )


class Template:
    """Raises UsageError for a template that is wrong or unsafe.

    `names` has an entry for each item of an input, None for an unnamed one, and is itself None if their number varies.
    `functions` are the exported bash functions. `appends_items` is false where inputs have no items, as for --pipe.
    `is_grouped` says that `fill` may get several inputs.
    """

    def __init__(
        self,
        words: Sequence[bytes],
        names: Sequence[str | None] | None,
        functions: Collection[bytes] = (),
        appends_items: bool = True,
        is_grouped: bool = False,
    ) -> None:
        _check_words(words, needs_command=is_grouped or not appends_items)
        parser = PlaceholderParser(names if appends_items else None)
        parsed = [parser.parse(word) for word in words]
        placeholders = [placeholder for parts in parsed for placeholder in _placeholders_in(parts)]
        if not appends_items and (text := next((each.text for each in placeholders if each.is_item), None)):
            raise UsageError(f"the template has {text}, but --pipe gives blocks on stdin; write {{{text}}} for text")

        self.notes = parser.notes(words, appends_items and not placeholders)
        """What the user should be told, though it is no error."""
        self.kind, self._pieces = _compile(parsed, functions, appends=appends_items and not placeholders)
        self.functions_called = _command_names(parsed).intersection(functions) if functions else set()
        self._separator = b"\0" if self.kind is Kind.ARGV else b" "
        self._whole = _Piece([part for piece in self._pieces for part in piece.parts])
        self._width = max((each.column + 1 for each in placeholders if each.meaning is Meaning.ONE_ITEM), default=0)
        self._repeated = [piece for piece in self._pieces if piece.has_item]
        for piece in self._repeated:
            if not piece.can_repeat and (is_grouped or (piece.has_every_item and len(names or ()) > 1)):
                raise piece.refuse_to_repeat()

        fixed = b"".join(piece.fill(MapInput(MAX_ID, ())) for piece in self._pieces if not piece.has_item)
        self.base_size = len(fixed) + (fixed.count(self._separator) + 1) * POINTER_SIZE
        """The size of a command without its inputs, counted as by `size`."""

    def fill(self, inputs: Sequence[MapInput]) -> bytes:
        """The command for `inputs`, as it is stored. Raises UsageError for an input that `check` refuses."""
        for input in inputs:
            self.check(input)
        if len(inputs) == 1 and len(inputs[0].values) == 1:
            return self._whole.fill(inputs[0], inputs[0].values[0])
        filled = []
        for piece in self._pieces:
            words = piece.repeat(inputs)
            if len(words) > 1 and not piece.can_repeat:
                raise piece.refuse_to_repeat()
            filled.append(self._separator.join(words))
        return b"".join(filled)

    def check(self, input: MapInput) -> None:
        """Raise UsageError if `input` lacks a column or has a NUL."""
        if len(input.values) < self._width:
            raise UsageError(f"input {input.number} has no column {self._width}, which the template uses; add it")
        for item in input.values:
            if 0 in item:
                raise UsageError(f"input {input.number} has a NUL byte; if NULs end the items, use -0")

    def size(self, input: MapInput) -> int:
        """The bytes that `input` adds to a command, with the pointer that the kernel counts for each word."""
        if len(input.values) < self._width:
            return 0  # it is in no command, since `fill` refuses it
        size = 0
        for piece in self._repeated:
            for word in piece.repeat((input,)):
                size += len(word) + 1 + POINTER_SIZE
        return size


def _check_words(words: Sequence[bytes], needs_command: bool) -> None:
    if not words:
        if needs_command:
            raise UsageError("--pipe, -X and --max-args need a template; give one, such as 'wc -l'")
        return
    if not words[0].strip():
        raise UsageError("the template's command is empty; give one, such as 'echo {}'")
    if any(MARK in word for word in words):
        raise UsageError("the template has a NUL byte, which no program can take; remove it")
    if len(words) == 1:
        return
    cause = "a template of several words is not read by a shell"
    for position, word in enumerate(words):
        if _SHELL_OPERATOR.fullmatch(word) and (word != b";" or _ACTIONS_OF_FIND.isdisjoint(words[:position])):
            raise UsageError(
                f"{cause}, so {word.decode()} would be an argument; write it as one word: "
                f"{_as_one_word(words, keeps_operators=True)}, or if it is an argument: {_as_one_word(words)}"
            )
    if re.match(rb"[A-Za-z_]\w*=", words[0]):
        raise UsageError(f"{cause}, so it cannot set a variable; put env before it, or write {_as_one_word(words)}")
    if re.fullmatch(rb"[^/{ ]+ [^/]*", words[0]):
        remedy = "write " + printable(shlex.quote(f"{os.fsdecode(words[0])} {_as_typed(words[1:])}"))
        if words[1].startswith(b"-"):
            remedy = f"put map's own options before the template, or {remedy}"
        raise UsageError(f"{cause}, so its first word would be one program's name; {remedy}")


def _as_one_word(words: Sequence[bytes], keeps_operators: bool = False) -> str:
    """What a user types to give `words` as shell text."""
    return printable(shlex.quote(_as_typed(words, keeps_operators)))


def _as_typed(words: Sequence[bytes], keeps_operators: bool = False) -> str:
    shown = []
    for word in words:
        text = os.fsdecode(word)
        if re.fullmatch(rb"(?:[%b{}]|\{#)+" % PLAIN, word) or (keeps_operators and _SHELL_OPERATOR.fullmatch(word)):
            shown.append(text)
        else:
            shown.append('"' + re.sub(r'[$`"\\]', r"\\\g<0>", text) + '"')
    return " ".join(shown)


def _compile(words: list[_Parts], functions: Collection[bytes], appends: bool) -> tuple[Kind, list[_Piece]]:
    if not words:
        return Kind.SHELL, [_Piece([(_EVERY_ITEM, _filler(_EVERY_ITEM))])]
    if len(words) == 1:
        return Kind.SHELL, _compile_shell_text(_with_items_appended(words[0]) if appends else words[0])
    if appends:
        words = [*words, [_EVERY_ITEM]]
    if _marked(words[0]) in functions:
        return Kind.SHELL, _compile_shell_text(_as_shell_text(words))
    if any(each.meaning is Meaning.WORKER_NUMBER for parts in words for each in _placeholders_in(parts)):
        # Only a shell can expand the variable. With exec, the first word is still a program and never a builtin.
        return Kind.SHELL, _compile_shell_text(_as_shell_text([[b"exec"], *words]))
    return Kind.ARGV, _compile_argv(words)


def _compile_argv(words: list[_Parts]) -> list[_Piece]:
    for position in script_positions([_marked(parts) for parts in words]):
        for placeholder in _placeholders_in(words[position]):
            shell_quoting.check(placeholder, Hazard.SCRIPT)
    pieces = []
    for parts in words:
        pieces.append(_Piece([part if isinstance(part, bytes) else (part, _filler(part)) for part in parts]))
        pieces.append(_Piece([b"\0"]))
    return pieces[:-1]


def _as_shell_text(words: list[_Parts]) -> _Parts:
    text: _Parts = []
    for parts in words:
        text += [shell_quoting.quote(part) if isinstance(part, bytes) else part for part in parts or [b""]]
        text.append(b" ")
    return text[:-1]


def _with_items_appended(parts: _Parts) -> _Parts:
    command = _marked(parts).strip(b"\n")
    found = _scan(command + b" " + MARK)
    position = len(command) + 1
    if not found.is_simple_command or found.places[position].word != Word(position, position + 1, Role.ARGUMENT):
        raise UsageError(
            "the template is more than a simple command, so it is unclear where the items go; "
            "put {} there, as in 'sort {} | uniq'"
        )
    return [command + b" ", _EVERY_ITEM]


def _compile_shell_text(parts: _Parts) -> list[_Piece]:
    text = _marked(parts)
    if MARK not in text:
        return [_Piece([text])]
    places = _scan(text).places
    placeholders = dict(zip(places, _placeholders_in(parts), strict=True))
    for position, place in places.items():
        shell_quoting.check(placeholders[position], place.hazard, place.quoting)

    def piece(start: int, end: int, can_repeat: bool = True) -> _Piece:
        filled: list[bytes | tuple[Placeholder, _Filler]] = []
        while (mark := text.find(MARK, start, end)) >= 0:
            filled += [text[start:mark], _shell_part(placeholders[mark], places[mark], text[mark + 1 : mark + 2])]
            start = mark + 1
        return _Piece([*filled, text[start:end]], can_repeat)

    # A word inside another that holds an item, as in "{}: $(wc -l {})", is repeated with the outer one.
    words = [place.word for position, place in places.items() if place.word and placeholders[position].is_item]
    pieces, end = [], 0
    for word in sorted(words, key=lambda word: word.start):
        if word.start >= end:
            pieces += [piece(end, word.start), piece(word.start, word.end, word.role in _REPEATABLE)]
            end = word.end
    return [*pieces, piece(end, len(text))]


def _shell_part(placeholder: Placeholder, place: Place, following: bytes) -> bytes | tuple[Placeholder, _Filler]:
    if placeholder.meaning is Meaning.WORKER_NUMBER:
        return shell_quoting.worker_variable(place, following)
    if placeholder.meaning is Meaning.INPUT_NUMBER and place.hazard:
        return placeholder, _filler(placeholder)
    return placeholder, _filler(placeholder, shell_quoting.quote_for(place))


def _filler(placeholder: Placeholder, quote: Quote = bytes) -> _Filler:
    modify, column = MODIFIERS[placeholder.modifier], placeholder.column
    if placeholder.meaning is Meaning.INPUT_NUMBER:
        return lambda input, _: quote(b"%d" % input.number)
    if placeholder.meaning is Meaning.ONE_ITEM:
        return lambda input, _: quote(modify(input.values[column]))
    if quote is bytes and not placeholder.modifier:
        return _unchanged_item
    return lambda _, item: quote(modify(item))


def _unchanged_item(_input: MapInput, item: bytes) -> bytes:
    """The usual filler under -X, which `_Piece` can skip for each of many items."""
    return item


def _command_names(words: list[_Parts]) -> set[bytes]:
    if len(words) == 1:
        with suppress(Unreadable):  # text with no placeholder may be anything
            return scan(_marked(words[0])).command_names
    return {_marked(parts) for parts in words[:1]}


def _scan(text: bytes) -> Scan:
    try:
        return scan(text)
    except Unreadable as error:
        raise UsageError(f"the template has {error}") from None


def _marked(parts: _Parts) -> bytes:
    return b"".join(part if isinstance(part, bytes) else MARK for part in parts)


def _placeholders_in(parts: _Parts) -> Iterator[Placeholder]:
    return (part for part in parts if isinstance(part, Placeholder))
