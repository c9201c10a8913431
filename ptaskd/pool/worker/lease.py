"""The host's lease, as one attempt depends on it.

The supervisor renews the lease, and notes on the scoreboard when its last successful renewal began. The worker watches
that time. If a renewal is overdue, the worker tries it itself. If none succeeds, the worker ends its task before
another host may take it. Only lengths of time are compared, so the hosts' clocks may differ.
"""

from math import inf

from ptaskd.store.hosts import FRESH_PART_OF_LEASE
from ptaskd.system.process import boot_time

RENEWALS_PER_LEASE = 6
_OVERDUE_AT = 1.25 / RENEWALS_PER_LEASE
_TRIES_PER_LEASE = 30
_TERM_AT, _KILL_AT = FRESH_PART_OF_LEASE, 0.85
"""The parts of a lease after which a worker that has seen no renewal sends TERM, and KILL."""
_ENTRY_LASTS = 0.25
"""The part of a lease for which an entry of the ready list is valid. See `of_reserved_task`."""


def is_fresh(renewed_at: float, length: float) -> bool:
    return boot_time() < renewed_at + _TERM_AT * length


def is_overdue(renewed_at: float, length: float) -> bool:
    return boot_time() >= renewed_at + _OVERDUE_AT * length


class Lease:
    """Times are boot times, which never step, and which go on while the machine is suspended."""

    def __init__(self, renewed_at: float, length: float) -> None:
        self._renewed_at = renewed_at
        self._length = length
        self._try_at = 0.0
        self._given_up = False

    @classmethod
    def of_reserved_task(cls, reserved_at: float, renewed_at: float, length: float) -> "Lease":
        """A task is reserved only while the lease is fresh, so no other host can take it in the next 0.3 of a lease.

        An older entry may have been taken in a gap between two renewals, and its lease is lost from the start.
        """
        return cls(renewed_at if boot_time() < reserved_at + _ENTRY_LASTS * length else -inf, length)

    def is_lost(self) -> bool:
        return not is_fresh(self._renewed_at, self._length)

    def extend(self, renewed_at: float) -> None:
        """A renewal that we learn of too late does not count: another host may have looked just before it."""
        if not self.is_lost():
            self._renewed_at = max(self._renewed_at, renewed_at)

    def seconds_left(self) -> float:
        """The time until the task must be ended. No try to renew may take longer."""
        return self._renewed_at + _TERM_AT * self._length - boot_time()

    def should_renew(self, attempted_at: float) -> bool:
        """Whether a renewal is overdue, and no other process of the host is trying. If so, this counts as a try."""
        now, pause = boot_time(), self._length / _TRIES_PER_LEASE
        if now < self._overdue_at():
            return False
        self._try_at = now + pause
        return now >= attempted_at + pause

    def give_up(self) -> float:
        """Returns the seconds that the task may take to end."""
        self._given_up = True
        return max(0.0, self._renewed_at + _KILL_AT * self._length - boot_time())

    def seconds_to_next_look(self) -> float:
        return inf if self._given_up else min(self._overdue_at() - boot_time(), self.seconds_left())

    def _overdue_at(self) -> float:
        return max(self._renewed_at + _OVERDUE_AT * self._length, self._try_at)
