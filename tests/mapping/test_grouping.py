"""Grouping inputs for `--max-args` and `-X`."""

import os
import resource
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptaskd.mapping.grouping import FILLED_SIZE, Grouper, command_limit
from ptaskd.model.task import MAX_LINE
from ptaskd.model.template import MapInput, Template

TEMPLATE = Template([b"/bin/true", b"--"], [None])


def numbered(items):
    return [MapInput(number, (item,)) for number, item in enumerate(items, 1)]


def group(inputs, limit=MAX_LINE, max_args=None, spread_over=None, template=TEMPLATE):
    grouper = Grouper(template, limit, max_args, spread_over)
    return grouper.add(inputs) + grouper.finish()


@pytest.mark.parametrize(
    ("count", "options", "sizes"),
    [
        (7, {"max_args": 3}, [3, 3, 1]),
        (10, {"spread_over": 4}, [3, 2, 3, 2]),
        (2, {"spread_over": 4}, [1, 1]),
        (0, {"spread_over": 4}, []),
        (8, {"max_args": 3, "spread_over": 2}, [3, 3, 1, 1]),
    ],
)
def test_the_sizes_of_groups(count, options, sizes):
    assert [len(each) for each in group(numbered([b"x"] * count), **options)] == sizes


def test_a_full_group_does_not_wait_for_the_next_input():
    inputs = numbered([b"a", b"b"])
    assert Grouper(TEMPLATE, MAX_LINE, 2, None).add(inputs) == [inputs]


def test_a_list_a_little_longer_than_one_command_is_still_shared_evenly():
    assert [len(each) for each in group(numbered([b"x" * 40] * 4000), spread_over=4)] == [1000] * 4


def test_a_long_list_gives_full_commands_before_it_ends():
    groups = Grouper(TEMPLATE, MAX_LINE, None, 2).add(numbered([b"x" * 1000] * 300))
    assert [0.95 < len(TEMPLATE.fill(each)) / FILLED_SIZE <= 1 for each in groups] == [True, True]


@given(
    st.lists(st.text("a' ", max_size=150).map(str.encode), max_size=30),
    st.sampled_from([[b"echo", b"--"], [b"echo", b"--in={}", b"{/}"], [b'cat {} x{.}y "{}" | wc']]),
    st.none() | st.integers(1, 5),
    st.none() | st.integers(1, 5),
)
def test_groups_keep_the_order_and_the_limits(items, words, max_args, spread_over):
    inputs, template = numbered(items), Template(words, [None])
    groups = group(inputs, 400, max_args, spread_over, template)
    assert [each for members in groups for each in members] == inputs
    for members in groups:
        assert 1 <= len(members) <= (max_args or len(inputs))
        assert len(members) == 1 or len(template.fill(members)) <= 400


def test_the_kernel_accepts_a_full_command_beside_a_large_environment():
    environment = {f"V{number}": "x" * 1000 for number in range(200)}
    before = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, before[1]))  # arguments get a quarter of the stack
    try:
        assert os.sysconf("SC_ARG_MAX") == 1 << 18
        first, *_ = group(numbered([b"x"] * 50_000), command_limit(environment), max_args=50_000)
        assert len(first) > 2000
        subprocess.run(TEMPLATE.fill(first).split(b"\0"), env=environment, check=True)
    finally:
        resource.setrlimit(resource.RLIMIT_STACK, before)
