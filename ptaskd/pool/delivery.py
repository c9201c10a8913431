"""Passing requests on to the workers of this host. Dispatches do it, and so do commands, in case no supervisor runs."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from ptaskd.ipc import request_file, slot_notes
from ptaskd.ipc.slots import ORDER_SIGNAL, Slots
from ptaskd.model.requests import OLD_WORKER, Action, AttemptRequest
from ptaskd.store import Store


def deliver(store: Store, slots: Slots, requests: Iterable[AttemptRequest]) -> None:
    """Leave each worker its requests, and signal it. Delivering one twice does no harm.

    A cancel is a mark on the scoreboard, which needs no room on the disk and which no other delivery can replace.
    A worker of the first release asks the store about it when signalled, and knows no other request.
    """
    by_attempt = defaultdict[tuple[int, str], list[AttemptRequest]](list)
    for request in requests:
        by_attempt[request.worker, request.token].append(request)
    for (worker, token), asked in by_attempt.items():
        others = [request for request in asked if request.action is not Action.CANCEL]
        if len(others) < len(asked):
            store.scoreboard.mark_cancelled(worker, token)
        if others and slot_notes.is_from_first_release(slots, worker, token):
            store.requests.refuse(token, OLD_WORKER)
        elif others:
            with suppress(OSError):  # the next delivery tries again, and the command says if no answer comes
                request_file.write(slots, worker, others)
        slots.send(worker, ORDER_SIGNAL)
