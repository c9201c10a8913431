"""Claims stay cheap, and in order, when tasks wait in many queues or for many resources."""

from random import Random

import pytest
from stores import FAILURE, STOPPED, SUCCESS, add, advance, claim_next, draft, only, run_next, show, steps

from ptaskd.model.next_task import choose
from ptaskd.store import lanes

OWN_LANE = {
    "resources": lambda number: draft(needs={f"r{number}": 1}),
    "priorities": lambda number: draft(needs={f"r{number}": 1}, priority=number * 7 % 11),
    "queues": lambda number: draft(queue=f"q{number}"),
}


def resources(count):
    return {f"r{number}": {"amount": 1} for number in range(count)}


@pytest.fixture
def lasting_order(monkeypatch):
    """On a slow machine the order would be read again now and then, which would hide a fault or blur a count."""
    monkeypatch.setattr(lanes, "_ORDER_LASTS", 3600)


@pytest.mark.parametrize("line", OWN_LANE.values(), ids=OWN_LANE)
def test_running_tasks_with_a_lane_each_is_linear(open_store, lasting_order, line):
    spent = []
    for count in (100, 400):
        workers = [open_store(f"pool-{count}", resources=resources(count)) for _ in range(3)]
        workers[0].enqueue.submit([line(number) for number in range(count)])
        spent.append(sum(steps(workers[number % 3], run_next) for number in range(count)))
        assert workers[0].stats.counts()["succeeded"] == count
    assert spent[1] < 5 * spent[0]


def test_reports_are_linear_in_the_lanes(open_store):
    spent = []
    for count in (100, 400):
        store = open_store(f"pool-{count}", resources=resources(count))
        store.enqueue.submit([OWN_LANE["resources"](number) for number in range(count)])
        spent.append(steps(store, lambda each: (each.stats.queues(), each.obstacles(show(each, 99)), advance(each))))
    assert spent[1] < 5 * spent[0]


def test_each_claim_is_the_one_that_a_look_at_all_lanes_gives(new_store, lasting_order):
    random, claims = Random(1), []
    store = new_store(resources=resources(60), queues={"narrow": {"limit": 1}})
    workers = [store.again() for _ in range(3)]

    def line():
        needs = {f"r{random.randrange(60)}": 1 for _ in range(random.randrange(1, 3))}
        return draft(needs=needs, priority=random.randrange(3), queue=random.choice(["default", "narrow"]))

    store.enqueue.submit([line() for _ in range(200)])
    disturbances = [
        lambda task: store.enqueue.submit([draft(priority=5, needs={"r0": 1})]),
        lambda task: store.changes.edit(only(task), {"priority": 4}, lambda old: old),
        lambda task: store.changes.cancel(only(task)),
        lambda task: store.changes.retry(only(task)),
        lambda task: add(store, after_any=claims[-1].id if claims else task, priority=6),
        lambda task: store.changes.set_paused(["narrow"], task % 2 == 0),
    ]
    for _ in range(250):
        task = random.randrange(1, 201)
        if random.random() < 0.2 and show(store, task).state != "running":
            random.choice(disturbances)(task)
        if len(claims) > random.randrange(5):
            store.attempts.finish(claims.pop(0), random.choice([SUCCESS, SUCCESS, SUCCESS, FAILURE, STOPPED]))
        with store.snapshot() as transaction:
            heads, held = store.attempts.lanes.heads(transaction), store.attempts.held(transaction)
            expected = choose(heads, store.attempts.lanes._resources, held, transaction.now)
        if claim := claim_next(random.choice(workers), 1):
            claims.append(claim)
        assert (claim and (claim.id, claim.grants)) == (expected and (expected[0].id, expected[1]))


def test_a_change_by_an_earlier_release_is_seen_when_the_order_expires(open_store, monkeypatch):
    store = open_store()
    store.enqueue.submit([OWN_LANE["queues"](number) for number in range(50)])
    assert [run_next(store) for _ in range(3)] == [1, 2, 3]
    with store.transaction() as transaction:
        transaction.run("UPDATE tasks SET priority = 1 WHERE id = 50")
    monkeypatch.setattr(lanes, "_ORDER_LASTS", 0)
    assert run_next(store) == 50
