"""Searching and paging on both stores, compared with filtering all tasks in Python."""

from fnmatch import fnmatchcase
from functools import partial

import pytest
from stores import FAILURE, SUCCESS, add, draft, everything, only, run_next, show, steps

from ptaskd.model.task import Reason, State
from ptaskd.store import sweeps, task_pages
from ptaskd.store.task_pages import TaskFilter

NAMES = ["train", "train-1", "Train-2", "50%_!", "a[1]", None, "train"]
FILTERS = [
    TaskFilter(),
    *(TaskFilter(state=state) for state in State),
    *(TaskFilter(name=name) for name in ("train", "train*", "*-?", "[tT]rain-*", "50%_!", "5*_!", "a[1]", "none*")),
    TaskFilter(name="train", state=State.FAILED),
    TaskFilter(name="train*", state=State.SUCCEEDED),
    TaskFilter(name="train", queue="other"),
    TaskFilter(queue="other"),
    TaskFilter(reason=Reason.EXIT, exit_code=1),
    TaskFilter(reason=Reason.TIMEOUT),
    TaskFilter(signal=9),
    TaskFilter(host="here"),
    TaskFilter(parent=1),
    TaskFilter(parent=1, name="train*"),
    TaskFilter(child=31),
    TaskFilter(child=31, state=State.FAILED),
]


@pytest.fixture
def filled(new_store):
    """Tasks 2 to 30 run after 1 and before 31. Their priorities make them end in another order than their ids."""
    store = new_store(host="here", queues={"other": {}})
    add(store)
    queues = ["default", "other"]
    store.enqueue.submit(
        [draft(name=NAMES[n % 7], queue=queues[n % 2], priority=n % 4, after=1) for n in range(29)], durable=False
    )
    add(store, after_any="2-30")
    store.ended = [run_next(store, FAILURE if n % 3 == 1 else SUCCESS) for n in range(18)]
    store.ended += store.changes.cancel(only(store.queries.still_open(range(1, 31))[0]))
    return store


def matching(store, wanted):
    tasks = everything(store)
    columns = ("state", "queue", "reason", "exit_code", "signal", "host")
    ids = [
        task.id
        for task in tasks
        if all(getattr(wanted, column) in (None, getattr(task, column)) for column in columns)
        and (wanted.name in (None, task.name) or (task.name and fnmatchcase(task.name, wanted.name)))
        and wanted.parent in (None, *task.after)
        and (not wanted.child or task.id in tasks[wanted.child - 1].after)
    ]
    return sorted(ids, key=store.ended.index) if wanted.is_by_ending else ids


def walk(store, wanted, descending):
    pages, start = [], None
    while start or not pages:
        pages.append(task_pages.find(store, wanted, 4, start, descending))
        start = pages[-1].rest
    return pages


@pytest.mark.parametrize("bound", [10, 1000])
def test_pages_have_each_matching_task_once_and_in_order(filled, monkeypatch, bound):
    for name in ("MOST_SEARCHED", "_MOST_LOOKED_UP", "_MOST_GLOB_CANDIDATES", "_MOST_SORTED"):
        monkeypatch.setattr(task_pages, name, bound)
    gave_up = False
    for wanted in FILTERS:
        expected = matching(filled, wanted)
        for descending in (False, True):
            pages = walk(filled, wanted, descending)
            found = [task for page in pages for _, task in page.positions]
            assert found == (expected[::-1] if descending else expected), wanted
            assert all(len(page.positions) == 4 or page.gave_up for page in pages[:-1]), wanted
            gave_up |= any(page.gave_up for page in pages)
    assert gave_up == (bound == 10)


def test_glob_with_a_rare_start_finds_old_tasks_at_once(store, monkeypatch):
    monkeypatch.setattr(task_pages, "MOST_SEARCHED", 5)
    store.enqueue.submit([draft(name="old-b"), draft(name="old-a"), *[draft(name="new")] * 20], durable=False)
    assert walk(store, TaskFilter(name="old-*"), descending=True) == [([(0, 2), (0, 1)], None, False)]


@pytest.mark.parametrize("wanted", [TaskFilter(), TaskFilter(state=State.QUEUED), TaskFilter(name="train")])
def test_deep_page_reads_no_more_than_an_early_one(open_store, wanted):
    store = open_store()
    store.enqueue.submit([draft(name="train")] * 1000, durable=False)
    early, deep = (steps(store, partial(page_after, task, wanted)) for task in (10, 900))
    assert deep <= early < 1000


def page_after(task, wanted, store):
    assert task_pages.find(store, wanted, 2, (0, task), descending=False).positions == [(0, task + 1), (0, task + 2)]


def test_relatives_and_sweeps_are_counted(filled):
    with filled.snapshot() as transaction:
        assert [task_pages.count_relatives(transaction, task) for task in (1, 2, 31)] == [(0, 29), (1, 1), (29, 0)]
        assert task_pages.count_open_parents(transaction, [31]) == {31: 11}
        found = [(sweep.name, sweep.size) for sweep in sweeps.find_sweeps(transaction)]
    assert found == [("train", 9), ("a[1]", 4), ("50%_!", 4), ("Train-2", 4), ("train-1", 4)]


def test_excerpt_has_the_start_of_a_command_and_the_first_parents(store):
    parents = [add(store) for _ in range(3)]
    task = add(store, b"echo \xff and more", after=parents)
    [excerpt] = store.queries.excerpts([task, 99], longest_command=6, most_parents=2)
    assert (excerpt.command, excerpt.after) == ("echo \udcff", parents[:2])
    assert show(store, task).after == parents
