"""The file beside a worker's slot in which it finds the unanswered requests to its attempt.

The file is only a copy of what the store has. It is written again until the answers are there, so it may be lost.
"""

import json
from collections.abc import Sequence
from contextlib import suppress

from ptaskd.ipc.slots import Slots
from ptaskd.model.requests import Action, AttemptRequest
from ptaskd.system.files import remove, write_file


def write(slots: Slots, index: int, requests: Sequence[AttemptRequest]) -> None:
    write_file(_path(slots, index), json.dumps(requests).encode())


def take(slots: Slots, index: int) -> list[AttemptRequest]:
    """Read the file and delete it."""
    with suppress(OSError, ValueError), open(path := _path(slots, index), "rb") as file:
        remove(path)
        return [
            AttemptRequest(number, worker, token, Action(action), argument)
            for number, worker, token, action, argument in json.load(file)
        ]
    return []


def _path(slots: Slots, index: int) -> str:
    return f"{slots.path(index)}.requests"
