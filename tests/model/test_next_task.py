"""Which task starts next, and what it is granted."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from ptaskd.model import next_task
from ptaskd.model.next_task import Head, Resource, Throttle

RESOURCES = {"gpu": Resource(items=("0", "1", "2"), share=2), "memory": Resource(amount=8)}
NOW = 1000.0

needs = st.fixed_dictionaries({}, optional={"gpu": st.integers(1, 3), "memory": st.integers(1, 8)})
throttles = st.builds(
    Throttle,
    paused=st.booleans(),
    running=st.integers(0, 3),
    limit=st.none() | st.integers(1, 3),
    spacing=st.none() | st.floats(0.1, 10),
    last_start=st.none() | st.floats(NOW - 10, NOW),
)
heads = st.lists(
    st.builds(Head, st.integers(1, 99), st.integers(-2, 2), needs, st.just(Throttle()) | throttles),
    unique_by=lambda head: head.id,
    max_size=8,
)


def rank(head):
    return -head.priority, head.id


def holding(requests):
    held = []
    for request in requests:
        held += filter(None, [next_task.grant(request, RESOURCES, next_task.holdings(held))])
    return held


@given(st.lists(needs, max_size=20))
def test_grants_never_exceed_what_exists(requests):
    held = holding(requests)
    assert sum(each.get("memory", 0) for each in held) <= 8
    assert all(users <= 2 for users in Counter(item for each in held for item in each.get("gpu", [])).values())
    assert all(len(set(each.get("gpu", []))) == len(each.get("gpu", [])) for each in held)


@given(heads, st.lists(needs, max_size=5))
def test_chosen_task_overtakes_only_blocked_tasks(found, requests):
    held = holding(requests)
    choice = next_task.choose(found, RESOURCES, held, NOW)
    assert choice == next_task.choose(found[::-1], RESOURCES, held, NOW)
    free = [head for head in found if not head.throttle.obstacle(NOW)]
    if choice is None:
        assert all(head.needs for head in free)
        assert not free or next_task.grant(min(free, key=rank).needs, RESOURCES, next_task.holdings(held)) is None
        return
    head, grants = choice
    assert head in free
    assert {name: each if isinstance(each, int) else len(each) for name, each in grants.items()} == head.needs
    for overtaken in (other for other in free if rank(other) < rank(head)):
        assert overtaken.needs
        assert overtaken.needs.keys().isdisjoint(head.needs)


@given(st.lists(st.integers(1, 3), min_size=1, max_size=8), st.randoms(use_true_random=False))
def test_large_request_is_not_starved(sizes, random):
    large, small = Head(1, 0, {"memory": 8}, Throttle()), Head(2, 0, {"memory": 1}, Throttle())
    held = holding({"memory": size} for size in sizes)
    while held:
        assert next_task.choose([small, large], RESOURCES, held, NOW) is None
        held.pop(random.randrange(len(held)))
    assert next_task.choose([small, large], RESOURCES, held, NOW) == (large, {"memory": 8})


def test_a_request_that_can_never_be_met_holds_up_no_other():
    found = [Head(1, 0, {"memory": 9}, Throttle()), Head(2, 0, {"memory": 1}, Throttle())]
    assert next_task.choose(found, RESOURCES, [], NOW)[0].id == 2


def test_a_clock_that_was_set_back_does_not_block_a_rate():
    assert Throttle(spacing=1, last_start=NOW - 0.5).obstacle(NOW) == "rate"
    assert Throttle(spacing=1, last_start=NOW + 3600).obstacle(NOW) is None
