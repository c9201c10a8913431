"""Digests of Python values that are the same in every process, from which the key of a recorded call is made.

A pickle will not do: it depends on the order of sets, on which strings are shared, on line numbers, and on the random
marks that cloudpickle gives to classes. So a value is taken apart as pickle would (`key_parts.py`), and walked in an
order that depends on its content alone.

The walk is faithful in any order. Where the content does not decide the order, as among the nodes of a symmetric graph
in a set, equal values may get different digests, and a call runs again. Different values never get the same one.
"""

from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import chain
from typing import Any, NamedTuple

from ptaskd.client.executor.key_parts import Parts, take_apart

DEPTH_LIMIT = 100_000
"""Far more than pickle accepts. It ends the walk of an object whose `__reduce__` makes new objects without end."""
_ORDERING_DEPTH = 16
"""The members of a set are ordered by this many levels of their content."""
_LARGE_TEXT = 64 << 10


class _Frame(NamedTuple):
    identity: int
    digests: list[bytes]
    children: Iterator[object]
    numbered_before: int


class Hasher:
    """Makes digests. It remembers the large strings and bytes of its latest use, so a shared one is read once."""

    def __init__(self) -> None:
        self._large: dict[int, tuple[object, Parts]] = {}

    def digests(self, values: Iterable[object]) -> list[bytes]:
        """A digest for each value. What they share is taken apart once. Raises what pickling one of them would."""
        graph = _Graph(self._large)
        digests = [graph.digest(value) for value in values]
        self._large = graph.large
        return digests


class _Graph:
    """The objects that some values reach, as they are at one moment."""

    def __init__(self, known: dict[int, tuple[object, Parts]]) -> None:
        self._parts = dict(known)  # It holds each object, so that no other can take its id.
        self._outlines: dict[tuple[int, int], bytes] = {}
        self.large: dict[int, tuple[object, Parts]] = {}

    def digest(self, root: object) -> bytes:
        """A mutable object is described where it is first met, and by its number after that.

        That ends cycles, and tells one list passed twice from two equal lists. An immutable object has no number, since
        whether it is shared is an accident.
        """
        numbers: dict[int, int] = {}
        settled: dict[int, bytes] = {}
        stack = [_Frame(0, [], iter((root,)), 0)]
        while True:
            frame = stack[-1]
            for value in frame.children:
                identity = id(value)
                if identity in numbers:
                    frame.digests.append(b"%032d" % numbers[identity])
                elif identity in settled:
                    frame.digests.append(settled[identity])
                else:
                    parts = self._take_apart(value)
                    numbered_before = len(numbers)
                    if parts.has_identity:
                        numbers[identity] = numbered_before
                    if parts.children or parts.unordered:
                        stack.append(_Frame(identity, [parts.digest], self._in_order(parts), numbered_before))
                        break
                    frame.digests.append(parts.digest)
            else:
                stack.pop()
                digest = sha256(b"+" + b"".join(frame.digests)).digest()
                if not stack:
                    return digest
                if frame.numbered_before == len(numbers):  # Another walk of it would give the same.
                    settled[frame.identity] = digest
                stack[-1].digests.append(digest)
            if len(stack) > DEPTH_LIMIT:
                raise RecursionError(f"a value is nested more than {DEPTH_LIMIT} levels deep")

    def _take_apart(self, value: Any) -> Parts:
        entry = self._parts.get(id(value))
        if entry is None:
            entry = self._parts[id(value)] = (value, take_apart(value))
        if type(value) in (str, bytes) and len(value) >= _LARGE_TEXT:
            self.large[id(value)] = entry
        return entry[1]

    def _in_order(self, parts: Parts) -> Iterator[object]:
        if len(parts.unordered) < 2:
            return chain(parts.children, parts.unordered)
        return chain(parts.children, sorted(parts.unordered, key=self._outline))

    def _outline(self, value: object, depth: int = _ORDERING_DEPTH) -> bytes:
        """A digest of the first levels of a value, which does not depend on what has been walked before."""
        parts = self._take_apart(value)
        if depth == 0 or not (parts.children or parts.unordered):
            return parts.digest
        outline = self._outlines.get((id(value), depth))
        if outline is None:
            children = [self._outline(child, depth - 1) for child in parts.children]
            members = sorted(self._outline(member, depth - 1) for member in parts.unordered)
            outline = self._outlines[id(value), depth] = sha256(b"".join([parts.digest, *children, *members])).digest()
        return outline
