"""When an attempt runs out of time."""

from math import inf

from ptaskd.execution.timeouts import IMPORT_LIMIT, Timeouts


def test_output_puts_off_only_the_idle_timeout():
    timeouts = Timeouts(60, 10, now=100, importing=False)
    assert (timeouts.due_at, timeouts.explain()) == (110, "it printed nothing for its idle timeout of 10s")
    timeouts.printed_at = 155
    assert (timeouts.due_at, timeouts.explain()) == (160, "it ran past its timeout of 1m00s")


def test_both_timeouts_stand_still_during_a_suspension():
    for timeouts in (Timeouts(10, None, now=100, importing=False), Timeouts(None, 10, now=100, importing=False)):
        timeouts.suspended_at = 104
        assert timeouts.due_at == inf
        timeouts.unsuspend(1000)
        assert timeouts.due_at == 1006


def test_the_timeouts_begin_after_an_import():
    timeouts = Timeouts(10, 5, now=100, importing=True)
    assert timeouts.due_at == 100 + IMPORT_LIMIT
    timeouts.end_import(130)
    assert timeouts.due_at == 135
