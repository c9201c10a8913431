"""A function is pickled once, and again when its pickle would be out of date."""

import pickle

import pytest

from ptaskd.client.executor.functions import MAX_COMPARED, FunctionPickles

NOTEBOOK = f"""
rate, settings, table = 1, dict(offset=0), bytearray({2 * MAX_COMPARED})

class Model:
    bias = 0

def helper(scale=1):
    return rate * scale

def make():
    step = 0
    def advance():
        nonlocal step
        step += 10
    return advance, lambda: sum([helper() for _ in "x"]) + settings["offset"] + table[0] + Model.bias + step

advance, function = make()
"""


@pytest.fixture
def notebook():
    exec(NOTEBOOK, namespace := {"__name__": "__main__"})
    return namespace


def test_unchanged_function_is_pickled_once(notebook):
    pickles = FunctionPickles()
    assert pickles.dump(notebook["function"], b"") is pickles.dump(notebook["function"], b"")


@pytest.mark.parametrize(
    "change",
    [
        "rate = 11",
        "settings['offset'] = 10",
        "table = bytearray([10])",
        "helper = lambda: 11",
        "helper.__defaults__ = (11,)",
        "advance()",
    ],
)
def test_changed_function_is_pickled_again(notebook, change):
    pickles = FunctionPickles()
    before = pickles.dump(notebook["function"], b"")
    exec(change, notebook)
    after = pickles.dump(notebook["function"], b"")
    assert (pickle.loads(before.content)(), pickle.loads(after.content)()) == (1, 11)


def test_changed_class_attribute_gives_another_pickle(notebook):
    pickles = FunctionPickles()
    before = pickles.dump(notebook["function"], b"")
    notebook["Model"].bias = 10
    assert pickles.dump(notebook["function"], b"").digest != before.digest


def test_pickle_is_not_used_under_another_key(notebook):
    pickles = FunctionPickles()
    pickles.dump(notebook["function"], b"old")
    notebook["table"][0] = 10
    assert pickle.loads(pickles.dump(notebook["function"], b"new").content)() == 11
