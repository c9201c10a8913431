"""What follows an attempt: whether it has succeeded, and whether and when its task runs again."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ptaskd.model.task import Kind, Outcome, Reason, State

MAX_CRASHES = 3
RETRY_DELAY = 1.0
MAX_RETRY_DELAY = 3600.0
JITTER = 0.1


def apply_ok_exit(outcome: Outcome, ok_exit: Sequence[int], kind: Kind) -> Outcome:
    """Decide by `ok_exit` whether an attempt that exited by itself has succeeded. Its exit code stays as it is."""
    if outcome.reason is None and 0 not in ok_exit:
        return outcome._replace(reason=Reason.EXIT, error="it exited with code 0, which is not among those of ok_exit")
    code = outcome.exit_code if outcome.reason is Reason.EXIT else None
    if outcome.reason is Reason.SIGNAL and outcome.signal and kind is Kind.SCRIPT:
        code = 128 + outcome.signal  # bash gives this status both for the signal and for the exit code
    if code and code in ok_exit:  # a failure with code 0 is a Python function whose process left in mid-call
        return outcome._replace(reason=None, error=None, exit_code=code, signal=None)
    return outcome


class Transition(NamedTuple):
    """What becomes of a task after an attempt, with its new counts of failures and crashes."""

    state: State
    failures: int
    crashes: int
    delay: float = 0.0


def transition(
    outcome: Outcome, policy: Mapping[str, Any], failures: int, crashes: int, cancelled: bool, chance: float
) -> Transition:
    """Decide what follows `outcome`, given the earlier failures and crashes. `chance`, from 0 to 1, sets the jitter."""
    if outcome.reason is None:
        return Transition(State.SUCCEEDED, failures, crashes)
    if cancelled:
        return Transition(State.CANCELLED, failures, crashes)
    if outcome.reason is Reason.INTERRUPTED:
        if outcome.crashed:
            crashes += 1
        final = crashes >= MAX_CRASHES or policy.get("on_interrupt") == "fail"
        return Transition(State.FAILED if final else State.QUEUED, failures, crashes)
    if failures >= policy.get("retries", 0):
        return Transition(State.FAILED, failures + 1, crashes)
    delay = retry_delay(policy.get("retry_delay", RETRY_DELAY), failures, chance)
    return Transition(State.QUEUED, failures + 1, crashes, delay)


def retry_delay(first: float, failures: int, chance: float) -> float:
    """The delay starts at `first` and doubles with each failure, up to an hour. Jitter adds up to a tenth."""
    doubled = first * 2.0 ** min(failures, 64)
    return min(doubled, max(first, MAX_RETRY_DELAY)) * (1 + JITTER * chance)
