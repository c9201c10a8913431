"""Requests: what a user asks of one running attempt."""

from enum import StrEnum
from typing import Any, NamedTuple

LIMITS = frozenset(("timeout", "max_memory"))
"""The options that an edit can change for an attempt that runs."""
ENDED_FIRST = "its attempt ended before the request reached it"
OLD_WORKER = "its worker is from an earlier release of ptaskd; tasks that start after 'ptaskd reload' can be reached"


class Action(StrEnum):
    CANCEL = "cancel"
    SUSPEND = "suspend"
    UNSUSPEND = "unsuspend"
    SIGNAL = "signal"  # the argument is the signal's number
    SEND = "send"  # the bytes of a line, in hexadecimal
    LIMIT = "limit"  # some of LIMITS, with their new values


class AttemptRequest(NamedTuple):
    """It is for the attempt with this `token` alone. Numbers rise in the order of asking; a cancel has the number 0."""

    number: int
    worker: int
    token: str
    action: Action
    argument: Any = None
