"""A worker's watch over one attempt, and each reason to end it early."""

import time
from contextlib import suppress

from ptaskd.errors import PtaskdError
from ptaskd.execution.attempt import Attempt
from ptaskd.execution.child import CannotSpawn
from ptaskd.execution.output import STREAMS, Capture, Reader, directory_of
from ptaskd.pool.context import Pool
from ptaskd.pool.post import Post
from ptaskd.store import Standing, Store
from ptaskd.task import Claim, Outcome, Reason
from ptaskd.units import show_duration

RENEWALS_PER_LEASE = 6
_TERM_AT, _KILL_AT = 0.7, 0.85
"""The parts of a lease after which a worker that cannot renew it sends TERM, and KILL."""


class Vigil:
    def __init__(self, pool: Pool, post: Post, store: Store) -> None:
        self._pool = pool
        self._post = post
        self._store = store
        self._launcher = pool.launcher(pool.paths, pool.settings)

    def run(self, claim: Claim, claimed_at: float) -> Outcome:
        """Run an attempt to its end. `claimed_at` is a boot time from just before it was claimed."""
        settings, post, lease = self._pool.settings, self._post, self._store.hosts.lease
        if lease and boot_time() > claimed_at + _TERM_AT * lease:
            return Outcome(Reason.INTERRUPTED, "its host stalled for longer than the lease", stdout=b"", stderr=b"")
        try:
            child = self._launcher.start(claim)
        except CannotSpawn as error:
            return Outcome(Reason.SPAWN, str(error), error.exit_code, stdout=b"", stderr=b"")
        post.note_attempt(claim, child.leader)
        directory = directory_of(self._pool.paths, claim.id, claim.token)
        attempt = Attempt(child, claim.token, [Capture(directory, each, settings.max_output) for each in STREAMS])
        self._watch(attempt, claim, _Lease(self._store, claim, lease, claimed_at) if lease else None)
        outcome = attempt.outcome()
        if outcome.reason is Reason.INTERRUPTED and post.terminated:
            outcome = outcome._replace(crashed=True)
        return self._with_excerpts(outcome, directory) if self._store.excerpt else outcome

    def close(self) -> None:
        self._launcher.close()

    def _watch(self, attempt: Attempt, claim: Claim, lease: "_Lease | None") -> None:
        post, grace = self._post, self._pool.settings.grace
        timeout = self._pool.settings.policy(claim.queue, claim.options).get("timeout")
        deadline = time.monotonic() + timeout if timeout else None
        post.lend_descriptors(attempt)
        self._heed(attempt, claim)
        while not attempt.ended:
            renewal = lease.keep(attempt, grace) if lease else None
            if deadline and time.monotonic() >= deadline:
                attempt.end(Reason.TIMEOUT, f"it ran past its timeout of {show_duration(timeout or 0)}", grace)
                deadline = None
            if woken := attempt.wait(min(deadline, renewal) if deadline and renewal else deadline or renewal):
                post.attend(woken, attempt)
                self._heed(attempt, claim)

    def _heed(self, attempt: Attempt, claim: Claim) -> None:
        """Act on the worker's orders, and on a request to cancel."""
        post = self._post
        if post.nudged:
            post.nudged = False
            with suppress(PtaskdError, OSError):  # the supervisor nudges again once the store is back
                _heed_standing(attempt, self._store.attempts.standing(claim), self._pool.settings.grace)
        if post.grace is not None:
            cause = "its worker was told to terminate" if post.terminated else "the pool was stopped"
            attempt.end(Reason.INTERRUPTED, cause, post.grace)

    def _with_excerpts(self, outcome: Outcome, directory: str) -> Outcome:
        stdout, stderr = (
            Reader(directory, stream).excerpt(self._store.excerpt) if inline is None else inline
            for stream, inline in zip(STREAMS, (outcome.stdout, outcome.stderr), strict=True)
        )
        return outcome._replace(stdout=stdout, stderr=stderr)


class _Lease:
    """A busy worker renews its host's lease itself, so that its task outlives the supervisor.

    If it cannot, it ends the task before another host may take it.
    """

    def __init__(self, store: Store, claim: Claim, length: float, claimed_at: float) -> None:
        self._store = store
        self._claim = claim
        self._length = length
        self._renewed = claimed_at
        self._try_at = claimed_at + length / RENEWALS_PER_LEASE

    def keep(self, attempt: Attempt, grace: float) -> float:
        """Renew if it is time. Returns the monotonic time at which to come back."""
        give_up_at = self._renewed + _TERM_AT * self._length
        if self._try_at <= (now := boot_time()) < give_up_at:
            self._try_at = now + self._length / RENEWALS_PER_LEASE / 3
            with suppress(PtaskdError):
                with self._store.turn():
                    self._store.hosts.renew()
                    standing = self._store.attempts.standing(self._claim)
                self._renewed, self._try_at = now, now + self._length / RENEWALS_PER_LEASE
                _heed_standing(attempt, standing, grace)
        give_up_at, now = self._renewed + _TERM_AT * self._length, boot_time()
        if now >= give_up_at:
            left = max(0.0, self._renewed + _KILL_AT * self._length - now)
            attempt.end(Reason.INTERRUPTED, "its host could not renew its lease", min(grace, left))
            return time.monotonic() + self._length
        return time.monotonic() + min(self._try_at, give_up_at) - now


def _heed_standing(attempt: Attempt, standing: Standing, grace: float) -> None:
    if standing is Standing.CANCELLED:
        attempt.end(Reason.INTERRUPTED, "it was cancelled", grace)
    elif standing is Standing.LOST:
        attempt.end(Reason.INTERRUPTED, "its host's lease ended", 0)


def boot_time() -> float:
    """A clock that never steps, and that also runs while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
