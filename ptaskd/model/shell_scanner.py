"""Reads shell text as bash does, to learn how each place in it is quoted.

A place is marked by a NUL, which no shell text has. The scanner runs nothing and checks no grammar. It follows only
what decides how a byte is read: quotes, substitutions, operators and reserved words. Where it cannot be sure that bash
reads the text in the same way, it raises Unreadable and does not guess.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto

from ptaskd.model.handler import script_positions

MARK = b"\0"
MAX_NESTING = 50
PLAIN = rb"\w./+,:@=%\-"
"""The characters that mean nothing to the shell in an argument, as the inside of a regular expression's set."""

_BLANKS = re.compile(rb"(?:[ \t]|\\\n)*")
_COMMENT = re.compile(rb"#[^\n]*")
_OPERATOR = re.compile(rb";;&|;;|;&|&&|\|\||\|&|[;&|()\n]|[<>](?!\()")
_REDIRECTION = re.compile(rb"(?:\d+|\{\w+\})?(<<<|<<-?|<>|>>|>\||[<>]&|[<>](?!\())|&>>?")
_END_OF_WORD = re.compile(rb"[ \t\n;&|()]|[<>](?!\()|\Z")
_PLAIN_WORD = re.compile(rb"[%b\0]+(?=[ \t\n;&|)]|\Z)" % PLAIN)
_ASSIGNMENT = re.compile(rb"[A-Za-z_]\w*(?:\[.*\])?\+?=", re.DOTALL)
_ARRAY_NAME = re.compile(rb"[A-Za-z_]\w*\[")
_ARRAY_NAME_IN_ARGUMENT = re.compile(rb"\{?[A-Za-z_]\w*\[(?=\S*\](?:\+?=|\}[<>]))")  # declare a[1]=x, {a[1]}>file
_EXTENDED_GLOB = re.compile(rb"[?*+@!]\(")
_PARAMETER = re.compile(rb"\$(?:[A-Za-z_]\w*|\$)?")
_SINGLE_QUOTED = re.compile(rb"'[^']*'")
_ESCAPE_QUOTED = re.compile(rb"\$'(?:[^'\\]|\\.)*'", re.DOTALL)
_BACKTICKS = re.compile(rb"`(?:[^`\\]|\\.)*`", re.DOTALL)
_DELIMITER = re.compile(rb"""(?:[\w.+!\0-]|\\\w|'[\w .+!\0-]*'|"[\w .+!\0-]*")+""")
_LINE = re.compile(rb"([^\n]*)\n?")


class Unreadable(Exception):
    """The text is not closed, or shells differ on it. The message completes "the template has ..."."""


class Quoting(Enum):
    BARE = auto()
    DOUBLE = auto()
    SINGLE = auto()
    UNKNOWN = auto()


class Hazard(Enum):
    """A construct in which no quoting keeps arbitrary bytes as they are."""

    SCRIPT = auto()
    HERE_DOCUMENT = auto()
    BACKTICKS = auto()
    ESCAPE_QUOTES = auto()
    TRANSLATION = auto()
    PARAMETER = auto()
    ARITHMETIC = auto()
    SUBSCRIPT = auto()
    RANGE = auto()
    COMMENT = auto()
    DESCRIPTOR = auto()
    BACKSLASH = auto()
    DOLLAR = auto()


class Role(Enum):
    """What a word is to the shell."""

    COMMAND = auto()
    ASSIGNMENT = auto()
    ARGUMENT = auto()
    TARGET = auto()  # of a redirection
    ELEMENT = auto()  # of an array
    FUNCTION_NAME = auto()
    TEST = auto()  # inside [[ ]]
    CASE_SUBJECT = auto()
    CASE_IN = auto()
    FIRST_PATTERN = auto()
    PATTERN = auto()
    LOOP_VARIABLE = auto()
    LOOP_IN = auto()
    LOOP_ITEM = auto()


_AFTER_RESERVED_WORD = dict.fromkeys(b"! { } if then elif else fi while until do done esac".split(), Role.COMMAND) | {
    b"[[": Role.TEST,
    b"case": Role.CASE_SUBJECT,
    b"for": Role.LOOP_VARIABLE,
    b"select": Role.LOOP_VARIABLE,
    b"function": Role.FUNCTION_NAME,
}
_AFTER_ROLE = {
    Role.FUNCTION_NAME: Role.COMMAND,
    Role.CASE_SUBJECT: Role.CASE_IN,
    Role.CASE_IN: Role.FIRST_PATTERN,
    Role.FIRST_PATTERN: Role.PATTERN,
    Role.LOOP_VARIABLE: Role.LOOP_IN,
    Role.LOOP_IN: Role.LOOP_ITEM,
}
_ENDING_WORDS = {(Role.TEST, b"]]"), (Role.FIRST_PATTERN, b"esac"), (Role.LOOP_IN, b"do")}


@dataclass
class Word:
    start: int
    end: int
    role: Role


@dataclass
class Place:
    """How the shell reads the bytes at one mark."""

    quoting: Quoting = Quoting.UNKNOWN
    hazard: Hazard | None = None
    word: Word | None = None
    """The innermost word that holds it."""
    takes_plain_text: bool = False
    """Whether PLAIN characters can stand here as they are, without becoming a keyword or joining a neighbour."""


@dataclass
class Scan:
    places: dict[int, Place]
    """By the position of their marks, in order."""
    is_simple_command: bool
    command_names: set[bytes]


@dataclass
class _CommandList:
    """The state within the whole text, or within one `$(...)`."""

    next_role: Role = Role.COMMAND
    words: list[Word] = field(default_factory=list)
    open_subshells: int = 0
    here_documents: list[tuple[bytes, bool]] = field(default_factory=list)
    """The delimiter of each one that begins on the next line, and whether tabs may precede it."""
    is_simple: bool = True


def scan(text: bytes) -> Scan:
    """Raises Unreadable."""
    scanner = _Scanner(text)
    commands = scanner.read_commands(is_nested=False)
    return Scan(scanner.places, commands.is_simple, scanner.command_names)


class _Scanner:
    """Each `_read` method starts at the first byte of its construct, and stops after the last."""

    def __init__(self, text: bytes) -> None:
        self.places = {match.start(): Place() for match in re.finditer(MARK, text)}
        self.command_names: set[bytes] = set()
        self._text = text
        self._at = 0
        self._depth = 0

    def read_commands(self, is_nested: bool) -> _CommandList:
        commands = _CommandList()
        while self._skip_blanks():
            if self._sees(b"#"):
                if commands.next_role is Role.TEST:
                    raise Unreadable("a # inside [[ ]] that may begin a comment; quote it")
                self._read_comment()
            elif self._sees(b"((") and commands.next_role in (Role.COMMAND, Role.LOOP_VARIABLE):
                start = self._at
                self._read_arithmetic()
                if is_nested and b"<<" in self._text[start : self._at]:
                    raise Unreadable("(( with << within $(...), which bash before 5.2 misreads; write $(( ))")
                commands.next_role, commands.is_simple = Role.COMMAND, False
            elif commands.next_role is not Role.TEST and (redirection := self._take(_REDIRECTION)):
                self._read_target(redirection[1], commands)
            elif operator := self._take(_OPERATOR):
                self._end_command(commands)
                if self._follow_operator(operator[0], commands):
                    continue
                if not is_nested:
                    raise Unreadable("a ) that closes nothing; quote it or remove it")
                if commands.here_documents:
                    raise Unreadable("a here-document that begins outside its $(...); move it inside")
                return commands
            else:
                self._follow_word(self._read_word(commands.next_role), commands)
        if is_nested:
            raise Unreadable("a ( that is never closed; add the )")
        self._end_command(commands)
        return commands

    def _follow_operator(self, operator: bytes, commands: _CommandList) -> bool:
        """Returns False for the parenthesis that ends the list."""
        role, commands.is_simple = commands.next_role, False
        if operator == b"\n":
            while commands.here_documents:
                self._read_here_document(*commands.here_documents.pop(0))
            if role in (Role.CASE_IN, Role.FIRST_PATTERN, Role.LOOP_IN):
                return True
        if role is Role.TEST:
            return True
        if role in (Role.FIRST_PATTERN, Role.PATTERN):
            commands.next_role = Role.COMMAND if operator == b")" else Role.PATTERN
            return True
        commands.next_role = Role.FIRST_PATTERN if operator in (b";;", b";&", b";;&") else Role.COMMAND
        commands.open_subshells += {b"(": 1, b")": -1}.get(operator, 0)
        return commands.open_subshells >= 0

    def _follow_word(self, word: Word, commands: _CommandList) -> None:
        text = self._text[word.start : word.end]
        if word.role not in (Role.COMMAND, Role.ARGUMENT):
            ends = (word.role, text) in _ENDING_WORDS
            commands.next_role = Role.COMMAND if ends else _AFTER_ROLE.get(word.role, word.role)
        elif word.role is Role.COMMAND and text in _AFTER_RESERVED_WORD:
            commands.next_role, commands.is_simple = _AFTER_RESERVED_WORD[text], False
        elif word.role is Role.COMMAND and text == b"coproc":
            raise Unreadable("coproc, which ptaskd cannot follow; move it into a script or an exported function")
        elif word.role is Role.COMMAND and _ASSIGNMENT.match(text):
            word.role = Role.ASSIGNMENT
        elif word.role is Role.ARGUMENT or text not in (b"time", b"-p"):
            commands.next_role = Role.ARGUMENT
            commands.words.append(word)

    def _end_command(self, commands: _CommandList) -> None:
        texts = [_without_quotes(self._text[word.start : word.end]) for word in commands.words]
        self.command_names.update(texts[:1])
        for position in script_positions([b"sh" if text in (b"$SHELL", b"$BASH") else text for text in texts]):
            self._mark(commands.words[position].start, commands.words[position].end, Hazard.SCRIPT)
        commands.words.clear()

    def _read_target(self, operator: bytes | None, commands: _CommandList) -> None:
        self._skip_blanks()
        if operator in (b"<<", b"<<-"):
            with self._hazard(Hazard.HERE_DOCUMENT):
                delimiter = self._take(_DELIMITER)
            if not delimiter or not _END_OF_WORD.match(self._text, self._at):
                raise Unreadable("a here-document whose delimiter is not a plain word; use one such as EOF")
            if self._depth and commands.here_documents:
                raise Unreadable("two here-documents on a line within $(...), which bash before 5.2 misreads; use one")
            commands.here_documents.append((_without_quotes(delimiter[0]), operator == b"<<-"))
        elif operator in (b">&", b"<&"):
            with self._hazard(Hazard.DESCRIPTOR):  # bash expands this word twice
                self._read_word(Role.TARGET)
        elif not self._sees(b"#"):
            self._read_word(Role.TARGET)

    def _read_here_document(self, delimiter: bytes, allows_tabs: bool) -> None:
        with self._hazard(Hazard.HERE_DOCUMENT):
            is_continued = False
            while self._at < len(self._text) and (match := self._take(_LINE)):
                line = match[1].lstrip(b"\t") if allows_tabs else match[1]
                if line == delimiter and not is_continued:
                    return
                if line.startswith(delimiter) and (is_continued or (self._depth and b")" in line)):
                    raise Unreadable("a here-document whose end is unclear; put its delimiter on a line of its own")
                is_continued = line.endswith(b"\\")

    def _read_comment(self) -> None:
        with self._hazard(Hazard.COMMENT):
            self._take(_COMMENT)

    def _read_word(self, role: Role) -> Word:
        start = self._at
        is_plain = role in (Role.ARGUMENT, Role.TARGET) and bool(_PLAIN_WORD.match(self._text, start))
        self._read_subscript(role)
        open_braces = []
        while not _END_OF_WORD.match(self._text, self._at):
            if self._sees(b"{"):
                open_braces.append(self._at)
                _check_depth(len(open_braces))
                self._at += 1
            elif self._sees(b"}") and open_braces:
                self._close_brace(open_braces.pop())
            elif self._sees(b"<(", b">("):
                self._read_substitution()
            elif self._sees(b"=(") and _ASSIGNMENT.fullmatch(self._text, start, self._at + 1):
                self._read_array()
            elif _EXTENDED_GLOB.match(self._text, self._at) and (role is not Role.COMMAND or self._at > start):
                self._at += 2
                self._read_until(b")", opener=b"(")
            else:
                self._read_unquoted(is_plain)
        word = Word(start, self._at, role)
        for place in self._places_in(start, self._at):
            place.word = place.word or word
        return word

    def _close_brace(self, start: int) -> None:
        """Bash expands no range with a quoted end, and drops its braces if there is a comma within the quotes."""
        inside = self._text[start : self._at]
        if b".." in inside and b"," not in inside:
            self._mark(start, self._at, Hazard.RANGE)
        self._at += 1

    def _read_subscript(self, role: Role) -> None:
        """Reads the `name[...]` that may begin a word."""
        if role is Role.ELEMENT and self._sees(b"["):
            self._at += 1
        elif not (role is Role.COMMAND and self._take(_ARRAY_NAME)) and not self._take(_ARRAY_NAME_IN_ARGUMENT):
            return
        with self._hazard(Hazard.SUBSCRIPT):
            self._read_until(b"]", opener=b"[")

    def _read_array(self) -> None:
        start = self._at
        self._at += len(b"=(")
        with self._nested():
            while self._skip_blanks() and not self._sees(b")"):
                if self._sees(b"#"):
                    self._read_comment()
                elif self._sees(b"\n"):
                    self._at += 1
                elif _END_OF_WORD.match(self._text, self._at):
                    break
                else:
                    self._read_word(Role.ELEMENT)
        if not self._sees(b")"):
            raise Unreadable("an array that is never closed; add the )")
        if self._depth and b"\\" in self._text[start : self._at]:
            raise Unreadable("a backslash in an array within $(...), which bash 5.2 misreads; put it in a variable")
        self._at += 1

    def _read_unquoted(self, is_plain: bool = False) -> None:
        """Reads one byte, or the one construct that it begins."""
        if self._sees(b"'"):
            start = self._at
            self._take_closed(_SINGLE_QUOTED, "'")
            for place in self._places_in(start, self._at):
                place.quoting = Quoting.SINGLE
        elif self._sees(b'"'):
            self._read_double_quotes()
        elif self._sees(b"$'"):
            with self._hazard(Hazard.ESCAPE_QUOTES):
                self._take_closed(_ESCAPE_QUOTED, "'")
        elif self._sees(b'$"'):
            self._at += 1
            with self._hazard(Hazard.TRANSLATION):
                self._read_double_quotes()
        elif self._sees(b"\\\n") and not self._sees(b"\\\n ", b"\\\n\t"):
            raise Unreadable("a word that goes on after a backslash and a newline; join its two lines")
        else:
            self._read_expandable(Quoting.BARE, is_plain)

    def _read_double_quotes(self) -> None:
        self._at += 1
        while not self._sees(b'"'):
            if self._at >= len(self._text):
                raise Unreadable('a " that is never closed; add the other one')
            self._read_expandable(Quoting.DOUBLE, is_plain=True)
        self._at += 1

    def _read_expandable(self, quoting: Quoting, is_plain: bool) -> None:
        """Reads one byte or construct of those that are alike outside quotes and within double quotes."""
        if self._sees(b"\\"):
            if self._at + 1 == len(self._text):  # bash keeps it, unless an item before it has a newline
                raise Unreadable("a backslash at its end; double it or remove it")
            with self._hazard(Hazard.BACKSLASH):
                self._at += 2
        elif self._sees(b"`"):
            with self._hazard(Hazard.BACKTICKS):
                self._take_closed(_BACKTICKS, "`")
        elif self._sees(b"$"):
            self._read_dollar(quoting)
        else:
            if place := self.places.get(self._at):
                place.quoting, place.takes_plain_text = quoting, is_plain
            self._at += 1

    def _read_dollar(self, quoting: Quoting) -> None:
        if self._sees(b"$(("):
            self._at += 1
            self._read_arithmetic()
        elif self._sees(b"$("):
            self._read_substitution()
        elif self._sees(b"$["):
            self._at += 2
            with self._hazard(Hazard.ARITHMETIC):
                self._read_until(b"]", opener=b"[")
        elif self._sees(b"${ ", b"${\t", b"${\n", b"${|"):
            raise Unreadable("${ ...; }, which only some shells know; write $(...)")
        elif self._sees(b"${"):
            self._at += 2
            with self._hazard(Hazard.PARAMETER):
                self._read_until(b"}", in_double_quotes=quoting is Quoting.DOUBLE)
        elif self._sees(b"$" + MARK):
            with self._hazard(Hazard.DOLLAR):
                self._at += 2
        else:
            self._take(_PARAMETER)
            if self._sees(b"\\\n") and quoting is Quoting.DOUBLE:
                raise Unreadable("a variable before a backslash and a newline; write it as ${NAME}")
            if self._sees(MARK):
                self._read_expandable(quoting, is_plain=False)  # plain text would lengthen the variable's name

    def _read_substitution(self) -> None:
        self._at += len(b"$(")
        with self._nested():
            self.read_commands(is_nested=True)

    def _read_arithmetic(self) -> None:
        self._at += len(b"((")
        with self._hazard(Hazard.ARITHMETIC):
            self._read_until(b")", opener=b"(")
        if not self._sees(b")"):
            raise Unreadable("a (( that is not closed by )); for a subshell, write ( ( with a space")
        self._at += 1

    def _read_until(self, closer: bytes, opener: bytes | None = None, in_double_quotes: bool = False) -> None:
        """Reads the rest of a bracketed construct, in which blanks and operators are ordinary text."""
        with self._nested():
            while not self._sees(closer):
                if self._at >= len(self._text):
                    raise Unreadable(f"a bracket that is never closed; add the {closer.decode()}")
                if opener and self._sees(opener):
                    self._at += 1
                    self._read_until(closer, opener)
                    continue
                start, is_single_quoted = self._at, self._sees(b"'")
                self._read_unquoted()
                if in_double_quotes and is_single_quoted and re.search(rb'["}`$]', self._text[start : self._at]):
                    raise Unreadable("""a ' inside "${...}", which shells read differently; put it in a variable""")
        self._at += 1

    @contextmanager
    def _hazard(self, hazard: Hazard) -> Iterator[None]:
        """Gives `hazard` to all places that the block reads."""
        start = self._at
        yield
        self._mark(start, self._at, hazard)

    def _mark(self, start: int, end: int, hazard: Hazard) -> None:
        for place in self._places_in(start, end):
            place.hazard = place.hazard or hazard

    @contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        _check_depth(self._depth)
        yield
        self._depth -= 1

    def _places_in(self, start: int, end: int) -> Iterator[Place]:
        while (start := self._text.find(MARK, start, end)) >= 0:
            yield self.places[start]
            start += 1

    def _skip_blanks(self) -> bool:
        """Returns whether any text is left."""
        if self._sees(b"\\\n") and self._text.endswith((b"<", b">", b"(", b";"), 0, self._at):
            raise Unreadable("a backslash and a newline right after an operator; put a space before the backslash")
        self._take(_BLANKS)
        return self._at < len(self._text)

    def _sees(self, *prefixes: bytes) -> bool:
        return self._text.startswith(prefixes, self._at)

    def _take(self, pattern: re.Pattern[bytes]) -> re.Match[bytes] | None:
        if match := pattern.match(self._text, self._at):
            self._at = match.end()
        return match

    def _take_closed(self, pattern: re.Pattern[bytes], quote: str) -> None:
        if not self._take(pattern):
            raise Unreadable(f"a {quote} that is never closed; add the other one")


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise Unreadable(f"more than {MAX_NESTING} levels of nesting; move it into a script")


def _without_quotes(word: bytes) -> bytes:
    return word.translate(None, b"'\"\\")
