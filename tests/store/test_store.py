"""The store's contract. Every test runs on both engines."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import until
from stores import (
    CRASH,
    FAILURE,
    STOPPED,
    SUCCESS,
    add,
    advance,
    claim_next,
    counts,
    draft,
    everything,
    only,
    run_next,
    show,
)

from ptaskd.errors import NoSuchTask, StoreBusy, StoreError, UsageError
from ptaskd.model.task import ENDED, MAX_ID, Outcome, Selection, State
from ptaskd.report.obstacles import describe_obstacle


def drain(store):
    return list(iter(lambda: run_next(store), None))


def edit(store, task, **given):
    return store.changes.edit(only(task), draft(**given).options, lambda old: old)


def test_a_task_goes_from_queued_through_running_to_its_end(store):
    task = add(store, b"echo hi", name="greet")
    assert counts(store) == {"queued": 1}
    claim = claim_next(store, 3)
    assert (claim.id, claim.attempt, claim.worker, claim.command) == (task, 1, 3, b"echo hi")
    assert counts(store) == {"running": 1}
    assert store.attempts.running() == [claim]
    assert store.attempts.finish(claim, Outcome(None, None, 0, None, 0.25, 1 << 40)) is State.SUCCEEDED
    ended = show(store, task)
    assert (ended.state, ended.exit_code, ended.attempts, ended.worker, ended.name) == ("succeeded", 0, 1, 3, "greet")
    assert ended.submitted_at <= ended.started_at <= ended.finished_at
    assert [(each.cpu_time, each.peak_memory) for each in store.queries.attempts(ended)] == [(0.25, 1 << 40)]


def test_bytes_and_text_are_kept_exactly(store):
    raw, name = bytes(range(256)) * 4096, "'; DROP TABLE tasks; -- ? $1 %s \\ é \U0001f600"
    task = add(store, raw, name=name, unique=name, env={"A": "\udce9"})
    claim = claim_next(store, 1)
    assert (claim.command, claim.options["env"]) == (raw, {"A": "\udce9"})
    store.attempts.finish(claim, FAILURE._replace(error="a\0b\udce9", stdout=raw, stderr=b""))
    [output] = store.queries.outputs([task])
    assert (output.stdout, output.stderr, show(store, task).error) == (raw, b"", "a\\x00b\\xe9")
    assert store.queries.select(Selection(name=name)) == [task]


def test_the_largest_values_fit(store):
    stray = "".join(chr(0xDC80 + index * index % 127) for index in range(512))
    task = add(store, name=stray, unique=stray, priority=-(10**9), retries=10**9)
    assert store.queries.select(Selection(ranges=((1, MAX_ID),))) == [task]
    with pytest.raises(NoSuchTask):
        store.queries.select(only(MAX_ID))
    assert [each.oldest_ready > 0 for each in store.stats.queues()] == [True, False]


def test_names_match_by_code_point(store):
    ids = {name: add(store, name=name) for name in ["a", "A", "a-1", "a 2", "ab", "aé", "b"]}
    assert store.queries.select(Selection(name="a*")) == [ids[name] for name in ["a", "a-1", "a 2", "ab", "aé"]]
    assert store.queries.select(Selection(name="A")) == [ids["A"]]


def test_priority_then_id_decides_across_queues(store):
    for priority, queue in [(0, "other"), (5, "default"), (0, "default"), (5, "other"), (-1, "default")]:
        add(store, priority=priority, queue=queue)
    assert drain(store) == [2, 4, 1, 3, 5]


def test_ids_are_not_used_again(store):
    add(store)
    drain(store)
    assert store.pruning.delete([1]) == [1]
    assert (add(store), store.pruning.deleted([1, 2, 3])) == (2, [1])


def test_a_bulk_submit_keeps_its_order(store):
    commands = [b"echo %d" % number for number in range(2077)]
    assert store.enqueue.submit(map(draft, commands)) == list(range(1, 2078))
    assert [task.command.encode() for task in everything(store)] == commands


def test_submit_is_all_or_nothing(store):
    with pytest.raises(NoSuchTask):
        store.enqueue.submit([*[draft()] * 2500, draft(after=9999)])
    assert (counts(store), add(store)) == ({}, 1)


def test_ingest_commits_the_position_with_the_tasks_and_rejects_what_submit_refuses(store):
    with pytest.raises(KeyError), store.transaction():
        store.enqueue.ingest("stream", 5, [draft()])
        raise KeyError
    assert (store.enqueue.position("stream"), counts(store)) == (0, {})
    store.enqueue.ingest("stream", 1 << 40, [draft(), draft(after=99), draft(needs={"gpu": 1})])
    assert store.again().enqueue.position("stream") == 1 << 40
    assert [task.reason for task in everything(store)] == [None, "rejected", "rejected"]


def test_a_result_counts_once_and_only_for_the_attempt_that_runs(store):
    task = add(store)
    store.attempts.finish(first := claim_next(store, 1), STOPPED)
    second = claim_next(store, 2)
    assert first.token not in [each.token for each in store.attempts.running()]
    assert store.attempts.finish(first, SUCCESS) is None
    assert store.attempts.finish(second, FAILURE) is State.FAILED
    assert store.attempts.finish(second, SUCCESS) is None
    assert (counts(store), len(store.queries.attempts(show(store, task)))) == ({"failed": 1}, 2)


def test_retries_and_crashes_are_counted_apart(store):
    task = add(store, retries=1, retry_delay=0)
    for outcome in [CRASH, STOPPED, STOPPED, FAILURE, CRASH, CRASH]:
        assert run_next(store, outcome) == task
    assert (show(store, task).reason, run_next(store)) == ("interrupted", None)


def test_a_delayed_task_waits_for_its_timer(store):
    add(store, delay="1h")
    claimable, wait = advance(store)
    assert not claimable and 3500 < wait <= 3600
    soon = add(store, delay="20ms")
    until(lambda: advance(store)[0])
    assert drain(store) == [soon]


def test_a_unique_key_is_held_while_its_task_is_open(store):
    assert store.enqueue.submit([draft(unique="k"), draft(unique="k")]) == [1, 1]
    claim = claim_next(store, 1)
    assert add(store, unique="k") == 1
    store.attempts.finish(claim, FAILURE)
    assert add(store, unique="k") == 2
    with pytest.raises(UsageError, match="unique key"):
        store.changes.retry(only(1))


def test_pause_limit_and_rate_hold_back_only_their_queue(new_store):
    store = new_store(queues={"held": {}, "one": {"limit": 1}, "slow": {"rate": "1/h"}})
    store.changes.set_paused(["held"], True)
    for queue in ["held", "one", "one", "slow", "slow", "default"]:
        add(store, queue=queue)
    claims = list(iter(lambda: claim_next(store, 1), None))
    assert [claim.id for claim in claims] == [2, 4, 6]
    for task, word in [(1, "paused"), (3, "limit"), (5, "rate")]:
        assert word in describe_obstacle(store.obstacles(show(store, task))[0])
    with store.transaction():
        store.attempts.finish(claims[0], SUCCESS)
        assert claim_next(store, 1).id == 3
    store.changes.set_paused(["held"], False)
    assert drain(store) == [1]


def test_resources_are_granted_and_come_back(new_store):
    store = new_store(resources={"gpu": {"items": ["0", "1"]}})
    for count in (1, 2, 1):
        add(store, needs={"gpu": count})
    first = claim_next(store, 1)
    assert (first.grants, claim_next(store, 2)) == ({"gpu": ["0"]}, None)
    with store.transaction():
        store.attempts.finish(first, SUCCESS)
        assert claim_next(store, 1).grants == {"gpu": ["0", "1"]}


@pytest.mark.parametrize("cause", ["dependent", "requeue", "arrival"])
def test_a_claim_sees_what_its_own_transaction_made_ready(store, cause):
    add(store, priority=1)
    add(store)
    claim = claim_next(store, 1)
    if cause == "dependent":
        add(store, after=1, priority=1)
    with store.transaction():
        store.attempts.finish(claim, STOPPED if cause == "requeue" else SUCCESS)
        if cause == "arrival":
            store.enqueue.ingest("stream", 1, [draft(priority=1)])
        assert claim_next(store, 1).id == (1 if cause == "requeue" else 3)


def test_failure_passes_down_after_but_not_after_any_and_retry_undoes_it(store):
    store.enqueue.submit([draft(name="a"), draft(after="a"), draft(after=2), draft(after_any=3)])
    assert (run_next(store, FAILURE), drain(store)) == (1, [4])
    assert [task.reason for task in everything(store)] == ["exit", "dependency", "dependency", None]
    assert store.changes.retry(only(1), dry_run=True) == [1, 2, 3]
    assert drain(store) == []
    assert store.changes.retry(only(1)) == drain(store) == [1, 2, 3]


def test_cancel_ends_queued_tasks_and_marks_running_ones(store):
    store.enqueue.submit([draft(retries=5), draft(), draft(after=2)])
    claim = claim_next(store, 7)
    assert store.changes.cancel(only(1, 2)) == [1, 2]
    assert store.requests.pending() == [(0, 7, claim.token, "cancel", None)]
    store.attempts.finish(claim, STOPPED)
    assert [task.state for task in everything(store)] == ["cancelled", "cancelled", "failed"]


def test_edit_moves_a_task_and_refuses_a_cycle(store):
    store.enqueue.submit([draft(), draft(after=1), draft()])
    with pytest.raises(UsageError, match="wait for itself"):
        edit(store, 1, after=2)
    with pytest.raises(UsageError, match="task 1 cannot run after task 2"):
        store.changes.edit(only(1, 3), {"after": [(2, 2)]}, lambda old: old)
    edit(store, 1, after=3, queue="other")
    assert {each.name: each.counts["queued"] for each in store.stats.queues()} == {"default": 2, "other": 1}
    assert drain(store) == [3, 1, 2]


def test_prune_and_expire_keep_what_an_open_task_follows(store):
    store.enqueue.submit([draft(), draft(), draft(), draft(after=1, delay="1h")])
    assert [run_next(store, each) for each in (SUCCESS, SUCCESS, FAILURE)] == [1, 2, 3]
    assert store.pruning.expired(3600)[0] == []
    assert store.pruning.expired(0)[0] == [2]
    assert store.pruning.delete([1, 2, 3, 4]) == [2, 3]
    assert counts(store) == {"queued": 1, "succeeded": 1}


def test_a_mark_parts_earlier_endings_from_later_ones(store):
    store.enqueue.submit([draft()] * 3)
    run_next(store)
    _, mark = store.queries.mark()
    run_next(store, FAILURE)
    assert store.queries.ended_since(mark, ENDED) == [2]
    assert [task.id for task in store.queries.next_and_latest(1, 1)] == [2, 3]


def test_each_ending_puts_an_event_in_the_outbox(new_store):
    store = new_store(on_finish="cat")
    store.enqueue.submit([draft(), draft(after=1)])
    run_next(store, FAILURE)
    letters = [store.outbox.take(60), store.outbox.take(60)]
    assert [json.loads(event.payload)["reason"] for event in letters] == ["exit", "dependency"]
    assert 0 < store.outbox.take(60) <= 60
    for event in letters:
        store.outbox.discard(event)
    assert store.outbox.take(60) is None


def test_a_snapshot_sees_one_moment_and_holds_up_no_writer(store):
    other = store.again()
    add(other)
    with store.snapshot():
        before = counts(store)
        add(other)
        assert counts(store) == before == {"queued": 1}
    assert counts(store) == {"queued": 2}


def test_a_writer_with_a_timeout_gives_up_on_a_held_lock(store):
    other = store.again(timeout=0.05)
    with store.transaction():
        add(store)
        with pytest.raises(StoreBusy):
            add(other)
    assert add(other) == 2


def test_claims_from_several_connections_never_overlap(store):
    store.enqueue.submit([draft()] * 200)
    with ThreadPoolExecutor() as threads:
        shares = list(threads.map(drain, [store.again() for _ in range(4)]))
    assert sorted(task for share in shares for task in share) == list(range(1, 201))
    assert counts(store) == {"succeeded": 200}


def test_a_store_from_a_newer_release_is_refused(store):
    with store.transaction() as transaction:
        transaction.run("UPDATE meta SET value = '999' WHERE name = 'version'")
    with pytest.raises(StoreError, match=r"newer release.*upgrade"):
        counts(store.again())


@pytest.mark.timeout(400)
def test_a_chain_ten_thousand_deep(store):
    store.enqueue.submit([draft(), *(draft(after=parent) for parent in range(1, 10_000))])
    assert store.queries.waits_for([10_000], 1)
    assert (run_next(store), run_next(store, FAILURE)) == (1, 2)
    assert counts(store) == {"succeeded": 1, "failed": 9999}
    assert len(store.changes.retry(only(2))) == 9999
    assert (claim_next(store, 1).id, claim_next(store, 2)) == (2, None)


def test_a_task_with_ten_thousand_parents(store):
    store.enqueue.submit([draft(name="part")] * 10_000)
    last = add(store, after_any="part", priority=1)
    assert show(store, last).after == list(range(1, 10_001))
    assert "9992 more" in describe_obstacle(store.obstacles(show(store, last))[0])
    store.changes.cancel(Selection(ranges=((3, 10_000),)))
    assert drain(store) == [1, 2, last]
