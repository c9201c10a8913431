"""A wait looks often enough to be at most 0.1 seconds behind, and a look is cheap however many tasks are open."""

from itertools import product

from ptaskd.client import wait
from ptaskd.client.session import Session
from ptaskd.config.paths import Paths
from ptaskd.model.reserving import RECORD_EVERY
from ptaskd.store.waits import Waits


def test_no_pause_lets_a_wait_fall_a_tenth_of_a_second_behind():
    for done, left, waited in product([0, 1, 10**6], [1, 10**6], [0, 1, 10**6]):
        assert 0 < wait._poll_interval(done, left, waited) < 0.1 - RECORD_EVERY - 0.02


def test_polls_read_few_tasks_and_still_see_the_last_one_end(pool, monkeypatch):
    pool.configure("")
    ids = [task.id for task in pool.client.submit_many(["true"] * 2000)]
    asked, states = [], Waits.states
    monkeypatch.setattr(Waits, "states", lambda self, some: asked.append(len(some)) or states(self, some))
    monkeypatch.setattr(wait, "_REST_AFTER_READING_ALL", 10**9)
    with Session(Paths(pool.directory)) as session, wait.Waiter(session, timeout=0) as waiter:
        waiter.track(ids, Waits(session.store).totals())
        for _ in range(20):
            waiter.refresh()
        assert sum(asked) < 2 * len(ids)
        pool.client.cancel(all=True)
        assert waiter.until_ended().failed == len(ids)
