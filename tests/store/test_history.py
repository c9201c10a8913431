"""The queries behind the dashboard's chart, causes and timeline. Every test runs on both engines."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stores import FAILURE, STOPPED, SUCCESS, add, claim_next, draft, only, run_next, steps

from ptaskd.model.history import Window
from ptaskd.model.task import Outcome, Reason
from ptaskd.store import history, timeline

BASE = 1_700_000_000
"""The times in these tests are seconds after this one."""


def attempt(store, start, end, outcome=SUCCESS, worker=1):
    """Run the next task, and move that attempt to the given times."""
    claim = claim_next(store, worker)
    store.attempts.finish(claim, outcome)
    times = "SET started_at = ?, finished_at = ?"
    with store.transaction() as transaction:
        values = float(BASE + start), float(BASE + end), claim.id
        transaction.run(f"UPDATE attempts {times} WHERE task = ? AND number = ?", *values, claim.attempt)
        transaction.run(f"UPDATE tasks {times} WHERE id = ? AND ending > 0", *values)
    return claim.id


def ran(store, *arguments, **options):
    add(store)
    return attempt(store, *arguments, **options)


def throughput(store, *edges):
    with store.snapshot() as transaction:
        return [(bar.succeeded, bar.failed) for bar in history.throughput(transaction, [BASE + 0.0 + e for e in edges])]


def latest_work(store, seconds=3600):
    with store.snapshot() as transaction:
        work = history.latest_work(transaction, seconds)
    return work and (work.start - BASE, work.end - BASE)


def causes(store, most=100):
    with store.snapshot() as transaction:
        found = history.causes(transaction, most)
    return [(each.reason, each.exit_code, each.signal, each.tasks, each.latest_task) for each in found]


def activity(store, start, end, columns=100):
    with store.snapshot() as transaction:
        return timeline.activity(transaction, Window(BASE + 0.0 + start, BASE + 0.0 + end), columns)


def bars(found):
    return sorted((span.task, span.worker, span.outcome, span.start - BASE, span.end - BASE) for span in found.spans)


def test_an_empty_store_has_no_history(store):
    assert throughput(store, 0, 10, 20) == [(0, 0), (0, 0)]
    assert latest_work(store) is None
    assert causes(store) == []
    assert activity(store, 0, 10) == ([], 0, None, None)


def test_each_ended_task_is_counted_in_the_bar_of_its_end(store):
    ends = [(number * number // 7, number % 3 == 0) for number in range(24)]
    for end, fails in ends:
        ran(store, end - 1, end, FAILURE if fails else SUCCESS)

    @given(st.lists(st.integers(-5, 90), min_size=2, max_size=5, unique=True).map(sorted))
    def check(edges):
        inside = [[fails for end, fails in ends if edges[n] <= end < edges[n + 1]] for n in range(len(edges) - 1)]
        assert throughput(store, *edges) == [(each.count(False), each.count(True)) for each in inside]

    check()


def test_a_task_that_was_recorded_late_is_counted_once(store):
    for end in (10, 20, 30, 5, 40, 50):
        ran(store, 0, end)
    assert sum(succeeded for succeeded, _ in throughput(store, *range(0, 70, 7))) == 6


def test_a_failed_attempt_of_a_task_that_succeeds_is_no_failure(store):
    add(store)
    attempt(store, 0, 1, STOPPED)
    attempt(store, 2, 3)
    assert throughput(store, 0, 10) == [(1, 0)]
    assert causes(store) == []


def test_the_latest_work_leaves_out_what_ended_long_before(store):
    ran(store, 0, 10)
    ran(store, 5000, 5010, FAILURE)
    ran(store, 4000, 5020)
    assert latest_work(store) == (4000, 5020)
    assert latest_work(store, 10_000) == (0, 5020)


def test_the_latest_work_includes_earlier_attempts(store):
    add(store)
    for start in (0, 9000, 9020):
        attempt(store, start, start + 10, STOPPED)
    attempt(store, 9040, 9050)
    assert latest_work(store) == (9000, 9050)


@pytest.mark.parametrize("outcome", [STOPPED, FAILURE], ids=["interrupted", "to be retried"])
def test_the_latest_work_includes_attempts_of_tasks_that_are_queued_again(store, outcome):
    ran(store, 0, 10)
    add(store, retries=1)
    attempt(store, 5000, 9000, outcome)
    assert latest_work(store) == (5000, 9000)
    assert latest_work(store, 10_000) == (0, 9000)


def test_cancelling_a_queued_task_is_no_work(store):
    ran(store, 0, 10)
    store.changes.cancel(only(add(store)))
    assert latest_work(store) == (0, 10)


def test_failures_are_grouped_by_reason_and_exit_code_or_signal(store):
    killed = Outcome(Reason.SIGNAL, "killed", None, 9)
    timeouts = [Outcome(Reason.TIMEOUT, "too slow", None, 15), Outcome(Reason.TIMEOUT, "too slow", 143)]
    memory = killed._replace(reason=Reason.MEMORY)
    for outcome in (FAILURE, FAILURE._replace(exit_code=2), killed, memory, *timeouts, FAILURE, FAILURE, SUCCESS):
        add(store)
        run_next(store, outcome)
    assert causes(store) == [
        ("exit", 1, None, 3, 8),
        ("timeout", None, None, 2, 6),
        ("memory", None, None, 1, 4),
        ("signal", None, 9, 1, 3),
        ("exit", 2, None, 1, 2),
    ]
    assert causes(store, most=3) == [("exit", 1, None, 2, 8), ("timeout", None, None, 1, 6)]


def test_the_timeline_has_the_attempts_that_overlap_the_window(store):
    for start, end, worker in ((0, 5, 1), (5, 15, 1), (15, 18, 1), (18, 25, 1), (25, 30, 1), (0, 40, 2)):
        ran(store, start, end, FAILURE if start == 15 else SUCCESS, worker=worker)
    assert bars(activity(store, 10, 20)) == [
        (2, 1, "succeeded", 5, 15),
        (3, 1, "failed", 15, 18),
        (4, 1, "succeeded", 18, 25),
        (6, 2, "succeeded", 0, 40),
    ]


@pytest.mark.parametrize("state", ["queued", "delayed", "running", "succeeded", "cancelled"])
def test_an_earlier_attempt_is_drawn_once_in_every_state_of_its_task(store, state):
    task = add(store, retries=1)
    attempt(store, 1, 2, FAILURE if state == "delayed" else STOPPED, worker=3)
    if state == "running":
        claim_next(store, 1)
    elif state == "succeeded":
        attempt(store, 20, 30)
    elif state == "cancelled":
        store.changes.cancel(only(task))
    assert bars(activity(store, 0, 10)) == [(task, 3, "failed", 1, 2)]


def test_a_running_attempt_lasts_until_now(store):
    task = add(store)
    claim_next(store, 2)
    with store.snapshot() as transaction:
        work = history.latest_work(transaction, 3600)
        [span] = timeline.activity(transaction, work, 100).spans
        assert (span.task, span.worker, span.outcome, span.start, span.end) == (task, 2, "running", *work)
        assert work.end == transaction.now
        assert timeline.activity(transaction, Window(work.end + 1, work.end + 2), 100).spans == []


def test_many_short_attempts_are_joined_and_a_straggler_is_not(store, monkeypatch):
    monkeypatch.setattr(timeline, "_MOST_SINGLE", 5)
    for start in range(20):
        ran(store, start, start + 0.5, FAILURE if start == 3 else SUCCESS)
    ran(store, 0, 20, worker=2)
    found = activity(store, 0, 20, columns=2)
    assert found.joined_below == 10
    joined = [span for span in found.spans if span.attempts > 1]
    assert len(joined) <= 3  # the engines round the edges of a column differently
    assert (sum(span.attempts for span in joined), sum(span.busy for span in joined)) == (19, 9.5)
    single = sorted((span.task, span.outcome, span.busy) for span in found.spans if span.attempts == 1)
    assert single == [(4, "failed", 0.5), (21, "succeeded", 20)]


def test_the_timeline_says_what_it_has_not_read(store, monkeypatch):
    monkeypatch.setattr(timeline, "MOST_TASKS", 10)
    monkeypatch.setattr(timeline, "_FEWEST_AFTER", 4)
    for start in range(20):
        ran(store, start, start + 1)
    straggler = ran(store, 0, 21, worker=2)
    with store.transaction() as transaction:
        transaction.count("default", "run 7")  # an attempt took up to a minute
    whole = activity(store, 0, 30)
    assert (whole.unread_before - BASE, whole.unread_after) == (16, None)
    assert [task for task, *_ in bars(whole)] == [16, 17, 18, 19, 20, straggler]
    early = activity(store, 0, 2.5)
    assert (early.unread_before, early.unread_after - BASE) == (None, 7)
    assert [task for task, *_ in bars(early)] == [1, 2, 3]


def test_the_cost_does_not_grow_with_the_queue(open_store):
    store = open_store()
    ran(store, 0, 1)
    ran(store, 1, 2, FAILURE)

    def read(store):
        return throughput(store, 0, 10), latest_work(store), causes(store), activity(store, 0, 10)

    costs = []
    for _ in range(2):
        store.enqueue.submit([draft()] * 5000, durable=False)
        costs.append(steps(store, read))
    assert costs[1] < costs[0] + 1000
