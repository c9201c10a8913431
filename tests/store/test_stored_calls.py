"""Calls of Python functions in the store: their payloads, their values, and how a caller follows them."""

import os
import select
import time
from pathlib import Path

import pytest
from harness import WAIT_LIMIT, until
from stored_calls import drafts, finish_next, leftovers, submit
from stores import FAILURE, add, claim_next, dispatch, only, show, steps, value

from ptaskd.errors import StoreError, UsageError
from ptaskd.ipc import slot_notes
from ptaskd.ipc.log import Log
from ptaskd.ipc.slots import Slots
from ptaskd.model.calls import decode_call
from ptaskd.model.task import Outcome
from ptaskd.pool import retention
from ptaskd.pool.pool import Pool
from ptaskd.pool.supervisor import recovery
from ptaskd.store import blobs, calls

LARGE = os.urandom(100_000)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(blobs, "CHUNK_SIZE", 7000)


def prune(store, ids):
    return retention.prune(store._paths, store, ids)


def test_a_call_shows_its_label_and_reaches_a_worker_whole(store):
    [task] = submit(store, b"\0small\xff")
    assert show(store, task).command == "train(0.1, seed=2)"
    assert "command_base64" not in show(store, task).to_json()
    claim = claim_next(store, 1)
    call = decode_call(claim.command)
    assert call.arguments == b"\0small\xff"
    assert Path(store.payloads.local_path(call.function)).read_bytes() == b"function"
    assert Path(store.payloads.local_path(claim.options["function"]["setup"])).read_bytes() == b"setup"


def test_a_payload_is_stored_once_and_goes_with_its_last_task(store):
    first, second = submit(store, LARGE, b"x")
    [third] = submit(store, LARGE, keys=b"key")
    assert value(store, "SELECT count(*) FROM blobs") == 1
    digest = decode_call(finish_next(store, b"one").command).arguments
    finish_next(store, b"two")
    assert prune(store, [first, second]) == [first, second]
    assert Path(store.again().payloads.local_path(digest)).read_bytes() == LARGE
    finish_next(store, b"three")
    assert list(store.calls.successes()) == [(third, b"key")]
    prune(store, [third])
    assert leftovers(store) == []


def test_a_function_outlives_all_but_one_of_many_tasks(store):
    ids = submit(store, *[b"x"] * 250)
    assert value(store, "SELECT count(*) FROM payload_uses") == 6
    store.calls.cancel_unstarted(ids)
    prune(store, ids[:150] + ids[151:])
    assert value(store, "SELECT count(*) FROM payloads") == 2
    prune(store, ids)
    assert leftovers(store) == []


def test_a_payload_that_is_pruned_during_a_submit_is_written_again(store, monkeypatch):
    ids = store.calls.cancel_unstarted(submit(store, LARGE))
    upload, other = store.payloads._upload, store.again()
    monkeypatch.setattr(store.payloads, "_upload", lambda durable: (upload(durable), prune(other, ids)))
    submit(store, LARGE)
    assert Path(store.payloads.local_path(decode_call(claim_next(store, 1).command).arguments)).read_bytes() == LARGE


def test_a_refused_submit_leaves_nothing(store):
    with pytest.raises(UsageError, match="no resource"):
        submit(store, LARGE, needs={"gpu": 1})
    assert leftovers(store) == []


def test_trying_out_a_submit_raises_its_error_and_adds_nothing(store):
    with pytest.raises(UsageError, match="no resource"):
        store.enqueue.try_out(drafts(store, LARGE, needs={"gpu": 1}))
    store.enqueue.try_out(drafts(store, LARGE))
    assert (store.queries.last_id(), leftovers(store)) == (0, [])


def test_the_upload_of_a_killed_caller_is_kept_for_a_while_and_then_freed(store):
    store.payloads.put([LARGE])
    store.payloads._upload(durable=False)
    prune(other := store.again(), [])
    assert "blobs" in leftovers(store)
    with store.transaction() as transaction:
        transaction.run("UPDATE blobs SET expires_at = expires_at - ?", blobs.UPLOAD_LASTS + 1)
    prune(other, [])
    assert leftovers(store) == []


def test_a_payload_above_the_limit_is_refused_without_being_read(store):
    with pytest.raises(UsageError, match="the limit is 16 GiB"):
        store.payloads.put([bytes(1 << 24)] * 1025)


def test_large_data_travels_between_hosts_while_another_writer_has_the_lock(open_store, url):
    caller, worker, busy = (open_store(name, store=url, host=name) for name in ("caller", "worker", "busy"))
    worker.join()
    [task] = submit(caller, LARGE)
    claim, ticks = claim_next(worker, 1), []
    (result := Path(worker._paths.call_result(task, claim.token))).parent.mkdir(parents=True)
    result.write_bytes(LARGE[::-1])
    with busy.transaction() as transaction:
        assert transaction.now
        path = worker.payloads.local_path(decode_call(claim.command).arguments, lambda: ticks.append(1))
        with pytest.raises(ZeroDivisionError):
            worker.payloads.publish_result(task, claim.token, lambda: 1 / 0)
        worker.payloads.publish_result(task, claim.token, lambda: ticks.append(1))
    assert (Path(path).read_bytes(), len(ticks)) == (LARGE, 15 + 14)
    worker.attempts.finish(claim, Outcome(exit_code=0))
    [ending] = caller.calls.endings([task])
    assert caller.calls.open_value(ending).read() == LARGE[::-1]
    half_read = caller.calls.open_value(ending)
    prune(worker, [task])
    with pytest.raises(StoreError, match="pruned"):
        half_read.read()
    assert caller.calls.open_value(ending) is None
    assert leftovers(worker) == []


def test_a_watcher_sees_each_ending_once_and_only_the_latest_value(store, monkeypatch):
    monkeypatch.setattr(calls, "_ENDINGS_PER_LOOK", 3)
    watcher = store.calls.watch()
    first, *rest = ids = submit(store, *[b"x"] * 9)
    add(store)
    claim = claim_next(store, 1)
    assert watcher.look(set(ids)) == ([first], [], [], False)
    store.attempts.finish(claim, FAILURE._replace(value=b"error", stdout=b"text", stderr=b""))
    assert store.calls.cancel_unstarted([*ids, 10]) == [*rest, 10]
    looks = [watcher.look(set(ids)) for _ in range(5)]
    assert [look.more for look in looks] == [True, True, True, False, False]
    endings = [each for look in looks for each in look.ended]
    assert [each.task for each in endings] == ids
    assert endings[:2] == [(first, "failed", "exit", claim.token, b"error", True), (2, "cancelled", *[None] * 3, False)]
    store.changes.retry(only(first))
    claim = finish_next(store, None)
    assert watcher.look({first}).ended == [(first, "succeeded", None, claim.token, None, False)]


def test_a_watcher_that_is_behind_names_pruned_tasks_once_it_has_caught_up(store, monkeypatch):
    monkeypatch.setattr(calls, "_ENDINGS_PER_LOOK", 2)
    watcher = store.calls.watch()
    ids = submit(store, *[b"x"] * 6)
    for _ in ids:
        finish_next(store, b"value")
    prune(store, [1])
    assert [watcher.look(set(ids)).pruned for _ in range(4)] == [[], [], [1], []]


def test_a_watcher_names_the_tasks_that_were_pruned_before_it_looked(store):
    watcher = store.calls.watch()
    first, second, _ = ids = submit(store, b"x", b"y", b"z")
    finish_next(store, b"one")
    finish_next(store, b"two")
    prune(store, [first])
    progress = watcher.look(set(ids))
    assert (progress.pruned, [each.task for each in progress.ended]) == ([first], [second])


def test_a_look_costs_the_same_however_many_calls_are_open_or_done(open_store):
    costs = []
    for count in (10, 2000):
        store = open_store(f"pool-{count}")
        watcher, ids = store.calls.watch(), set(submit(store, *[b"x"] * 2 * count))
        store.calls.cancel_unstarted(range(count, 2 * count))
        while watcher.look(ids).more:
            pass
        finish_next(store, b"one")
        costs.append(steps(store, lambda _: watcher.look(ids)))  # noqa: B023
    assert costs[0] == costs[1]


def test_every_listener_is_woken_by_each_ending(store):
    submit(store, b"x", b"y")
    listeners = [store.again() for _ in range(2)]

    def wakes_all(change, *arguments):
        for listener in listeners:
            value(listener, "SELECT 1")  # a server sends every earlier notification before the end of this reply
        descriptors = [until(listener._database.listen_for_calls) for listener in listeners]
        assert not select.select(descriptors, [], [], 0)[0]
        result = change(*arguments)
        assert all(select.select([descriptor], [], [], WAIT_LIMIT)[0] for descriptor in descriptors)
        return result

    for _ in range(2):
        claim = wakes_all(claim_next, store, 1)
        wakes_all(store.attempts.finish, claim, FAILURE)


@pytest.fixture
def reserving(open_store):
    """A store with 500 calls, of which the first runs and the next hundred or so are reserved."""
    (store := open_store()).join()
    store.reservations.take_over(is_in_use=False)
    submit(store, *[b"x"] * 500)
    later = time.clock_gettime(time.CLOCK_BOOTTIME) + 3600  # so that the rate does not decay before the dispatch
    store.scoreboard.note_dispatch(later, 2000.0, 0.0)
    assert dispatch(store, own_worker=1, may_reserve=True).reserved
    return store


def test_cancel_unstarted_spares_a_reserved_task_that_a_worker_has_taken(reserving):
    store, ids = reserving, list(range(1, 501))
    assert store.scoreboard.report_and_take(2, None, close=False, take=True).id == 2
    assert store.calls.cancel_unstarted([500]) == [500]
    assert store.scoreboard.has_entries()
    assert store.calls.cancel_unstarted(ids) == ids[2:-1]
    assert not store.scoreboard.has_entries()


def test_keep_leaves_the_caller_time_to_fetch_a_result(store):
    submit(store, b"x")
    command = add(store)
    finish_next(store, b"one")
    finish_next(store, None)
    due, wait = store.pruning.expired(keep=0)
    assert due == [command]
    assert 0 < wait <= 10


def test_a_submit_closes_the_ready_list_only_to_go_ahead_of_it(reserving):
    submit(reserving, b"x")
    assert reserving.scoreboard.has_entries()
    submit(reserving, b"x", priority=1)
    assert not reserving.scoreboard.has_entries()


@pytest.mark.parametrize("result", [b"small", LARGE], ids=["small", "large"])
def test_recovery_gives_other_hosts_the_value_that_a_worker_left_in_its_slot(open_store, url, result):
    caller, worker = (open_store(name, store=url, host=name) for name in ("caller", "worker"))
    worker.join()
    [task] = submit(caller, b"x")
    claim, slots = claim_next(worker, 1), Slots(paths := worker._paths)
    (file := Path(paths.call_result(task, claim.token))).parent.mkdir(parents=True)
    file.write_bytes(result)
    Path(paths.slots, "1").touch()
    slot_notes.Writer(slots, 1).ended(claim.token, Outcome(exit_code=0, value=result))
    assert recovery.recover(Pool(paths, worker._settings, Log(paths.log)), worker, slots, 1, [claim])
    [ending] = caller.calls.endings([task])
    with caller.calls.open_value(ending) as stored:
        assert (ending.state, stored.read()) == ("succeeded", result)
