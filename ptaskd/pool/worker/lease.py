"""A host's lease, as a busy worker sees it.

The worker renews it itself, so that its task outlives the supervisor. If it cannot, it ends the
task before another host may take it. Only lengths of time are compared, so clocks may differ.
"""

import time
from contextlib import suppress

from ptaskd.errors import PtaskdError
from ptaskd.model.task import Claim
from ptaskd.store import ClaimStatus, Store

RENEWALS_PER_LEASE = 6
_TRIES_PER_LEASE = 30
_TERM_AT, _KILL_AT = 0.7, 0.85
"""The parts of a lease after which a worker that cannot renew it sends TERM, and KILL."""


class Lease:
    """It begins with the transaction that made the claim. No call waits beyond the moment at which it is lost."""

    def __init__(self, store: Store, claim: Claim, length: float) -> None:
        self._store = store
        self._claim = claim
        self._length = length
        self._renewed = store.transaction_began
        self._try_at = self._renewed + length / RENEWALS_PER_LEASE
        self._given_up = False

    def is_lost(self) -> bool:
        return self._until(_TERM_AT) <= 0

    def give_up(self) -> float:
        """Returns the seconds that the task may take to end."""
        self._given_up = True
        return max(0.0, self._until(_KILL_AT))

    def due(self) -> float | None:
        """The monotonic time at which to renew it, or to give it up."""
        if self._given_up:
            return None
        return time.monotonic() + min(self._try_at - _boot_time(), self._until(_TERM_AT))

    def status(self) -> ClaimStatus:
        if self.is_lost():
            return ClaimStatus.GOOD
        with self._store.within(min(self._until(_TERM_AT), self._length / RENEWALS_PER_LEASE)):
            return self._store.attempts.claim_status(self._claim)

    def renew_if_due(self) -> ClaimStatus:
        """A renewal that ends too late does not count: another host may have looked just before it."""
        if (now := _boot_time()) < self._try_at:
            return ClaimStatus.GOOD
        with suppress(PtaskdError, OSError), self._store.within(self._until(_TERM_AT)):
            status = self._store.renew(self._claim)
            if not self.is_lost():
                self._renewed, self._try_at = now, now + self._length / RENEWALS_PER_LEASE
            return status
        self._try_at = _boot_time() + self._length / _TRIES_PER_LEASE
        return ClaimStatus.GOOD

    def _until(self, part: float) -> float:
        return self._renewed + part * self._length - _boot_time()


def _boot_time() -> float:
    """A clock that never steps, and that also runs while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
