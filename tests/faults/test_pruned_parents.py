"""Pruning a task that did not succeed never lets a task that needed it run. Pruning one that did blocks nothing."""

import pytest
from stores import FAILURE, SUCCESS, add, draft, everything, only, run_next, show

from ptaskd.errors import NoSuchTask, UsageError
from ptaskd.model.task import Selection, State

FAILED = Selection(states=(State.FAILED,))


def prune_as_the_first_release_did(store, task):
    """It left no record of how the task had ended."""
    with store.transaction() as transaction:
        transaction.run("DELETE FROM tasks WHERE id = ?", task)
        transaction.run("DELETE FROM edges WHERE child = ?", task)


def prune_now(store, task):
    assert store.pruning.delete([task]) == [task]


@pytest.fixture(params=[prune_now, prune_as_the_first_release_did])
def prune(request, store):
    return lambda task: request.param(store, task)


def edit(store, task, **given):
    store.changes.edit(only(task), draft(**given).options, lambda old: old)


@pytest.mark.parametrize("cancelled", [False, True])
def test_retry_is_refused_until_the_dependencies_are_edited(store, prune, cancelled):
    store.enqueue.submit([draft(name="a"), draft(after="a"), draft(after=2)])
    if cancelled:
        store.changes.cancel(only(1))
    else:
        run_next(store, FAILURE)
    prune(1)
    edit(store, 2, priority=1)
    for selection in (FAILED, only(2), Selection(ranges=((1, 3),))):
        with pytest.raises(
            UsageError, match=r"task 2: it runs after task 1, which did not succeed .* edit 2 --no-after"
        ):
            store.changes.retry(selection)
    with pytest.raises(UsageError, match="task 3: it runs after task 2, which failed"):
        store.changes.retry(only(3))
    assert run_next(store) is None
    edit(store, 2, after=[])
    assert store.changes.retry(only(2)) == [2, 3]


def test_a_grandchild_is_refused_when_both_tasks_above_it_are_pruned(store, prune):
    store.enqueue.submit([draft(), draft(after=1), draft(after=2)])
    run_next(store, FAILURE)
    prune(1)
    prune(2)
    with pytest.raises(UsageError, match="task 2, which did not succeed"):
        store.changes.retry(FAILED)


def test_a_child_that_was_cancelled_before_its_parent_failed_is_refused(store, prune):
    store.enqueue.submit([draft(), draft(after=1)])
    store.changes.cancel(only(2))
    run_next(store, FAILURE)
    prune(1)
    with pytest.raises(UsageError, match=r"task 1, which .*pruned"):
        store.changes.retry(only(2))


def test_retrying_one_failed_parent_does_not_revive_the_child_of_another(store, prune):
    store.enqueue.submit([draft(), draft(), draft(after=[1, 2])])
    assert (run_next(store, FAILURE), run_next(store, FAILURE)) == (1, 2)
    prune(2)
    assert store.changes.retry(FAILED) == [1]


def test_a_child_that_had_succeeded_is_refused_if_its_parent_failed_since(store):
    store.enqueue.submit([draft(), draft(after=1)])
    assert (run_next(store), run_next(store), store.changes.retry(only(1)), run_next(store, FAILURE)) == (1, 2, [1], 1)
    prune_now(store, 1)
    with pytest.raises(UsageError, match="did not succeed"):
        store.changes.retry(only(2))


@pytest.mark.parametrize("outcome", [SUCCESS, FAILURE])
def test_a_parent_that_had_succeeded_blocks_no_child_that_ran(store, prune, outcome):
    store.enqueue.submit([draft(), draft(after=1)])
    assert (run_next(store), run_next(store, outcome)) == (1, 2)
    prune(1)
    assert (store.changes.retry(only(2)), run_next(store)) == ([2], 2)


def test_a_parent_that_had_succeeded_blocks_no_child_that_never_ran(store):
    store.enqueue.submit([draft(), draft(), draft(after=[1, 2])])
    assert (run_next(store), run_next(store, FAILURE)) == (1, 2)
    prune_now(store, 1)
    assert (store.changes.retry(only(2)), run_next(store), run_next(store)) == ([2, 3], 2, 3)


def test_a_parent_that_only_had_to_end_blocks_nothing(store, prune):
    store.enqueue.submit([draft(), draft(after_any=1)])
    store.changes.cancel(only(1, 2))
    prune(1)
    assert (store.changes.retry(only(2)), run_next(store)) == ([2], 2)


def test_a_range_may_have_gaps_only_where_tasks_succeeded(store):
    store.enqueue.submit([draft()] * 7)
    for outcome in (SUCCESS, SUCCESS, SUCCESS, FAILURE, FAILURE, SUCCESS, SUCCESS):
        run_next(store, outcome)
    assert store.pruning.delete([2, 4, 5, 6]) == [2, 4, 5, 6]
    for span, culprit in [("1-7", 4), ("3-4", 4), ("5-7", 5)]:
        with pytest.raises(NoSuchTask, match=f"task {culprit} did not succeed and was pruned"):
            add(store, after=span)
    assert show(store, add(store, after=["1-3", "6-7"])).after == [1, 3, 7]
    assert show(store, add(store, after_any="1-7")).after == [1, 3, 7]
    with pytest.raises(NoSuchTask, match="task 4 did not succeed"):
        edit(store, 9, after="1-7")
    store.enqueue.ingest("stream", 1, [draft(after="1-7")])
    assert everything(store)[-1].reason == "rejected"
