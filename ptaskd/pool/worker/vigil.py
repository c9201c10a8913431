"""A worker's watch over one attempt, and each reason to end it early."""

from contextlib import suppress

from ptaskd.errors import PtaskdError
from ptaskd.execution.attempt import Attempt
from ptaskd.execution.child import CannotSpawn
from ptaskd.execution.output import STREAMS, Reader, directory_of
from ptaskd.model.task import Claim, Outcome, Reason
from ptaskd.pool.context import Pool
from ptaskd.pool.worker.lease import Lease
from ptaskd.pool.worker.post import Post
from ptaskd.store import ClaimStatus, Store


class Vigil:
    def __init__(self, pool: Pool, post: Post, store: Store) -> None:
        self._pool = pool
        self._post = post
        self._store = store
        self._launcher = pool.launcher(pool.paths, pool.settings)

    def run(self, claim: Claim) -> Outcome:
        """Run to its end the attempt that the latest turn claimed."""
        settings, post, length = self._pool.settings, self._post, self._store.hosts.lease
        lease = Lease(self._store, claim, length) if length else None
        if lease and lease.is_lost():
            return Outcome(Reason.INTERRUPTED, "its host stalled for longer than the lease", stdout=b"", stderr=b"")
        try:
            child = self._launcher.start(claim)
        except CannotSpawn as error:
            return Outcome(Reason.SPAWN, str(error), error.exit_code, stdout=b"", stderr=b"")
        post.note_attempt(claim, child.leader)
        directory = directory_of(self._pool.paths, claim.id, claim.token)
        captures = [self._launcher.capture(directory, each) for each in STREAMS]
        timeout = settings.policy(claim.queue, claim.options).get("timeout")
        attempt = Attempt(child, claim.token, captures, timeout, settings.grace)
        self._watch(attempt, claim, lease)
        outcome = attempt.outcome()
        if outcome.reason is Reason.INTERRUPTED and post.terminated:
            outcome = outcome._replace(crashed=True)
        return self._with_excerpts(outcome, directory) if self._store.excerpt else outcome

    def close(self) -> None:
        self._launcher.close()

    def _watch(self, attempt: Attempt, claim: Claim, lease: Lease | None) -> None:
        post, grace = self._post, self._pool.settings.grace
        post.lend_descriptors(attempt)
        self._heed(attempt, claim, lease)
        while not attempt.ended:
            woken = attempt.wait(lease.due() if lease else None)
            if lease and not attempt.ended:
                _keep(lease, attempt, grace)
            if woken:
                post.attend(woken, attempt)
                self._heed(attempt, claim, lease)

    def _heed(self, attempt: Attempt, claim: Claim, lease: Lease | None) -> None:
        """Act on the worker's orders, and on a request to cancel."""
        post = self._post
        if post.nudged:
            post.nudged = False
            with suppress(PtaskdError, OSError):  # the supervisor nudges again once the store is back
                standing = lease.standing() if lease else self._store.attempts.standing(claim)
                _heed_standing(attempt, standing, self._pool.settings.grace)
        if post.grace is not None:
            cause = "its worker was told to terminate" if post.terminated else "the pool was stopped"
            attempt.end(Reason.INTERRUPTED, cause, post.grace)

    def _with_excerpts(self, outcome: Outcome, directory: str) -> Outcome:
        stdout, stderr = (
            Reader(directory, stream).excerpt(self._store.excerpt) if inline is None else inline
            for stream, inline in zip(STREAMS, (outcome.stdout, outcome.stderr), strict=True)
        )
        return outcome._replace(stdout=stdout, stderr=stderr)


def _keep(lease: Lease, attempt: Attempt, grace: float) -> None:
    if lease.is_lost():
        attempt.end(Reason.INTERRUPTED, "its host could not renew its lease", min(grace, lease.give_up()))
    else:
        _heed_standing(attempt, lease.renew_if_due(), grace)


def _heed_standing(attempt: Attempt, standing: ClaimStatus, grace: float) -> None:
    if standing is ClaimStatus.CANCELLED:
        attempt.end(Reason.INTERRUPTED, "it was cancelled", grace)
    elif standing is ClaimStatus.LOST:
        attempt.end(Reason.INTERRUPTED, "its host's lease ended", 0)
