"""The data of an Executor's calls, between a worker's host and the store.

A store that is away or busy costs no attempt: its error is raised, and the worker tries again. Any other error fails
the attempt, since trying again would never end.
"""

from collections.abc import Callable

from ptaskd.errors import StoreAway, StoreBusy, StoreError, describe
from ptaskd.execution.child import CannotSpawn
from ptaskd.model.task import Claim, Outcome, Reason
from ptaskd.store import Store

PASSING_ERRORS = (StoreAway, StoreBusy)


def fetch_payload(store: Store, may_begin: Callable[[], bool], digest: str) -> str:
    """The path of a payload. A fetch may take long, so it is given up as soon as its attempt may no longer begin."""

    def check() -> None:
        if not may_begin():
            raise StoreBusy("the fetch of a call's data was given up")

    try:
        path = store.payloads.local_path(digest, check)
    except PASSING_ERRORS:
        raise
    except (StoreError, OSError) as error:
        raise CannotSpawn(f"cannot fetch its function or its arguments: {describe(error)}") from None
    check()
    return path


def publish_result(store: Store, claim: Claim, outcome: Outcome) -> Outcome:
    """Make a result that is in a file readable from other hosts."""
    try:
        store.payloads.publish_result(claim.id, claim.token)
    except PASSING_ERRORS:
        raise
    except (StoreError, OSError) as error:
        return outcome._replace(reason=Reason.SPAWN, error=f"its result could not be stored: {describe(error)}")
    return outcome
