"""Nested blocks and commit callbacks, on both engines."""

import time
import weakref
from functools import partial

import pytest
from stores import add, counts

from ptaskd.errors import StoreBusy
from ptaskd.store.transaction import Access


def test_an_inner_block_joins_the_outer_transaction(store):
    with store.transaction() as outer, store.snapshot() as reader, store.unlocked_transaction() as writer:
        assert outer is reader is writer
        assert outer.access is Access.WRITE


@pytest.mark.parametrize("outer", ["snapshot", "unlocked_transaction"])
def test_a_write_cannot_join_a_transaction_that_has_no_lock(store, outer):
    with getattr(store, outer)(), pytest.raises(RuntimeError, match="cannot join"):
        add(store)
    assert counts(store) == {}


def test_a_durable_write_makes_the_outer_transaction_durable(store):
    with store.transaction() as outer:
        store.changes.set_paused(["other"], True)
    assert outer.access is Access.DURABLE_WRITE


def test_a_callback_runs_after_the_outermost_commit(store):
    other, seen = store.again(), []
    with store.transaction():
        with store.transaction() as inner:
            inner.on_commit(lambda: seen.append(counts(other)))
        add(store)
    assert seen == [{"queued": 1}]


def test_a_callback_does_not_keep_its_transaction_alive(store):
    with store.transaction() as transaction:
        transaction.on_commit(partial(id, transaction))
    reference = weakref.ref(transaction)
    del transaction
    assert reference() is None


def test_a_callback_does_not_run_after_a_rollback(store):
    seen = []
    with pytest.raises(KeyError), store.transaction() as transaction:
        transaction.on_commit(lambda: seen.append(1))
        raise KeyError
    add(store)
    assert seen == []


def test_a_callback_that_fails_leaves_the_commit_and_frees_the_lock(store):
    with pytest.raises(KeyError), store.transaction() as transaction:
        add(store)
        transaction.on_commit({}.popitem)
    assert add(store.again(timeout=5)) == 2


def test_a_callback_runs_under_the_lock_on_sqlite(open_store):
    store, other = open_store(), open_store(timeout=0.01)
    with pytest.raises(StoreBusy), store.transaction() as transaction:
        transaction.on_commit(lambda: add(other))


def test_a_transaction_knows_when_it_began(store):
    before = time.clock_gettime(time.CLOCK_BOOTTIME)
    with store.transaction() as transaction:
        add(store)
    assert before <= transaction.began <= time.clock_gettime(time.CLOCK_BOOTTIME)
