"""A worker: the way of a task, top to bottom.

One turn is one transaction: record the last result, take in new lines, claim the next task. A claim
is committed before its attempt is spawned, and nothing sleeps or runs a task inside a turn.
"""

from ptaskd.errors import PtaskdError, StoreBusy
from ptaskd.intake import Intake
from ptaskd.ipc.log import DEBUG
from ptaskd.model.task import Claim, Outcome
from ptaskd.pool import ingest
from ptaskd.pool.context import Pool
from ptaskd.pool.gates import closed_gate
from ptaskd.pool.worker.post import Post
from ptaskd.pool.worker.vigil import Vigil
from ptaskd.store import Store

_RETRY_AFTER = 0.5
_PATIENCE = 0.5
"""How long a result waits for the lock before it is also kept in the slot. A server evicts a stuck holder itself."""

Result = tuple[Claim, Outcome]


class Worker:
    def __init__(self, pool: Pool, post: Post, intake: Intake) -> None:
        self._pool = pool
        self._post = post
        self._intake = intake
        self._store = Store(pool.paths, pool.settings, None if pool.settings.store else _PATIENCE, create=False)
        self._vigil = Vigil(pool, post, self._store)
        self._in_doubt = self._too_late = False

    def work(self) -> None:
        post, result = self._post, None
        post.wait(0)  # a supervisor that died before this slot was taken has a successor that takes it for free
        while result or not post.leaving:
            try:
                claim = self._turn(result)
            except (PtaskdError, OSError) as error:
                if not self._bear(error, result):
                    break
                continue
            if result:
                self._report(*result)
            if claim:
                result = claim, self._run(claim)
            else:
                result = None
                if not post.leaving:
                    post.wait()
        self._vigil.close()
        self._store.close()
        post.leave()

    def _turn(self, result: Result | None) -> Claim | None:
        post, store, more = self._post, self._store, False
        with store.transaction():
            if result:
                self._pool.observer.recording(store, state := store.attempts.finish(*result))
                self._too_late = state is None
            post.check_orders()
            if post.has_lines and not post.leaving:
                more = ingest.ingest(self._intake, store)
            gated = closed_gate(self._pool.settings)
            claim = self._claim_in_doubt() or (None if post.leaving or gated else store.attempts.claim(post.index))
        post.has_lines = self._in_doubt = False
        if more or gated:
            post.knock()
        return claim

    def _run(self, claim: Claim) -> Outcome:
        self._pool.log.write(f"task {claim.id} attempt {claim.attempt} starts on worker {claim.worker}", DEBUG)
        self._pool.observer.started(claim)
        self._post.note_spawn(claim)
        outcome = self._vigil.run(claim)
        self._post.note_nothing()
        return outcome

    def _report(self, claim: Claim, outcome: Outcome) -> None:
        if outcome.reason or self._too_late:
            how = f"did not succeed: {outcome.error}" if outcome.reason else "succeeded"
            late = "; the store already had an ending for it, which stands" * self._too_late
            self._pool.log.write(f"task {claim.id} attempt {claim.attempt} on worker {claim.worker} {how}{late}")
        self._pool.observer.recorded(claim)

    def _claim_in_doubt(self) -> Claim | None:
        """A turn that seemed to fail may have committed, with a claim that nobody has run."""
        if not self._in_doubt:
            return None
        self._store.hosts.renew()
        return next((claim for claim in self._store.attempts.running() if claim.worker == self._post.index), None)

    def _bear(self, error: Exception, result: Result | None) -> bool:
        """The disk is full or the store is away. Keep the result and wait. False if it is time to leave."""
        self._in_doubt = True
        if result:
            self._post.note_outcome(*result)
        self._post.knock(error)
        if type(error) is StoreBusy:
            self._post.wait(0)
        else:
            self._post.rest(_RETRY_AFTER)
        return self._post.grace is None
