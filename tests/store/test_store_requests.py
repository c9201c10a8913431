"""Requests to attempts and the reason `memory`, as both engines store them."""

from stores import STOPPED, add, claim_next, dispatch, only, run_next, show, value

from ptaskd.model.requests import ENDED_FIRST, Action
from ptaskd.model.task import Outcome, Reason, Selection

MEMORY = Outcome(Reason.MEMORY, "it used too much", signal=9)
KILLED = Outcome(Reason.SIGNAL, "it was killed", signal=9)


def test_a_request_is_for_one_attempt_and_no_later_one(store):
    store.join()
    add(store)
    first = claim_next(store, 1)
    numbers = [store.requests.add([1], Action.SIGNAL, each) for each in (12, 10)]
    assert [(each.token, each.argument) for each in store.requests.pending()] == [(first.token, 12), (first.token, 10)]
    store.attempts.finish(first, STOPPED)
    claim_next(store, 1)
    assert store.requests.pending() == dispatch(store, for_host=True).requests == []
    assert store.requests.progress([1], numbers[0]) == ({1: ENDED_FIRST}, {})


def test_a_host_that_has_left_is_not_waited_for(open_store, url):
    store = open_store(store=url, host="gone")
    store.join()
    add(store)
    claim_next(store, 1)
    store.hosts.leave()
    refusals, waiting = store.requests.progress([1], store.requests.add([1], Action.SUSPEND, None))
    assert ("host gone has been silent" in refusals[1], waiting) == (True, {})


def test_memory_is_a_reason_of_its_own_that_format_1_never_sees(store):
    for outcome in (MEMORY, KILLED):
        add(store)
        run_next(store, outcome)
    assert [show(store, task).reason for task in (1, 2)] == ["memory", "signal"]
    assert store.queries.select(Selection(reasons=(Reason.MEMORY,))) == [1]
    assert store.queries.select(Selection(reasons=(Reason.SIGNAL,))) == [2]
    for table in ("tasks", "attempts"):
        assert value(store, f"SELECT count(*) FROM {table} WHERE reason = 'signal'") == 2

    store.changes.retry(only(1))
    run_next(store, KILLED)
    assert [each.reason for each in store.queries.attempts(show(store, 1))] == ["memory", "signal"]
    assert store.queries.select(Selection(reasons=(Reason.MEMORY,))) == []


def test_pruning_a_task_deletes_its_requests_and_reasons(store):
    add(store)
    claim = claim_next(store, 1)
    store.requests.add([1], Action.SUSPEND, None)
    store.attempts.finish(claim, MEMORY)
    rows = "SELECT (SELECT count(*) FROM requests) + (SELECT count(*) FROM newer_reasons)"
    assert value(store, rows) == 2
    store.pruning.delete([1])
    assert value(store, rows) == 0
