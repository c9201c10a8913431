"""Which stored results answer which calls."""

import pickle
import tracemalloc
from hashlib import md5

import pytest

import ptaskd
from ptaskd.client.executor.reuse import NO_KEY, ResultReader, Reuse
from ptaskd.client.session import Session
from ptaskd.config.paths import Paths
from ptaskd.store.calls import Calls


def key(number):
    return md5(b"%d" % number).digest()


def key_of(function, *args, initializer=None, initargs=(), **kwargs):
    reuse = Reuse([], list, initializer, initargs)
    return reuse.keys(reuse.function_key(function), [(args, kwargs)])[0]


def test_the_function_the_arguments_and_the_initializer_all_count():
    keys = [
        *(key_of(min, 1), key_of(max, 1), key_of(min, 2), key_of(min, 1, None), key_of(min, (1,))),
        *(key_of(min, a=1), key_of(min, {"a": 1}), key_of(min, 1, initializer=print), key_of(min, 1, initializer=id)),
        key_of(min, 1, initializer=print, initargs=[1]),
    ]
    assert len(set(keys)) == len(keys)
    assert key_of(min, a=1, b=2) == key_of(min, b=2, a=1)


def test_a_key_does_not_depend_on_the_rest_of_its_chunk():
    reuse, shared = Reuse([], list, None, ()), [[1], {2}]
    items = [((shared, number), {}) for number in range(3)]
    assert reuse.keys(reuse.function_key(min), items) == [key_of(min, shared, number) for number in range(3)]


def test_each_success_answers_one_call_and_a_chunk_is_loaded_once():
    values = {7: ["a", "b", "c"], 9: ["d"]}
    reuse = Reuse([(7, key(1) + key(2) + key(1)), (9, key(1))], values.pop, None, ())
    assert [reuse.take(key(1)) for _ in range(4)] == [(7, "a"), (7, "c"), (9, "d"), None]
    assert [reuse.take(key(number)) for number in (2, 3)] == [(7, "b"), None]


@pytest.mark.parametrize("error", [pickle.UnpicklingError, FileNotFoundError])
def test_a_value_that_cannot_be_loaded_is_passed_over(error):
    def load(task_id):
        if task_id < 3:
            raise error
        return ["good"]

    reuse = Reuse([(1, key(1)), (2, key(2)), (3, key(2))], load, None, ())
    assert (reuse.take(key(1)), reuse.take(key(2))) == (None, (3, "good"))


def test_a_call_without_a_key_warns_and_is_never_reused():
    reuse = Reuse([(1, NO_KEY)], lambda _: ["stale"], None, ())
    with pytest.warns(RuntimeWarning, match="will not be reused.*generator"):
        keys = reuse.keys(reuse.function_key(min), [((1,), {}), (((n for n in ()),), {})])
    assert keys == [key_of(min, 1), NO_KEY]
    assert reuse.take(NO_KEY) is None


def test_the_index_holds_no_object_for_each_call():
    tracemalloc.start()
    try:
        reuse = Reuse(((number, key(number % 100)) for number in range(20_000)), lambda task: [task], None, ())
        blocks = len(tracemalloc.take_snapshot().traces)
    finally:
        tracemalloc.stop()
    assert blocks < 2000
    assert [reuse.take(key(number % 100)).value for number in range(20_000)] == list(range(20_000))


def test_results_that_are_asked_for_in_order_are_read_in_bulk(pool, monkeypatch):
    with ptaskd.Executor(2, record="record") as executor:
        futures = [executor.submit(abs, -number) for number in range(300)]
    reads, endings = [], Calls.endings
    monkeypatch.setattr(Calls, "endings", lambda calls, ids: reads.append(len(ids)) or endings(calls, ids))
    with Session(Paths(str(pool / "record"))) as session:
        reader = ResultReader(session.store.calls)
        assert [reader.load(future.task_id) for future in futures] == [[number] for number in range(300)]
        assert [reader.load(futures[number].task_id) for number in (20, 10)] == [[20], [10]]
        assert reader.load(10_000) == []
    assert reads == [256, 256, 1, 1, 1]
