"""The times of a schedule, through daylight saving and whenever the pool happens to look."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptaskd.model.cron import Progress, Timing, due_time, next_time

SPRING, AUTUMN = "2027-03-28T00:00+01:00", "2027-10-31T00:00+02:00"


def unix(text):
    return datetime.fromisoformat(text).timestamp()


def times(expression, start, count, zone="Europe/Berlin"):
    after, found = unix(start), []
    for _ in range(count):
        after = next_time(Timing(expression, None, zone), Progress(0, after))
        found.append(f"{datetime.fromtimestamp(after, ZoneInfo(zone)):%d %H:%M%z}")
    return found


@pytest.mark.parametrize(
    ("expression", "start", "expected"),
    [
        ("30 2 * * *", SPRING, ["28 03:00+0200", "29 02:30+0200"]),
        ("0,30 2,3 * * *", SPRING, ["28 03:00+0200", "28 03:30+0200", "29 02:00+0200"]),
        ("30 * * * *", SPRING, ["28 00:30+0100", "28 01:30+0100", "28 03:30+0200"]),
        ("30 2 * * *", AUTUMN, ["31 02:30+0200", "01 02:30+0100"]),
        ("30 2 * * *", "2027-10-31T02:10+01:00", ["01 02:30+0100"]),
        ("30 * * * *", "2027-10-31T02:00+02:00", ["31 02:30+0200", "31 02:30+0100", "31 03:30+0100"]),
        ("@daily", SPRING, ["29 00:00+0200"]),
        ("0 1-1/2 * * *", "2027-01-01T00:00+01:00", ["01 01:00+0100", "02 01:00+0100"]),
        ("0 0 30 2 MON", "2027-01-01T00:00+01:00", ["01 00:00+0100", "08 00:00+0100"]),
    ],
)
def test_times(expression, start, expected):
    assert times(expression, start, len(expected)) == expected


@given(
    st.sampled_from(["30 2 * * *", "0,30 1-3 * * *", "*/20 * * * *", "15 */2 * * *"]),
    st.sampled_from([SPRING, AUTUMN]),
    st.floats(0, 5 * 3600),
)
def test_next_time_does_not_depend_on_when_the_pool_looked(expression, start, later):
    timing, time = Timing(expression, None, "Europe/Berlin"), unix(start)
    looked_at = time + later
    while time <= looked_at:
        time = next_time(timing, Progress(0, time))
    assert next_time(timing, Progress(0, looked_at)) == time


@given(st.floats(0.1, 1e6), st.floats(1e9, 2e9), st.integers(0, 1000))
def test_every_neither_repeats_nor_leaves_out_a_period(every, since, periods):
    handled = Progress(since, since + periods * every)
    assert next_time(Timing(None, every, None), handled) == since + (periods + 1) * every


@pytest.mark.parametrize(
    ("now", "catch_up", "expected"),
    [(3599, True, None), (3600, False, 3600), (9000, True, 3600), (9000, False, None), (7230, False, 7200)],
)
def test_due_time(now, catch_up, expected):
    assert due_time(Timing(None, 3600, None), Progress(0, 0), catch_up, now) == expected


@given(st.lists(st.text("*/,-#LW0125SUN", min_size=1, max_size=5), min_size=1, max_size=2), st.integers(0, 4))
def test_any_expression_gives_a_time_or_a_sentence(fields, position):
    expression = " ".join((["*"] * position + fields + ["*"] * 5)[:5])
    try:
        assert next_time(Timing(expression, None, "UTC"), Progress(0, 1e9)) > 1e9
    except ValueError as error:
        assert str(error).startswith("cron: ")
