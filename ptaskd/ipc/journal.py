"""The records of the journal, in which workers write the start and the end of attempts before the store has them.

A record is its size, a checksum, and a tuple in `marshal` form. The checksum includes the record's position, so
neither a torn record nor the bytes of an older one can pass for it. This is a stored format: a later release reads it.
"""

import marshal
import struct
import time
from typing import Any, NamedTuple
from zlib import crc32

from ptaskd.model.task import Outcome, Reason

MARSHAL_VERSION = 4
_HEADER = struct.Struct("<II")
HEADER_SIZE = _HEADER.size
_START, _END, _DECLINE, _ANSWER = range(4)


class Start(NamedTuple):
    """A worker has taken a reserved task, and is about to spawn it. `at` is this host's Unix time."""

    task: int
    token: str
    attempt: int
    worker: int
    at: float


class End(NamedTuple):
    task: int
    token: str
    at: float
    outcome: Outcome


class Decline(NamedTuple):
    """Nothing was spawned for this claim, so its task goes back to the queue and is charged no attempt."""

    task: int
    token: str


class Answer(NamedTuple):
    """A worker has dealt with a request to its attempt. `refusal` is empty if the request took effect."""

    task: int
    token: str
    number: int
    refusal: str
    is_suspended: bool


Record = Start | End | Decline | Answer


def encode_start(task: int, token: str, attempt: int, worker: int) -> bytes:
    return marshal.dumps((_START, task, token, attempt, worker, time.time()), MARSHAL_VERSION)


def encode_end(task: int, token: str, outcome: Outcome) -> bytes:
    reason = outcome.reason and outcome.reason.value
    return marshal.dumps((_END, task, token, time.time(), reason) + outcome[1:], MARSHAL_VERSION)  # noqa: RUF005


def encode_decline(task: int, token: str) -> bytes:
    return marshal.dumps((_DECLINE, task, token), MARSHAL_VERSION)


def encode_answer(answer: Answer) -> bytes:
    return marshal.dumps((_ANSWER, *answer), MARSHAL_VERSION)


def frame(payload: bytes, position: int) -> bytes:
    return _HEADER.pack(len(payload), crc32(payload, position & 0xFFFFFFFF)) + payload


def decode(data: bytes, position: int) -> list[Record]:
    """The records in `data`, which begins at `position`. After a power cut, they end at the first that is torn."""
    records, offset = [], 0
    while offset + HEADER_SIZE <= len(data):
        size, checksum = _HEADER.unpack_from(data, offset)
        payload = data[offset + HEADER_SIZE : offset + HEADER_SIZE + size]
        if not payload or crc32(payload, (position + offset) & 0xFFFFFFFF) != checksum:
            break
        records.append(_record(marshal.loads(payload)))
        offset += HEADER_SIZE + size
    return records


def _record(fields: tuple[Any, ...]) -> Record:
    if (kind := fields[0]) == _END:
        _, task, token, at, reason = fields[:5]
        return End(task, token, at, Outcome(reason and Reason(reason), *fields[5:]))
    if kind == _ANSWER:
        return Answer(*fields[1:])
    return Start(*fields[1:]) if kind == _START else Decline(*fields[1:])
