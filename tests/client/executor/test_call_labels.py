"""A label shows the call, and stays short and harmless whatever the arguments are."""

import dataclasses
import functools
import signal
from pathlib import Path

import numpy
import pytest

from ptaskd.client.executor.labels import LABEL_LIMIT, label


def train(*args, **kwargs):
    pass


@dataclasses.dataclass
class Login:
    user: str
    password: str = dataclasses.field(repr=False)


class Model:
    def __repr__(self):
        pytest.fail("a label called __repr__")

    def __call__(self):
        pass


@pytest.mark.parametrize(
    ("function", "args", "kwargs", "expected"),
    [
        (train, (0.1,), {"seed": 2}, "train(0.1, seed=2)"),
        (functools.partial(train, 0.1, seed=1), (None,), {"seed": 2}, "train(0.1, None, seed=2)"),
        (lambda: 0, ([1, (2,)], {"a": {b"b"}}, set()), {}, "<lambda>([1, (2,)], {'a': {b'b'}}, set())"),
        (Model(), (Model(), Model, len), {}, "Model(<Model>, Model, len)"),
        (Model().__call__, (Login("ann", "secret"),), {}, "Model.__call__(Login(user='ann'))"),
        (str.upper, (Path("é"), signal.SIGINT, range(3)), {}, "upper(Path('é'), Signals.SIGINT, range(0, 3))"),
        (numpy.add, (numpy.zeros((5, 2)), numpy.float64(0.5)), {}, "add(<float64 array (5, 2)>, 0.5)"),
        (train, (1 << 100_000,), {"\x1b\0": "\n"}, r"train(<int of 100001 bits>, \x1b\x00='\\n')"),
    ],
)
def test_a_label_reads_like_the_call(function, args, kwargs, expected):
    assert label(function, [(args, kwargs)]) == expected


def test_a_chunk_is_shown_by_its_first_call():
    assert label(train, [((number,), {}) for number in range(10)]) == "train(0) and 9 more"


def test_a_label_is_short_whatever_the_arguments():
    cycle = []
    cycle += [cycle] * 1000
    for args in [(cycle,) * 1000, ("\0" * 10**6,) * 9, (dict.fromkeys(range(10**4)),) * 9, (Login.__new__(Login),)]:
        text = label(train, [(args, {})])
        assert text.startswith("train(")
        assert len(text) <= LABEL_LIMIT
