"""Globs in `after` cost one pass over the names, and a glob in a selection is not tried under the lock."""

from fnmatch import fnmatchcase

from hypothesis import example, given, settings
from hypothesis import strategies as st
from stores import FAILURE, add, draft, everything, run_next, show, steps

from ptaskd.model.task import Selection
from ptaskd.store import selection
from ptaskd.store.after import Globs


@settings(max_examples=300)
@given(st.sets(st.text("ab*?[]!", min_size=1, max_size=6)), st.text("ab[]", min_size=1, max_size=5))
@example({"[ab]", "*", "?*]", "[*", "*ab*"}, "[ab]")
def test_many_globs_match_what_each_would_alone(globs, name):
    assert sorted(Globs(globs).matching(name)) == sorted(g for g in globs if g == name or fnmatchcase(name, g))


def test_two_hundred_globs_read_the_names_once(open_store):
    store = open_store()
    store.enqueue.submit([draft(name=f"job-{number}-x") for number in range(1, 5001)])
    one = steps(store, lambda each: add(each, after="*-1-x"))
    lines = [draft(after=f"*-{number}-x") for number in range(1, 201)]
    assert steps(store, lambda each: each.enqueue.ingest("stream", 1, lines)) < 2 * one
    assert show(store, 5201).after == [200]


def test_a_name_stands_for_the_same_tasks_in_one_submit_as_in_many(new_store):
    lines = [draft(after="a"), draft(name="a", after=1), draft(after="a*"), draft(name="a"), draft(name="ab")]
    lines += [draft(name="a"), draft(name="a", after=1), draft(after="*"), draft(after="1-99")]
    results = []
    for groups in ([lines], [[line] for line in lines]):
        store = new_store()
        add(store, name="a")
        run_next(store, FAILURE)
        for group in groups:
            store.enqueue.submit(group)
        results.append([(task.after, task.state, task.error) for task in everything(store)])
    assert results[0] == results[1]
    assert [after for after, _, _ in results[0]] == [[], [1], [1], [3], [], [], [], [1], [5, 6, 7], list(range(1, 10))]


def test_others_write_while_a_selection_is_matched(store, monkeypatch):
    store.enqueue.submit([draft(name="a-x"), draft(name="b-x"), draft(name="c")])
    other, matches, ran = store.again(timeout=0.05), selection.matches_name, []

    def match_after_another_has_written(name, glob):
        if not ran:
            ran.append(run_next(other))
        return matches(name, glob)

    monkeypatch.setattr(selection, "matches_name", match_after_another_has_written)
    assert (store.changes.cancel(Selection(name="*-x")), ran) == ([2], [1])
