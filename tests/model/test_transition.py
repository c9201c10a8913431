"""What follows an attempt."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from ptaskd.model.task import Outcome, Reason, State
from ptaskd.model.transition import retry_delay, transition


@given(st.integers(0, 6), st.lists(st.sampled_from(["fail", "stop", "crash"]), min_size=30), st.floats(0, 1))
def test_failures_and_crashes_are_counted_separately(retries, events, chance):
    outcomes = {
        "fail": Outcome(Reason.EXIT),
        "stop": Outcome(Reason.INTERRUPTED),
        "crash": Outcome(Reason.INTERRUPTED, crashed=True),
    }
    failures = crashes = 0
    for count, event in enumerate(events, 1):
        policy = {"retries": retries}
        state, failures, crashes, delay = transition(outcomes[event], policy, failures, crashes, False, chance)
        seen = Counter(events[:count])
        assert (state is State.FAILED) == (seen["fail"] > retries or seen["crash"] == 3)
        if state is State.FAILED:
            break
        assert (delay > 0) == (event == "fail")


@given(st.floats(0.001, 100), st.integers(0, 10_000), st.floats(0, 1))
def test_the_retry_delay_doubles_up_to_its_cap(first, failures, chance):
    plain = min(first * 2 ** min(failures, 40), 3600)
    assert plain <= retry_delay(first, failures, chance) <= plain * 1.1 + 1e-9
