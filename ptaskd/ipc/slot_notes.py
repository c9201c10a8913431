"""What a worker leaves in its slot for whoever must clean up after it."""

import os
from typing import NamedTuple

from ptaskd.ipc.machine import pid_namespace
from ptaskd.ipc.slots import Slots
from ptaskd.model.task import Outcome, Reason
from ptaskd.system.process import Leader, Process, boot_id, ticks_since_boot

_RELEASED_FIELDS = Outcome._fields.index("value")
"""The first release reads notes too, and knows only so many fields of an outcome."""


class Note(NamedTuple):
    """An attempt that runs, with its `leader`, or one that has ended, with an `outcome` not yet recorded."""

    token: str
    leader: Leader | None
    outcome: Outcome | None
    copied: bool | None = False
    """Whether it was written in another pool's directory, of which this is a copy. None if it does not say."""
    other_namespace: int | None = None
    """The PID namespace in which the attempt ran, if that is not ours. Its `leader` is then unknown."""


class Writer:
    """Writes one worker's notes. It formats the frequent ones by hand, which is faster than `json.dumps`."""

    def __init__(self, slots: Slots, index: int) -> None:
        self._slots = slots
        self._index = index
        me = Process.find(os.getpid())
        assert me is not None
        self._pid = me.pid
        self._leader: Leader | None = None
        self._rest = ""
        self._worker = (
            f'"boot": "{boot_id()}", "worker": [{me.pid}, {me.started}], '
            f'"namespace": {pid_namespace()}, "directory": {slots.directory_identity()}'
        )

    def spawning(self, token: str) -> None:
        self.running(token, Leader(0, self._pid, ticks_since_boot()))

    def running(self, token: str, leader: Leader) -> None:
        if leader is not self._leader:  # all calls have the same
            self._leader, self._rest = leader, '"leader": [%d, %d, %d], ' % leader + self._worker  # noqa: UP031
        self._slots.write_note(self._index, f'{{"token": "{token}", {self._rest}}}')

    def ended(self, token: str, outcome: Outcome) -> None:
        brief = outcome._replace(error=outcome.error and outcome.error[:300], stdout=None, stderr=None)
        note: dict[str, object] = {"token": token}
        if outcome.reason is Reason.MEMORY:  # the first release does not know it
            brief, note["reason"] = brief._replace(reason=Reason.SIGNAL), outcome.reason
        self._slots.set_note(self._index, note | {"outcome": brief[:_RELEASED_FIELDS]})

    def nothing(self) -> None:
        self._slots.write_note(self._index, "{}")


def read(slots: Slots, index: int) -> Note | None:
    note = slots.note(index)
    if "outcome" in note:
        reason, *rest = note["outcome"]
        reason = note.get("reason", reason)
        return Note(note["token"], None, Outcome(Reason(reason) if reason else None, *rest))
    if note.get("boot") != boot_id():
        return None
    copied = note["directory"] != slots.directory_identity() if "directory" in note else None
    if note.get("namespace") not in (None, pid_namespace()):
        return Note(note["token"], None, None, copied, note["namespace"])
    if copied is None and slots.holder(index) is None:  # a note of the first release names no directory
        pid, started = note["worker"]
        if (worker := Process.find(pid)) and worker.started == started:
            copied = True  # its writer lives but does not hold this slot, so it holds the original
    return Note(note["token"], Leader(*note["leader"]), None, copied)


def is_from_first_release(slots: Slots, index: int, token: str) -> bool:
    """Whether a worker of the first release runs the attempt with this token. Its notes name no directory."""
    note = slots.note(index)
    return note.get("token") == token and "leader" in note and "directory" not in note
