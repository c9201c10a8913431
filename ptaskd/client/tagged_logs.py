"""`logs --tag`: the output of several tasks, in whole lines that each begin with their task's label."""

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import groupby

from ptaskd.client.logs import Chunk, follow_all, read_each
from ptaskd.client.session import Session
from ptaskd.client.wait import Waiter
from ptaskd.report.tags import LineTagger, tag_of

_LONGEST_HELD_LINE = 16 << 20
_BLOCK = 1 << 14
"""Tags can make a block of short lines a thousand times as large, so they are added to this many bytes at a time."""


def read_tagged(
    session: Session, ids: Sequence[int], attempt: int | None, tail: int | None, terminals: Container[str] = ()
) -> Iterator[Chunk]:
    """What each task has printed so far, in order of id. `terminals` are the streams that will go to one."""
    tags = _tags(session, ids)
    for task, chunks in read_each(session, list(tags), attempt, tail):
        for stream, some in groupby(chunks, key=lambda chunk: chunk[0]):
            yield from _tagged(tags[task], stream, (data for _, data in some), terminals)


def follow_tagged(
    session: Session,
    ids: Sequence[int],
    attempt: int | None,
    tail: int | None,
    waiter: Waiter,
    terminals: Container[str] = (),
) -> Iterator[Chunk]:
    """The lines of all tasks as they come. A line is held until it is whole, so that no other breaks into it."""
    tags = _tags(session, ids)
    held: dict[tuple[int, str], bytearray] = {}
    for task, (stream, data) in follow_all(session, list(tags), attempt, tail, waiter):
        lines = held.pop((task, stream), bytearray())
        lines += data
        end = len(lines)
        if data and len(lines) <= _LONGEST_HELD_LINE:
            end = lines.rfind(b"\n", len(lines) - len(data)) + 1
        if end:
            yield from _tagged(tags[task], stream, [bytes(lines[:end])], terminals)
            del lines[:end]
        if lines:
            held[task, stream] = lines
    for (task, stream), lines in held.items():  # these tasks were pruned in mid-line
        yield from _tagged(tags[task], stream, [bytes(lines)], terminals)


def _tags(session: Session, ids: Sequence[int]) -> dict[int, bytes]:
    return {task.id: tag_of(task) for task in session.tasks(ids)}


def _tagged(tag: bytes, stream: str, blocks: Iterable[bytes], terminals: Container[str]) -> Iterator[Chunk]:
    """The last line is ended, if it is not."""
    tagger = LineTagger(tag, stream in terminals)
    for block in blocks:
        for start in range(0, len(block), _BLOCK):
            yield stream, tagger.add(block[start : start + _BLOCK])
    yield stream, tagger.end_line()
