"""Cutting the cells of `list` and `top`"""

import time
from datetime import datetime, timedelta
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptaskd.report.shortening import shorten, shorten_paths
from ptaskd.report.text import brief_time, cells

TRAIN = "python train.py --config configs/imagenet/resnet50.yaml --lr {} --seed {} --data /datasets/imagenet/2012/train"


def test_a_single_long_command_keeps_its_start_and_its_last_words():
    command = "python train.py --config configs/imagenet/resnet50.yaml --seed 1"
    assert shorten([command, "true"], 30) == {command: "python train.py --con…--seed 1", "true": "true"}


@pytest.mark.parametrize("width", [20, 28, 40, 80])
def test_a_difference_in_the_middle_is_kept_with_its_option(width):
    shown = shorten([TRAIN.format(0.1, seed) for seed in (1, 2, 10)], width)
    assert [f"--seed {seed}" in each for seed, each in zip((1, 2, 10), shown.values(), strict=True)] == [True] * 3


@pytest.mark.parametrize("width", [20, 28, 40, 80])
def test_every_point_of_a_grid_looks_different(width):
    commands = [TRAIN.format(*point) for point in product((0.1, 0.01, 0.001), range(120))]
    assert len(set(shorten(commands, width).values())) == len(commands)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.text("ab /-,宽e\u0301", max_size=60), max_size=8), st.text("ab 宽", max_size=50), st.integers(8, 50))
def test_nothing_is_wider_than_its_column(ends, start, width):
    texts = [start + end + start for end in ends]
    for shown in (shorten(texts, width), shorten_paths(texts, width)):
        assert all(cells(each) <= width for each in shown.values())
        assert all(shown[text] == text for text in texts if cells(text) <= width)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.text("ab /-宽", max_size=60), min_size=4, max_size=4), st.integers(10, 50))
def test_two_texts_that_differ_never_look_alike(parts, width):
    start, one, other, end = parts
    texts = {start + one + end, start + other + end}
    assert len(set(shorten(texts, width).values())) == len(texts)


def test_a_path_keeps_the_parts_that_tell_it_from_others():
    paths = ["/srv/projects/shop/src", "/srv/projects/blog/src", "/srv/projects/a-very-long-name", "/tmp"]
    assert list(shorten_paths(paths, 10).values()) == ["…/shop/src", "…/blog/src", "a-very-lo…", "/tmp"]


@pytest.mark.parametrize(
    ("hours", "shown"), [(-1, "07:30"), (-9, "Mon 23:30"), (24, "Wed 08:30"), (-7 * 24, "2026-12-22")]
)
def test_a_time_says_as_much_as_is_needed_to_place_it(hours, shown):
    now = datetime.fromtimestamp(time.mktime((2026, 12, 29, 8, 30, 0, 0, 0, -1))).astimezone()
    assert brief_time(now + timedelta(hours=hours), now) == shown
