"""Durations, as users write them."""

import pytest

from ptaskd.model import units


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("0.5", 0.5), ("200ms", 0.2), ("5m", 300), ("1h30m", 5400), ("7d", 604800)]
)
def test_durations(text, seconds):
    assert units.duration(text) == pytest.approx(seconds)


@pytest.mark.parametrize("value", ["", "-1", "5 m", "1w", "nan", "1e3", float("nan"), float("inf"), True, "9" * 400])
def test_invalid_durations_are_refused(value):
    with pytest.raises(ValueError, match="not a duration"):
        units.duration(value)
