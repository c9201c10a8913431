"""The scoreboard's invariants, through random work in which any step may be the last of its process."""

import os
import random
import sys
from contextlib import ExitStack, closing

import pytest

from ptaskd.config.paths import Paths
from ptaskd.ipc import journal, scoreboard
from ptaskd.ipc.scoreboard import JournalFull, Scoreboard, encode_entry
from ptaskd.model.task import Assignment, Outcome


class Killed(BaseException):
    pass


@pytest.fixture
def paths(tmp_path):
    (made := Paths(tmp_path)).create()
    return made


@pytest.fixture
def views(paths):
    """The views that a dispatcher and a worker have of one scoreboard."""
    with ExitStack() as stack:
        dispatcher, worker = (stack.enter_context(closing(Scoreboard(paths))) for _ in range(2))
        dispatcher.create()
        worker.require()
        yield dispatcher, worker


def token(task):
    return f"{task:016x}"


def assignment(task):
    return Assignment(task, 1, token(task), "default", "shell", b"x" * (task % 50), "{}", None, None, 0, True)


def entries(tasks):
    return b"".join(encode_entry(assignment(task)) for task in tasks)


def end_of(task, size=0):
    return journal.encode_end(task, token(task), Outcome(stdout=b"x" * size))


def killed_at_line(count, function, *arguments):
    """Call a function, and cut it short after `count` lines of the scoreboard. Returns whether that happened."""

    def trace(frame, event, _):
        nonlocal count
        if frame.f_code.co_filename != scoreboard.__file__:
            return None
        if event == "line" and (count := count - 1) < 0:
            raise Killed
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*arguments)
    except Killed:
        function.__self__.close()  # as the kernel would, which releases the lock
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize("seed", range(10))
def test_no_kill_repeats_an_entry_or_loses_a_record(views, seed):
    dispatcher, worker = views
    chance = random.Random(seed)
    position, published, kills = 0, 0, 0
    recorded, reported, maybe_reported = [], [], set()

    def call(method, *arguments):
        nonlocal kills
        was_killed = killed_at_line(chance.randrange(100), method, *arguments)
        method.__self__.require()
        kills += was_killed
        return not was_killed

    def work():
        task = len(maybe_reported) + 1
        maybe_reported.add(task)
        if call(worker.report_and_take, 1, end_of(task, chance.randrange(300)), chance.random() < 0.05, True):
            reported.append(task)

    for _ in range(150):
        for _ in range(chance.randrange(4)):
            work()
        contents = dispatcher.read(position, close=chance.random() < 0.1)
        started = [record.task for record in recorded + contents.records if type(record) is journal.Start]
        order = started + [entry.id for entry in contents.listed]
        assert order == sorted(set(order))
        assert contents.listed == [assignment(entry.id) for entry in contents.listed]
        for _ in range(chance.randrange(3)):
            work()
        if chance.random() < 0.9:  # or else the transaction is rolled back
            recorded, position = recorded + contents.records, contents.end
            new = range(published + 1, (published := published + chance.randrange(7)) + 1)
            call(dispatcher.publish, contents.generation, position, entries(new))

    recorded += dispatcher.read(position, close=True).records
    ended = [record.task for record in recorded if type(record) is journal.End]
    assert ended == sorted(set(ended))
    assert set(reported) <= set(ended) <= maybe_reported
    assert kills > 50 and len(recorded) - len(ended) > 50


def test_an_entry_is_either_listed_or_journalled_wherever_its_worker_is_killed(views):
    dispatcher, worker = views
    lines, was_killed, taken = 0, True, []
    while was_killed:
        dispatcher.reset()
        dispatcher.publish(dispatcher.read(0, close=True).generation, 0, entries([1, 2]))
        was_killed = killed_at_line(lines := lines + 1, worker.report_and_take, 1, None, False, True)
        worker.require()
        contents = dispatcher.read(0, close=False)
        assert [record.task for record in contents.records] + [entry.id for entry in contents.listed] == [1, 2]
        taken.append(len(contents.records))
    assert (taken[0], taken[-2]) == (0, 1)


@pytest.mark.parametrize("between", ["a failure", "another transaction"])
def test_entries_that_were_chosen_too_early_are_not_published(views, between):
    dispatcher, worker = views
    contents = dispatcher.read(0, close=False)
    if between == "a failure":
        worker.report_and_take(1, end_of(1), close=True, take=False)
    else:
        worker.read(0, close=False)
    dispatcher.publish(contents.generation, contents.end, entries([2]))
    assert worker.report_and_take(1, None, close=False, take=True) is None


def test_a_full_journal_refuses_a_result_until_it_is_recorded(views):
    dispatcher, worker = views
    written = 0
    with pytest.raises(JournalFull):
        while True:
            worker.report_and_take(1, end_of(written + 1, 8000), close=False, take=False)
            written += 1
    contents = dispatcher.read(0, close=False)
    assert [record.task for record in contents.records] == list(range(1, written + 1))
    dispatcher.publish(contents.generation, contents.end, b"")
    assert not dispatcher.has_unrecorded()
    worker.report_and_take(1, end_of(written + 1, 8000), close=False, take=False)
    assert [record.task for record in dispatcher.read(contents.end, close=False).records] == [written + 1]


def test_every_view_moves_to_the_restored_file_with_the_list_and_the_journal(views, paths):
    dispatcher, worker = views
    dispatcher.publish(dispatcher.read(0, close=False).generation, 0, entries([1, 2, 3]))
    assert worker.report_and_take(1, None, close=False, take=True).id == 1
    os.unlink(paths.scoreboard)
    dispatcher.restore()
    assert worker.report_and_take(1, end_of(1), close=False, take=True).id == 2
    with closing(Scoreboard(paths)) as newcomer:
        newcomer.require()
        contents = newcomer.read(0, close=False)
    assert ([record.task for record in contents.records], contents.listed) == ([1, 1, 2], [assignment(3)])
