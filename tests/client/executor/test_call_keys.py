"""A key is the same for the same call in any process, and differs whenever the call does."""

import collections
import copy
import functools
import os
import random
import subprocess
import sys
import tracemalloc

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptaskd.client.executor import key_parts
from ptaskd.client.executor.keys import Hasher

SCRIPT = """
import abc, collections, dataclasses, datetime, decimal, enum, fractions, functools, json, logging, math, operator
import pathlib, pickle, re, threading, typing
import cloudpickle, numpy
from ptaskd.client.executor.keys import Hasher

WORDS = "one two three four five six seven".split()
T = typing.TypeVar("T")

class Colour(enum.Enum):
    RED = 1
    BLUE = "blue"

class Mode(enum.Flag):
    READ = 1
    WRITE = 2

@dataclasses.dataclass(frozen=True)
class Config(typing.Generic[T]):
    rate: float = 0.1
    tags: frozenset = dataclasses.field(default_factory=frozenset)

class Point(typing.NamedTuple):
    x: int
    y: int = 0

class Model(abc.ABC):
    __slots__ = ("words", "__dict__")
    known = set(WORDS)
    def __init__(self):
        super().__init__()
        self.words = set(WORDS)
    def __call__(self, word):
        return word in {"a", "b", "c", "d"}
    @functools.cached_property
    def size(self):
        return len(self.words)
    @classmethod
    def make(cls):
        return cls()

class Tags(set):
    pass

class Node:
    def __init__(self, name):
        self.name, self.neighbours = name, set()

def graph():
    nodes = [Node(word) for word in set(WORDS)]
    for node in nodes:
        node.neighbours.update(nodes)
    return set(nodes)

def locked(function):
    lock = threading.Lock()
    @functools.wraps(function)
    def wrapper(*args):
        with lock:
            return function(*args)
    return wrapper

def nested(words=frozenset(WORDS), *, n=2):
    class Local:
        size = 1
    def again(k):
        return again(k - 1) if k else [word for word in words if word in {"x", "y", "z"}]
    return again

async def waiting():
    pass

values = [
    set(WORDS), frozenset(WORDS), Tags(WORDS), {word: len(word) for word in set(WORDS)}, graph(),
    {frozenset((word, "x")): [word] for word in set(WORDS)}, collections.Counter(set(WORDS)),
    collections.defaultdict(list, {word: [] for word in set(WORDS)}), {Config(tags=frozenset([w])) for w in WORDS},
    Colour, Colour.RED, set(Colour), Mode.READ | Mode.WRITE, Config, Config(), Config[int], Point(1),
    Model, Model(), Model().__call__, Model.make, nested, nested(), waiting, lambda: 0, locked(nested),
    functools.cache(nested), functools.singledispatch(nested), functools.partial(nested, set(WORDS), n=3),
    len, math.sqrt, str.upper, "a".join, int, type(None), ..., json, json.dumps, operator.itemgetter(1),
    pathlib.Path("a"), re.compile("a+"), decimal.Decimal("1.0"), fractions.Fraction(1, 3), range(3), slice(1, 2),
    datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC), logging.getLogger("a"), ValueError("a"), int | None,
    numpy.add, numpy.mean, numpy.float32(1), numpy.random.default_rng(1), numpy.array([set(WORDS), None]),
    numpy.ma.array([1, 2], mask=[0, 1]),
]
before = Hasher().digests(values)
for value in values:
    try:
        cloudpickle.dumps(value)
    except (TypeError, pickle.PicklingError):
        pass
assert Hasher().digests(values) == before, "pickling a value changed its digest"
print(*(digest.hex() for digest in before))
"""


def digest(value):
    return Hasher().digests([value])[0]


def defined(source):
    """The value of `f` in a script."""
    namespace = {"__name__": "__main__"}
    exec("import dataclasses, enum, functools\n" + source, namespace)
    return namespace["f"]


def test_digests_depend_on_neither_the_hash_seed_nor_the_line_numbers():
    def run(seed, script):
        env = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.run(
            [sys.executable, "-c", script], env=env, check=True, stdout=subprocess.PIPE
        ).stdout.split()

    first = run("1", SCRIPT)
    assert len(set(first)) == len(first) > 50
    assert run("2", "\n" * 300 + SCRIPT.replace("\n", "\n# a comment\n")) == first


def test_values_that_a_function_can_tell_apart_have_different_digests():
    shared, zeros = [], numpy.zeros(4, "i4")
    values = [
        *(0, 0.0, -0.0, False, 0j, None, ..., 1, 1.0, True, "1", b"1", bytearray(b"1"), 2**70, float("nan")),
        *((), [], {}, set(), frozenset(), "", b"", [[]], [(), ()], [((),)], [...], [None], [[], ...], [..., []]),
        *(("a", "b"), ("ab",), ("b", "a"), {"a": "b"}, {"b": "a"}, {1: 0}, {1.0: 0}, {True: 0}, {(1,): 0}, {(1, 0)}),
        *("x" * 300, b"x" * 300, "x" * 299 + "y", "\udc80" * 300, [shared, shared], [[], []]),
        *(collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1), collections.deque([1], 2)),
        *(zeros, zeros.view("u4"), zeros.view("f4"), zeros.view(">i4"), zeros.reshape(2, 2), zeros.reshape(4, 1)),
        *(zeros.view("i8"), zeros.view("M8[s]"), zeros.view("M8[ms]"), numpy.int32(0), numpy.array(0, "i4")),
        *(zeros.view([("a", "i4")]), zeros.view([("b", "i4")]), zeros.astype(object), numpy.float64(1)),
        *(numpy.ma.array(zeros, mask=[0, 0, 0, 1]), numpy.ma.array(zeros, mask=[0, 0, 1, 0])),
        *(functools.partial(pow, 2), functools.partial(pow, 3), functools.partial(pow, exp=2), "a".join, "b".join),
    ]
    assert len(set(map(digest, values))) == len(values)


@pytest.mark.parametrize(
    "source",
    [
        "def f(): return $",
        "def f(x=$): pass",
        "def f(*, x=$): pass",
        "def f(): return lambda: [$ for _ in ()]",
        "def f(x): return x in {$, 'a'}",
        "def f():\n class C: x = $",
        "f = (lambda x: lambda: x)($)",
        "def f(): pass\nf.x = $",
        "f = functools.cache(lambda: $)",
        "f = functools.wraps(len)((lambda g: lambda: g())(lambda: $))",
        "class C:\n def __call__(self): return $\nf = C()",
        "class B:\n def step(self): return $\nclass C(B):\n def run(self): return self.step()\nf = C().run",
        "class C:\n @property\n def x(self): return $\nf = C()",
        "class C: x = $\nf = C()",
        "class C: __version__ = $\nf = C()",
        "class C:\n @functools.cache\n def __len__(self): return $\nf = C()",
        "class C: __slots__ = 'x'\nf = C(); f.x = $",
        "class C(enum.Enum): A = $\nf = C.A",
        "@dataclasses.dataclass\nclass f: x: float = $",
    ],
)
def test_a_changed_constant_changes_the_digest(source):
    one, again, *others = (digest(defined(source.replace("$", n))) for n in ("1", "1", "2", "1.0", "True"))
    assert one == again
    assert len({one, *others}) == 4


def test_a_changed_name_or_operation_changes_the_digest():
    bodies = ["a + b", "a - b", "b + a", "min(a, b)", "max(a, b)", "a.x", "a.y"]
    functions = [defined(f"def f(a, b): return {body}") for body in bodies]
    functions += [defined("def g(a, b): return a + b\nf = g"), defined("async def f(a, b): return a + b")]
    assert len(set(map(digest, functions))) == len(functions)


def test_globals_and_helpers_do_not_count():
    source = "N = {0}\ndef helper(): return {0}\ndef f(): return helper() + N"
    assert digest(defined(source.format(1))) == digest(defined(source.format(2)))


atoms = st.none() | st.booleans() | st.integers(-1, 2) | st.sampled_from([0.0, -0.0, 1.0, "", "a", b"a", "a" * 300])
hashables = st.recursive(atoms, lambda inner: st.frozensets(inner) | st.lists(inner).map(tuple), max_leaves=6)
trees = st.recursive(
    hashables,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.sets(hashables) | st.dictionaries(hashables, inner),
    max_leaves=8,
)


def rebuilt(value, shuffle):
    """An equal value that shares nothing with the first, and whose sets and dicts were filled in another order."""
    if isinstance(value, str):
        return "".join(list(value))
    if not isinstance(value, list | tuple | set | frozenset | dict):
        return value
    members = [rebuilt(member, shuffle) for member in (value.items() if isinstance(value, dict) else value)]
    if not isinstance(value, list | tuple):
        shuffle(members)
    return type(value)(members)


def spelled(value):
    """Text that is equal just for equal trees of equal types."""
    if not isinstance(value, list | tuple | set | frozenset | dict):
        return repr(value)
    members = [spelled(member) for member in (value.items() if isinstance(value, dict) else value)]
    return f"{type(value).__name__}{members if isinstance(value, list | tuple) else sorted(members)}"


@given(trees, st.integers())
def test_a_rebuilt_value_has_the_same_digest(value, seed):
    assert digest(rebuilt(value, random.Random(seed).shuffle)) == digest(value)


@given(st.lists(trees, max_size=4))
def test_digests_are_equal_just_when_values_are(values):
    pairs = set(zip(map(spelled, values), Hasher().digests(values), strict=True))
    assert len(pairs) == len({text for text, _ in pairs}) == len({each for _, each in pairs})


@given(st.lists(st.lists(st.integers(0, 4), max_size=3), min_size=5, max_size=5))
def test_a_graph_has_the_digest_of_its_copy_and_not_of_one_with_another_edge(edges):
    nodes = [[number] for number in range(5)]
    for node, targets in zip(nodes, edges, strict=True):
        node.append(tuple(nodes[target] for target in targets))
    before = digest(nodes)
    assert digest(copy.deepcopy(nodes)) == before
    nodes[4][1] = (*nodes[4][1][1:], nodes[4] if edges[4][-1:] != [4] else nodes[0])
    assert digest(nodes) != before


def test_deep_and_widely_shared_values_have_digests():
    def nest(bottom, wrap, levels):
        return functools.reduce(lambda inner, _: wrap(inner), range(levels), bottom)

    for wrap, levels in [(lambda x: [x], 5000), (lambda x: (x, x), 200), (lambda x: frozenset([x, (0,)]), 200)]:
        assert digest(nest(1, wrap, levels)) == digest(nest(1, wrap, levels)) != digest(nest(2, wrap, levels))


def test_an_array_counts_by_its_elements_and_is_not_copied():
    array = numpy.arange(2_000_000.0).reshape(1000, 2000)
    layouts = [array, numpy.asfortranarray(array), array[::-1].copy()[::-1], numpy.repeat(array, 2, 1)[:, ::2]]
    tracemalloc.start()
    try:
        digests = set(map(digest, layouts))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(digests) == 1
    assert peak < array.nbytes / 4
    array[-1, -1] = 0
    assert digest(array) not in digests


def test_the_padding_of_a_structured_array_does_not_count():
    dtype = numpy.dtype([("a", "u1"), ("b", "u2")], align=True)
    assert digest(numpy.frombuffer(b"1-22", dtype)) == digest(numpy.frombuffer(b"1+22", dtype))
    assert digest(numpy.frombuffer(b"1-22", dtype)) != digest(numpy.frombuffer(b"1-23", dtype))


def test_large_bytes_are_read_once_but_what_can_change_is_read_again(monkeypatch):
    reads = []
    monkeypatch.setitem(key_parts._BY_TYPE, bytes, lambda data: reads.append(1) or key_parts._bytes(data))
    hasher, fixed, changing = Hasher(), bytes(1 << 20), bytearray(1 << 20)
    digests = set()
    for number in range(3):
        changing[-1] = number
        digests.update(hasher.digests([(fixed, changing)]))
    assert (len(reads), len(digests)) == (1, 3)
