"""What `last` and `since` select, in each engine."""

import os

import pytest
from stores import FAILURE, add, draft, run_next, show, steps, value

from ptaskd.errors import NoSuchTask
from ptaskd.model.task import Selection, State
from ptaskd.store import names


def submit(store, *drafts):
    return store.enqueue.submit(drafts, durable=False, as_last=True)


def last(store):
    with store.snapshot() as transaction:
        return store.queries.select(names.resolve(transaction, Selection(names=("last",)), store.hosts.submitter))


def test_last_includes_the_holder_of_a_unique_key(store):
    submit(store, draft(unique="key"), draft())
    assert submit(store, draft(), draft(unique="key"), draft(unique="key")) == [3, 1, 1]
    assert last(store) == [1, 3]
    assert show(store, add(store, after="last")).after == [1, 3]


def test_many_tasks_are_recorded_as_one_run(store):
    submit(store, *[draft()] * 1000)
    assert value(store, f"SELECT value FROM meta WHERE name = 'last {store.hosts.submitter}'") == "[[1, 1000]]"


def test_task_named_last_wins(store):
    add(store, name="last")
    submit(store, draft())
    assert last(store) == [1]
    assert show(store, add(store, after="last")).after == [1]


def test_refused_submit_leaves_last_alone_and_an_empty_one_does_not(store):
    submit(store, draft())
    with pytest.raises(NoSuchTask):
        submit(store, draft(), draft(after=99))
    assert last(store) == [1]
    submit(store)
    with pytest.raises(NoSuchTask, match="added no task"):
        last(store)


def test_pruned_tasks_drop_out_but_a_pruned_failure_is_not_forgotten(store):
    submit(store, draft(), draft(), draft())
    store.pruning.delete([run_next(store)])
    assert last(store) == [2, 3]
    store.pruning.delete([run_next(store, FAILURE)])
    with pytest.raises(NoSuchTask, match="task 2 of your latest submit did not succeed"):
        add(store, after="last")
    store.pruning.delete([run_next(store)])
    for use in (last, lambda store: add(store, after_any="last")):
        with pytest.raises(NoSuchTask, match="have been pruned"):
            use(store)


def test_each_user_has_a_last(store, monkeypatch):
    submit(store, draft())
    other = os.geteuid() + 1
    with monkeypatch.context() as patch:
        patch.setattr("ptaskd.store.hosts.Hosts.submitter", f"{other}@")
        submit(store, draft())
        assert last(store) == [2]
    assert last(store) == [1]


def test_each_host_of_a_shared_store_has_a_last(store):
    elsewhere = store.again(host="elsewhere")
    submit(store, draft())
    submit(elsewhere, draft())
    assert (last(store), last(elsewhere)) == ([1] if store.is_shared else [2], [2])


def test_line_from_a_fifo_has_no_last(store):
    submit(store, draft())
    store.enqueue.ingest("stream", 1, [draft(after="last")])
    assert show(store, 2).reason == "rejected"


def add_history(store, count, recent):
    """Add successes, of which the last `recent` have just ended and the others a day ago."""
    ids = store.enqueue.submit([draft(name="old")] * count, durable=False)
    with store.transaction() as transaction:
        transaction.run(
            f"""UPDATE tasks SET state = 'succeeded', ending = id / 7 + 1,
                finished_at = submitted_at - CASE WHEN id > {ids[-1] - recent} THEN 0 ELSE 86400 END
                WHERE id >= {ids[0]}"""
        )
    return ids[-recent:]


def test_since_selects_open_tasks_and_recent_endings(store):
    queued = add(store)
    recent = add_history(store, 11_000, recent=5_500)
    assert store.queries.select(Selection(since=3600)) == [queued, *recent]
    assert store.queries.select(Selection(since=3600, states=(State.SUCCEEDED,))) == recent
    assert store.queries.select(Selection(since=3600, name="old")) == recent
    assert store.queries.select(Selection(ids=(2, recent[0]), since=3600)) == [recent[0]]


def test_since_reads_no_more_of_a_longer_history(open_store):
    taken = []
    for count in (11_000, 33_000):
        add_history(store := open_store(f"pool-{count}"), count, recent=10)
        taken.append(steps(store, lambda store: store.queries.select(Selection(since=3600))))
    assert taken[1] < taken[0] * 1.1
